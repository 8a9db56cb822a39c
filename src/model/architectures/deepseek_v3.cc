// V2 to V3.2: latent attention, which V3.2 makes sparse, and from V3 on an MTP layer.
#include <fmt/core.h>

#include "model/architectures/family.h"
#include "model/drafters/drafter.h"

namespace hadal {
namespace {

void DescribeMlaLayer(const ModelConfig& config, LayerSpec& layer) {
  layer.kind = config.index_topk > 0 ? LayerKind::kSparseMla : LayerKind::kMla;
}

// It follows the backbone's layers. One that was not announced may also mean the wrong config.
DrafterLayerName NameV3DrafterLayer(int /*number*/, int index, bool announced) {
  const std::string name = fmt::format("{}.{}", kTransformersNames.layers, index);
  return {name, name + (announced ? "." : ".eh_proj.")};
}

std::unique_ptr<Drafter> BuildV3Drafter(Builder& builder, const Vocabulary& vocabulary,
                                        Stack& backbone, const std::vector<LayerSpec>& layers) {
  const std::string& name = layers.front().name;
  // Copies of the backbone's tables.
  builder.weights().source().Skip(name + ".embed_tokens.");
  builder.weights().source().Skip(name + ".shared_head.head.");
  return BuildJoinedMtp(builder, name, vocabulary, backbone,
                        BuildMlaStack(builder, {layers, name + ".shared_head.norm"}));
}

constexpr Family MlaFamily(bool trained_with_packed_cache) {
  return {.trained_with_packed_cache = trained_with_packed_cache,
          .describe_layer = DescribeMlaLayer,
          .build_stack = BuildMlaStack,
          .name_drafter_layer = NameV3DrafterLayer,
          .build_drafter = BuildV3Drafter};
}

}  // namespace

const Family kV3Family = MlaFamily(false);
const Family kV32Family = MlaFamily(true);

}  // namespace hadal
