// Qwen2, Qwen3 and Llama, as in R1's distills.
#include "model/architectures/family.h"
#include "model/layers/stack.h"

namespace hadal {

const Family kDenseFamily = {
    .describe_layer = [](const ModelConfig&, LayerSpec& layer) { layer.kind = LayerKind::kGqa; },
    .build_stack = BuildGqaStack};

}  // namespace hadal
