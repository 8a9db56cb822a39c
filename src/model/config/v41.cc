#include "model/config/v41.h"

#include <algorithm>
#include <climits>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/attention_ops.h"
#include "backend/vision_ops.h"
#include "base/ascii.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/metadata.h"
#include "checkpoint/row_table.h"
#include "checkpoint/shards.h"
#include "model/config/config_fields.h"
#include "model/engram/hashing.h"

namespace hadal {
namespace {

std::vector<int> AscendingLayers(const ConfigFields& fields, std::string_view key,
                                 const ModelConfig& config) {
  std::vector<int> layers = fields.Ints(key, {0, config.num_hidden_layers - 1});
  if (std::ranges::adjacent_find(layers, std::greater_equal()) != layers.end()) {
    fields.Reject(key, "must list layers in ascending order");
  }
  return layers;
}

// Each layer with compressed entries must find them, and a selection of them, at or below itself.
void ParseSources(const ConfigFields& fields, ModelConfig& config) {
  V41Config& v41 = config.v41;
  v41.kv_source_layer_ids = AscendingLayers(fields, "kv_source_layer_ids", config);
  v41.index_source_layer_ids = AscendingLayers(fields, "index_source_layer_ids", config);
  if (!std::ranges::includes(v41.index_source_layer_ids, v41.kv_source_layer_ids)) {
    fields.Reject("index_source_layer_ids", "must include kv_source_layer_ids");
  }
  int supplied_ratio = 0;
  for (int layer = 0; layer < config.num_hidden_layers; ++layer) {
    const int ratio = config.v4.compress_ratios[layer];
    if (ratio == 0 && std::ranges::binary_search(v41.index_source_layer_ids, layer)) {
      fields.Reject("index_source_layer_ids", fmt::format("layer {} has the ratio 0", layer));
    }
    if (std::ranges::binary_search(v41.kv_source_layer_ids, layer)) supplied_ratio = ratio;
    if (ratio != 0 && ratio != supplied_ratio) {
      fields.Reject("kv_source_layer_ids",
                    fmt::format("gives layer {} no entries of its ratio, {}", layer, ratio));
    }
  }
}

void ParseCandidates(const ConfigFields& fields, ModelConfig& config) {
  constexpr std::string_view kKey = "candidate_source_layer_id";
  V41Config& v41 = config.v41;
  const int source = fields.Int(kKey, {-1, config.num_hidden_layers - 1}, -1);
  if (source < 0) return;
  v41.candidate_source_layer_id = source;
  fields.Expect("candidate_block_size", kCandidateBlock);
  // The candidates must hold a whole selection, however few entries the newest block has.
  v41.candidate_topk_blocks = fields.Int(
      "candidate_topk_blocks", {CeilDiv(config.index_topk, kCandidateBlock) + 1, 1 << 16});
  if (!std::ranges::binary_search(v41.index_source_layer_ids, source)) {
    fields.Reject(kKey, "must be one of index_source_layer_ids");
  }
  for (const int layer : v41.index_source_layer_ids) {
    if (layer > source && config.v4.compress_ratios[layer] != config.v4.compress_ratios[source]) {
      fields.Reject(kKey, fmt::format("has another ratio than layer {}, which follows it", layer));
    }
  }
}

// The largest number after which `count` primes have no more than this sum.
int32_t BeforePrimesWithSum(int sum, int count) {
  const auto sum_after = [&](int32_t prime) {
    int64_t total = 0;
    for (int i = 0; i < count; ++i) total += prime = NextPrime(prime);
    return total;
  };
  int32_t low = 1;
  for (int32_t high = std::min(sum / count, 1 << 30); low < high;) {
    const int32_t middle = low + (high - low + 1) / 2;
    if (sum_after(middle) <= sum) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

EngramConfig ParseEngram(const ConfigFields& fields, const ModelConfig& config) {
  const std::vector<int> layers = AscendingLayers(fields, "engram_layer_ids", config);
  if (layers.empty()) return {};
  EngramConfig engram = {
      .head_dim = fields.Int("engram_head_dim", {1, RowTable::kMaxWidth}),
      .pad_token_id = fields.Int("engram_pad_token_id", {0, config.vocab_size - 1}),
      .compressed_vocab_size = fields.Int("engram_compressed_vocab_size", {1, config.vocab_size})};
  NgramHash hash = {.order = fields.Int("engram_max_ngram_size", {2, kMaxNgram})};
  hash.heads = fields.Int("engram_n_heads", {1, kMaxNgramColumns / (hash.order - 1)});
  const std::vector<int> sizes = fields.Ints("engram_num_embeddings", {1, INT_MAX});
  if (sizes.size() != layers.size()) {
    fields.Reject("engram_num_embeddings", "must have an entry for each of engram_layer_ids");
  }
  constexpr std::string_view kLeastPrime = "engram_vocab_size";
  int32_t prime = fields.Has(kLeastPrime) ? fields.Int(kLeastPrime, {2, 1 << 30}) - 1
                                          : BeforePrimesWithSum(sizes.front(), hash.columns());
  for (size_t i = 0; i < layers.size(); ++i) {
    int64_t rows = 0;
    for (int column = 0; column < hash.columns(); ++column) {
      prime = NextPrime(prime);
      hash.primes[column] = prime;
      rows += prime;
    }
    if (rows != sizes[i]) {
      fields.Reject("engram_num_embeddings",
                    fmt::format("is {} for layer {}, but the other fields give its table {} rows",
                                sizes[i], layers[i], rows));
    }
    hash.multipliers = NgramMultipliers(layers[i], engram.compressed_vocab_size);
    engram.tables.push_back({layers[i], sizes[i], hash});
  }
  return engram;
}

void ParseV41Dspark(const ConfigFields& fields, ModelConfig& config) {
  if (config.dspark.block_size == 0) {
    config.num_nextn_predict_layers = 0;  // V4.1 has no MTP.
    return;
  }
  // The config names the layers whose inputs it reads.
  for (int& layer : config.dspark.target_layer_ids) {
    if (--layer < 0) fields.Refuse("dspark_target_layer_ids", "layer 0 is not supported");
  }
}

// In lower case. The Hub's cache has a model in models--OWNER--NAME/snapshots/COMMIT.
std::string NameOfCheckpoint(const ModelMetadata& metadata) {
  const std::filesystem::path file =
      std::filesystem::absolute(metadata.PathOf(kConfigFile)).lexically_normal();
  std::string name = file.filename() == kConfigFile ? file.parent_path().filename() : file.stem();
  if (!metadata.gguf() && file.filename() != kConfigFile) return AsciiLower(name);
  for (const std::filesystem::path& folder : file.parent_path()) {
    if (folder.native().starts_with("models--")) name = folder;
  }
  if (!metadata.gguf()) return AsciiLower(name);
  // The converter makes this key from the name of the folder that it read.
  std::string own = metadata.gguf()->main.keys().Text("general.name", "");
  std::ranges::replace(own, ' ', '-');
  return AsciiLower(fmt::format("{} {} {}", file.stem().string(), name, own));
}

}  // namespace

void ParseV41(const ConfigFields& fields, ModelConfig& config) {
  ParseSources(fields, config);
  ParseCandidates(fields, config);
  config.v41.engram = ParseEngram(fields, config);
  ParseV41Dspark(fields, config);
}

std::optional<VisionConfig> ParseV41Vision(const ConfigFields& whole, const ModelConfig& config) {
  if (!whole.Has("vision_config")) return std::nullopt;
  const ConfigFields fields = whole.Object("vision_config");
  if (fields.Has("max_wh_ratio")) fields.Refuse("max_wh_ratio", "only null is supported");
  const VisionConfig vision = {
      .geometry = {.patch_size = fields.Int("patch_size", {1, kMaxPatchSize}),
                   .downsample_ratio = fields.Int("downsample_ratio", {1, 8}),
                   .max_image_tokens =
                       fields.Int("max_image_tokens", {kFewestImageTokens, kMostImageTokens}),
                   .min_pixels = fields.Int("min_pixels", {0, 1 << 24}),
                   .token_id = whole.Int("image_token_id", {0, config.vocab_size - 1})},
      .num_hidden_layers = fields.Int("num_hidden_layers", {1, 1024}),
      .hidden_size = fields.Int("hidden_size", {1, 1 << 16}),
      .num_attention_heads = fields.Int("num_attention_heads", {1, 1024}),
      .intermediate_size = fields.Int("intermediate_size", {1, 1 << 20}),
      .rope_theta = fields.Number("rope_theta", {1, 1e12})};
  if (vision.hidden_size % (4 * vision.num_attention_heads) != 0 ||
      vision.head_dim() > kMaxPatchHeadDim) {
    fields.Refuse(
        "num_attention_heads",
        fmt::format("a head's width must be a multiple of 4, up to {}", kMaxPatchHeadDim));
  }
  return vision;
}

// September's repository later got 1017's code too, so only code without the rounding proves
// anything.
void ChooseV41Release(const ModelMetadata& metadata, V41Config& v41) {
  const auto take = [&](bool is_1017, std::string_view reason) {
    v41.rounds_attention_output = is_1017;
    v41.release = fmt::format("{} ({})", is_1017 ? "1017" : "September", reason);
  };
  const std::string name = NameOfCheckpoint(metadata);
  if (name.find("1017") != std::string::npos) return take(true, "by its name");
  if (name.ends_with("v4.1-flash")) return take(false, "by its name");
  constexpr std::string_view kCode = "inference/model.py";
  if (metadata.Has(kCode) && metadata.Text(kCode).find("act_quant(o,") == std::string::npos) {
    return take(false, "by its inference/model.py");
  }
  take(true, "assumed; its name does not tell");
}

}  // namespace hadal
