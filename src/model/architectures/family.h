// All in which one family of models differs from the others once its config is read: the names of
// its tensors, the kinds of its layers, its stack and its drafter. Each family has a file here.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/batch.h"
#include "model/config.h"
#include "model/layer_spec.h"

namespace hadal {

class Builder;
class Checkpoint;
class Drafter;
class Stack;
class WeightSource;
struct StackSpec;
struct Vocabulary;

struct TensorNames {
  const char* embedding;
  const char* layers;
  const char* final_norm;
  const char* head;
  const char* ffn;          // Within a layer.
  const char* router_bias;  // Within the router.
  const char* gate;         // These three: within an FFN.
  const char* up;
  const char* down;
};

inline constexpr TensorNames kTransformersNames = {.embedding = "model.embed_tokens",
                                                   .layers = "model.layers",
                                                   .final_norm = "model.norm",
                                                   .head = "lm_head",
                                                   .ffn = "mlp",
                                                   .router_bias = "e_score_correction_bias",
                                                   .gate = "gate_proj",
                                                   .up = "up_proj",
                                                   .down = "down_proj"};

// Where a checkpoint keeps one of the drafter's layers.
struct DrafterLayerName {
  std::string name;
  std::string proof;  // If a tensor's name starts with this, the layer is there.
};

// How V4.1's windows and hyper-connections differ from V4's.
struct WindowTraits {
  CacheFormat window_format = CacheFormat::kEntryFp8;  // These three: when they are packed.
  CacheFormat entry_format = CacheFormat::kEntryFp8;
  CacheFormat key_format = CacheFormat::kIndexFp4;
  bool normalizes_queries = true;
  bool keys_from_entries = false;  // Rather than from a compressor of the indexer's own.
  bool delays_pre_weights = false;
};

struct Family {
  TensorNames names = kTransformersNames;
  bool trained_with_packed_cache = false;
  WindowTraits window;

  // Fills in the kind of a layer, and the layers that supply it.
  void (*describe_layer)(const ModelConfig& config, LayerSpec& layer) = nullptr;
  std::unique_ptr<Stack> (*build_stack)(Builder& builder, const StackSpec& spec) = nullptr;

  // The others may be null. `number` counts the drafter's layers, and `index` all of them.
  DrafterLayerName (*name_drafter_layer)(int number, int index, bool announced) = nullptr;
  std::unique_ptr<Drafter> (*build_drafter)(Builder& builder, const Vocabulary& vocabulary,
                                            Stack& backbone,
                                            const std::vector<LayerSpec>& layers) = nullptr;
  // Passes over the tensors that published checkpoints hold and text does not need.
  void (*skip_unused)(const ModelConfig& config, const std::vector<LayerSpec>& layers,
                      WeightSource& source) = nullptr;
  // What a checkpoint calls the tensors with a published name or prefix.
  std::string (*stored_name)(const Checkpoint& checkpoint, std::string name) = nullptr;
};

extern const Family kDenseFamily;  // Qwen2, Qwen3 and Llama.
extern const Family kV3Family;     // V2 to V3.1.
extern const Family kV32Family;
extern const Family kV4Family;
extern const Family kV41Family;

inline const Family& FamilyOf(Architecture architecture) {
  switch (architecture) {
    case Architecture::kQwen2:
    case Architecture::kQwen3:
    case Architecture::kLlama:
      return kDenseFamily;
    case Architecture::kDeepseekV2:
    case Architecture::kDeepseekV3:
      return kV3Family;
    case Architecture::kDeepseekV32:
      return kV32Family;
    case Architecture::kDeepseekV41:
      return kV41Family;
    case Architecture::kDeepseekV4:
      break;
  }
  return kV4Family;
}

}  // namespace hadal
