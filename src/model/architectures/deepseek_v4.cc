// V4: windows with compressed entries, hyper-connections, and MTP or DSpark.
#include <fmt/core.h>

#include <array>
#include <string_view>
#include <utility>

#include "checkpoint/checkpoint.h"
#include "model/architectures/family.h"
#include "model/drafters/drafter.h"
#include "model/layers/hyper_stack.h"

namespace hadal {
namespace {

void DescribeV4Layer(const ModelConfig& config, LayerSpec& layer) {
  const int ratio = layer.drafter ? 0 : config.v4.compress_ratios[layer.index];
  layer.kind = ratio == 0           ? LayerKind::kWindow
               : ratio == kCsaRatio ? LayerKind::kCsa
                                    : LayerKind::kHca;
  if (layer.kind != LayerKind::kWindow) layer.entries_from = layer.index;
  if (layer.kind == LayerKind::kCsa) layer.selection_from = layer.index;
}

std::unique_ptr<Stack> BuildV4Stack(Builder& builder, const StackSpec& spec) {
  return std::make_unique<HyperStack>(builder, spec);
}

DrafterLayerName NameV4DrafterLayer(int number, int /*index*/, bool /*announced*/) {
  const std::string name = fmt::format("mtp.{}", number);
  return {name, name + "."};
}

std::unique_ptr<Drafter> BuildV4Drafter(Builder& builder, const Vocabulary& vocabulary,
                                        Stack& backbone, const std::vector<LayerSpec>& layers) {
  if (builder.config().dspark.block_size > 0) {
    return BuildDspark(builder, vocabulary, backbone, layers);
  }
  const std::string& name = layers.front().name;
  return BuildStreamMtp(builder, name, vocabulary, backbone,
                        BuildV4Stack(builder, {layers, name + ".norm", name + ".hc_head"}));
}

void SkipUnusedV4Tensors(const ModelConfig& config, const std::vector<LayerSpec>& layers,
                         WeightSource& source) {
  for (const char* for_images : {"vision.", "aligner.", "image_"}) source.Skip(for_images);
  for (const LayerSpec& layer : layers) {
    // The first routes images, and a layer that routes text by its ids has no use for the second.
    source.Skip(layer.name + ".ffn.gate.bias_vl");
    if (layer.index < config.moe.num_hash_layers) source.Skip(layer.name + ".ffn.gate.bias");
    if (!layer.drafter) continue;
    // Copies of the backbone's tables.
    source.Skip(layer.name + ".emb.");
    source.Skip(layer.name + ".head.");
  }
}

// Where transformers' save_pretrained departs from the published names, besides "model.".
constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kResavedV4Names = {{
    {"embed.", "embed_tokens."},
    {"hc_head_", "hc_head.hc_"},
    {".attn.kv_norm.", ".attn.norm."},
}};

std::string StoredV4Name(const Checkpoint& checkpoint, std::string name) {
  if (!checkpoint.ContainsPrefix("model.layers.") || checkpoint.ContainsPrefix(name)) return name;
  if (name.starts_with("head.")) return "lm_" + name;
  if (checkpoint.ContainsPrefix("model." + name)) return "model." + name;
  for (const auto& [published, resaved] : kResavedV4Names) {
    if (const size_t at = name.find(published); at != std::string::npos) {
      name.replace(at, published.size(), resaved);
    }
  }
  return "model." + name;
}

}  // namespace

constinit const Family kV4Family = {.names = {.embedding = "embed",
                                              .layers = "layers",
                                              .final_norm = "norm",
                                              .head = "head",
                                              .ffn = "ffn",
                                              .router_bias = "bias",
                                              .gate = "w1",
                                              .up = "w3",
                                              .down = "w2"},
                                    .trained_with_packed_cache = true,
                                    .describe_layer = DescribeV4Layer,
                                    .build_stack = BuildV4Stack,
                                    .name_drafter_layer = NameV4DrafterLayer,
                                    .build_drafter = BuildV4Drafter,
                                    .skip_unused = SkipUnusedV4Tensors,
                                    .stored_name = StoredV4Name};

}  // namespace hadal
