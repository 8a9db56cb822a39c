#include "checkpoint/gguf/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>
#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/gguf/model.h"

namespace hadal {
namespace {

using nlohmann::json;

constexpr std::array<std::string_view, 7> kGgufArchitectures = {
    "deepseek2", "deepseek32", "deepseek4", "deepseek41", "llama", "qwen2", "qwen3"};

// With any value but 0, these change the results in ways that Hadal lacks.
constexpr std::array<std::string_view, 11> kForeignGgufKeys = {"attention.clamp_kqv",
                                                               "attention.max_alibi_bias",
                                                               "attention.scale",
                                                               "attn_logit_softcapping",
                                                               "embedding_scale",
                                                               "final_logit_softcapping",
                                                               "logit_scale",
                                                               "residual_scale",
                                                               "rope.scaling.alpha",
                                                               "use_parallel_residual",
                                                               "attention.temperature_scale"};

// These repeat what other keys or the tensors say, or are checked with the weights.
constexpr std::array<std::string_view, 15> kRedundantGgufKeys = {
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "embedding_length_out",
    "engram.file",
    "engram.num_embeddings",
    "engram.token_map",
    "feed_forward_length",
    "nextn_predict_layers",
    "ple.head_offsets",
    "ple.layer_multipliers",
    "rope.scaling.finetuned",
    "vocab_size",
    "rope.scaling.original_context_length",
    "block_count"};

constexpr int kDefaultImageTokens = 1024;  // The file does not say.
constexpr std::string_view kImageTokenSpelling = "<｜deepseek_image｜>";

enum class Need { kRequired, kOptional };

// Copies the keys under one prefix to the fields of a config, and notes which it has looked at.
class KeyCopier {
 public:
  KeyCopier(const GgufKeys& keys, std::string prefix) : keys_(keys), prefix_(std::move(prefix)) {}

  bool Has(std::string_view key) { return keys_.Has(Use(key)); }
  int64_t Integer(std::string_view key, std::optional<int64_t> fallback = {}) {
    return keys_.Integer(Use(key), fallback);
  }
  double Number(std::string_view key, std::optional<double> fallback = {}) {
    return keys_.Number(Use(key), fallback);
  }
  bool Flag(std::string_view key, bool fallback) { return keys_.Flag(Use(key), fallback); }
  std::string Text(std::string_view key, std::string_view fallback) {
    return keys_.Text(Use(key), fallback);
  }
  std::vector<int64_t> Integers(std::string_view key) {
    constexpr int64_t kMostItems = 1 << 16;
    if (keys_.Count(Use(key)) > kMostItems) Reject(key, "has too many items");
    return keys_.Integers(Use(key));
  }
  // Whichever of a key's two spellings the file has, or else the first.
  std::string_view Either(std::string_view key, std::string_view other) {
    return !Has(key) && Has(other) ? other : key;
  }

  // Each pair is a key and its field.
  using Pairs = std::initializer_list<std::pair<std::string_view, const char*>>;
  void Copy(Need need, Pairs pairs, json& config) {
    for (const auto& [key, field] : pairs) {
      if (need == Need::kOptional && !Has(key)) continue;
      const double number = Number(key);
      const bool is_whole = std::abs(number) < 1e15 && number == std::floor(number);
      config[field] = is_whole ? json(static_cast<int64_t>(number)) : json(number);
    }
  }

  void Expect(std::string_view key, double supported) {
    if (const double value = Number(key, supported); value != supported) {
      Refuse(key, fmt::format("{} is not supported; expected {}", value, supported));
    }
  }
  [[noreturn]] void Reject(std::string_view key, std::string_view problem) {
    keys_.Reject(Use(key), problem);
  }
  [[noreturn]] void Refuse(std::string_view key, std::string_view problem) {
    keys_.Refuse(Use(key), problem);
  }

  std::vector<std::string> Unread() const {
    std::vector<std::string> unread;
    for (const auto& [key, value] : keys_.all()) {
      if (key.starts_with(prefix_) && !used_.contains(std::string(key))) unread.emplace_back(key);
    }
    return unread;
  }

 private:
  const std::string& Use(std::string_view key) {
    return *used_.insert(prefix_ + std::string(key)).first;
  }

  const GgufKeys& keys_;
  std::string prefix_;
  std::set<std::string> used_;
};

json RopeScalingOf(KeyCopier& keys) {
  const double factor = keys.Number(keys.Either("rope.scaling.factor", "rope.scale_linear"), 0);
  const bool has_original = keys.Has("rope.scaling.original_context_length");
  const std::string type = keys.Text("rope.scaling.type", has_original ? "yarn" : "linear");
  const bool scales = type != "none" && factor != 0;
  if (!scales || type != "yarn") keys.Expect("rope.scaling.attn_factor", 1);
  if (!scales) return nullptr;
  json scaling = {{"rope_type", type}, {"factor", factor}};
  keys.Copy(Need::kOptional,
            {{"rope.scaling.original_context_length", "original_max_position_embeddings"},
             {"rope.scaling.yarn_beta_fast", "beta_fast"},
             {"rope.scaling.yarn_beta_slow", "beta_slow"},
             {"rope.scaling.attn_factor", "attn_factor"}},
            scaling);
  scaling["truncate"] = keys.Flag("rope.scaling.yarn_truncate", true);
  keys.Expect("rope.scaling.yarn_ext_factor", 1);
  // The converter writes two fields to this key. Only the one that multiplies is ever below 1.
  if (keys.Has("rope.scaling.yarn_attn_factor")) {
    const double value = keys.Number("rope.scaling.yarn_attn_factor");
    scaling[value < 1 ? "attn_factor" : "attention_factor"] = value;
  }
  if (keys.Has("rope.scaling.yarn_log_multiplier")) {
    scaling["mscale"] = scaling["mscale_all_dim"] =
        10 * keys.Number("rope.scaling.yarn_log_multiplier");
  }
  return scaling;
}

void CopyCommonKeys(const GgufSet& set, KeyCopier& keys, json& config) {
  for (const std::string_view key : kForeignGgufKeys) keys.Expect(key, 0);
  for (const std::string_view key : kRedundantGgufKeys) keys.Has(key);
  keys.Expect("attention.causal", 1);
  keys.Copy(Need::kRequired,
            {{"block_count", "num_hidden_layers"},
             {"context_length", "max_position_embeddings"},
             {"embedding_length", "hidden_size"},
             {"attention.head_count", "num_attention_heads"},
             {"attention.layer_norm_rms_epsilon", "rms_norm_eps"}},
            config);
  config["num_hidden_layers"] = set.BackboneLayers();
  keys.Copy(Need::kOptional, {{"rope.freq_base", "rope_theta"}}, config);
  config["rope_scaling"] = RopeScalingOf(keys);
  config["tie_word_embeddings"] = set.Find("output.weight") == nullptr;
  const int64_t tokens = set.keys().Count("tokenizer.ggml.tokens");
  config["vocab_size"] = tokens > 0 ? tokens : keys.Integer("vocab_size");
}

void CopyDenseKeys(const GgufSet& set, KeyCopier& keys, json& config) {
  config["model_type"] = set.architecture();
  keys.Expect("expert_count", 0);
  keys.Expect("expert_used_count", 0);
  keys.Expect("attention.sliding_window", 0);
  keys.Copy(Need::kRequired, {{"feed_forward_length", "intermediate_size"}}, config);
  keys.Copy(Need::kOptional, {{"attention.head_count_kv", "num_key_value_heads"}}, config);
  const int64_t heads = std::max<int64_t>(keys.Integer("attention.head_count"), 1);
  const int64_t width =
      keys.Integer("attention.key_length", keys.Integer("embedding_length") / heads);
  config["head_dim"] = width;
  keys.Expect("attention.value_length", width);
  keys.Expect("rope.dimension_count", width);
  config["attention_bias"] = set.Find("blk.0.attn_output.bias") != nullptr;
}

std::string ScoringOf(KeyCopier& keys, bool is_v4) {
  if (keys.Has("expert_scoring_func")) return keys.Text("expert_scoring_func", "");
  const int64_t number = keys.Integer("expert_gating_func", 0);
  if (number == 0) return is_v4 ? "sqrtsoftplus" : "softmax";
  if (number == 1) return "softmax";
  if (number == 2) return "sigmoid";
  if (number == 4) return "sqrtsoftplus";
  keys.Refuse("expert_gating_func",
              fmt::format("{} is not supported; Hadal supports 1, 2 and 4", number));
}

void CopyDeepseekKeys(KeyCopier& keys, bool is_v4, json& config) {
  keys.Copy(Need::kRequired,
            {{"expert_count", "n_routed_experts"},
             {"expert_used_count", "num_experts_per_tok"},
             {"expert_feed_forward_length", "moe_intermediate_size"}},
            config);
  keys.Copy(Need::kOptional,
            {{"expert_shared_count", "n_shared_experts"},
             {"rope.dimension_count", "qk_rope_head_dim"},
             {"attention.q_lora_rank", "q_lora_rank"},
             {"attention.indexer.head_count", "index_n_heads"},
             {"attention.indexer.key_length", "index_head_dim"},
             {"attention.indexer.top_k", "index_topk"},
             {"nextn_predict_layers", "num_nextn_predict_layers"}},
            config);
  const double scale = keys.Number("expert_weights_scale", 0);
  config["routed_scaling_factor"] = scale == 0 ? 1 : scale;
  config["norm_topk_prob"] = keys.Flag("expert_weights_norm", false);
  config["scoring_func"] = ScoringOf(keys, is_v4);
}

void CopyMlaKeys(const GgufSet& set, KeyCopier& keys, json& config) {
  CopyDeepseekKeys(keys, /*is_v4=*/false, config);
  const bool is_v2 = config["scoring_func"] == "softmax";
  config["model_type"] = set.architecture() == "deepseek32" ? "deepseek_v32"
                         : is_v2                            ? "deepseek_v2"
                                                            : "deepseek_v3";
  config["topk_method"] = is_v2 ? "group_limited_greedy" : "noaux_tc";
  // Older files lack the groups, which the published models' numbers of experts then tell.
  const int64_t experts = keys.Integer("expert_count");
  const int64_t groups =
      keys.Integer("expert_group_count", experts == 256 || experts == 160 ? 8 : 1);
  config["n_group"] = std::max<int64_t>(groups, 1);
  const int64_t used = keys.Integer("expert_group_used_count", experts == 160 ? 3 : 4);
  config["topk_group"] = groups > 1 ? used : 1;
  keys.Copy(Need::kRequired,
            {{"feed_forward_length", "intermediate_size"},
             {"attention.kv_lora_rank", "kv_lora_rank"},
             {keys.Either("attention.value_length_mla", "attention.value_length"), "v_head_dim"}},
            config);
  keys.Copy(Need::kOptional, {{"leading_dense_block_count", "first_k_dense_replace"}}, config);
  config["qk_nope_head_dim"] =
      keys.Number(keys.Either("attention.key_length_mla", "attention.key_length")) -
      keys.Number("rope.dimension_count");
}

void CopyV4Keys(KeyCopier& keys, json& config) {
  CopyDeepseekKeys(keys, /*is_v4=*/true, config);
  config["model_type"] = "deepseek_v4";
  keys.Expect("leading_dense_block_count", 0);
  keys.Expect("expert_group_used_count", keys.Number("expert_group_count", 0));
  keys.Copy(Need::kRequired,
            {{"attention.key_length", "head_dim"},
             {"attention.sliding_window", "sliding_window"},
             {"attention.output_group_count", "o_groups"},
             {"attention.output_lora_rank", "o_lora_rank"}},
            config);
  keys.Copy(Need::kOptional,
            {{"attention.head_count_kv", "num_key_value_heads"},
             {"attention.compress_rope_freq_base", "compress_rope_theta"},
             {"hash_layer_count", "num_hash_layers"},
             {"hyper_connection.count", "hc_mult"},
             {"hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"},
             {"hyper_connection.epsilon", "hc_eps"},
             {"swiglu_clamp_exp", "swiglu_limit"}},
            config);
  keys.Expect("swiglu_clamp_shexp", keys.Number("swiglu_clamp_exp", 0));
  config["compress_ratios"] = keys.Integers("attention.compress_ratios");
}

// llama.cpp's keys, which list the primes of all layers in a row.
void CopyPleKeys(const GgufSet& set, KeyCopier& keys, json& config) {
  const std::vector<int64_t> layers = keys.Integers("ple.layers");
  const std::vector<int64_t> primes = keys.Integers("ple.head_vocab_sizes");
  if (layers.empty()) return;
  const auto is_absurd = [](int64_t prime) { return prime < 2 || prime > INT32_MAX; };
  if (primes.empty() || primes.size() % layers.size() != 0 ||
      std::ranges::any_of(primes, is_absurd)) {
    keys.Reject("ple.head_vocab_sizes", "must list as many primes for each of ple.layers");
  }
  keys.Copy(Need::kRequired,
            {{"ple.ngram_size", "engram_max_ngram_size"},
             {"ple.heads_per_ngram", "engram_n_heads"},
             {"embedding_length_per_layer_input", "engram_head_dim"},
             {"engram.pad_token_id", "engram_pad_token_id"}},
            config);
  config["engram_layer_ids"] = layers;
  config["engram_vocab_size"] = primes.front();
  const auto columns = static_cast<ptrdiff_t>(primes.size() / layers.size());
  for (auto first = primes.begin(); first != primes.end(); first += columns) {
    config["engram_num_embeddings"].push_back(std::reduce(first, first + columns));
  }
  const std::vector<int64_t> classes = set.keys().Integers("deepseek41.engram.token_map");
  if (classes.empty()) keys.Reject("engram.token_map", "this key is missing");
  config["engram_compressed_vocab_size"] =
      keys.Number("engram.compressed_vocab_size", 1.0 + std::ranges::max(classes));
}

// The second spelling of each key is that of ISTA-DASLab's older files.
void CopyV41Keys(const GgufSet& set, KeyCopier& keys, json& config) {
  CopyV4Keys(keys, config);
  config["model_type"] = "deepseek_v41";
  config["kv_source_layer_ids"] =
      keys.Integers(keys.Either("attention.kv_source_layers", "kv_source_layer_ids"));
  config["index_source_layer_ids"] =
      keys.Integers(keys.Either("attention.indexer.source_layers", "index_source_layer_ids"));
  keys.Copy(Need::kOptional,
            {{"attention.indexer.candidate_source_layer", "candidate_source_layer_id"},
             {"attention.candidate_source_layer_id", "candidate_source_layer_id"},
             {"attention.indexer.candidate_top_k_blocks", "candidate_topk_blocks"},
             {"attention.candidate_topk_blocks", "candidate_topk_blocks"},
             {"attention.indexer.candidate_block_size", "candidate_block_size"},
             {"attention.candidate_block_size", "candidate_block_size"}},
            config);
  if (!keys.Has("engram.layer_ids")) return CopyPleKeys(set, keys, config);
  config["engram_layer_ids"] = keys.Integers("engram.layer_ids");
  config["engram_num_embeddings"] = keys.Integers("engram.num_embeddings");
  for (const char* key : {"engram_max_ngram_size", "engram_n_heads", "engram_head_dim",
                          "engram_pad_token_id", "engram_compressed_vocab_size"}) {
    keys.Copy(Need::kRequired, {{key, key}}, config);
  }
  keys.Copy(Need::kOptional, {{"engram_vocab_size", "engram_vocab_size"}}, config);
}

// ds4 keeps the whole of config.json. What that says of other files and formats does not apply.
json EmbeddedConfig(const GgufSet& set) {
  constexpr std::string_view kKey = "deepseek41.config";
  const json whole =
      ParseJson(set.keys().Text(kKey), fmt::format("{}: {}", set.path().string(), kKey));
  json config = whole.contains("text_config") ? whole["text_config"] : whole;
  if (!config.is_object()) set.keys().Reject(kKey, "expected a JSON object");
  config["model_type"] = "deepseek_v41";
  for (const char* field : {"quantization_config", "vision_config", "text_config",
                            "dspark_block_size", "num_nextn_predict_layers"}) {
    config.erase(field);
  }
  return config;
}

void CopyDrafterKeys(const GgufSet& drafter, json& config) {
  KeyCopier keys(drafter.keys(), drafter.architecture() + ".");
  keys.Copy(Need::kOptional,
            {{"expert_count", "dspark_n_routed_experts"},
             {"expert_used_count", "dspark_num_experts_per_tok"}},
            config);
  if (drafter.architecture() != "dflash") {
    config["num_nextn_predict_layers"] = 1;
    return;
  }
  keys.Copy(Need::kRequired, {{"block_size", "dspark_block_size"}}, config);
  config["dspark_noise_token_id"] = drafter.keys().Integer("tokenizer.ggml.mask_token_id");
  const GgufTensor* markov = drafter.Find("markov_w1.weight");
  if (markov == nullptr) drafter.keys().Reject("markov_w1.weight", "this tensor is missing");
  config["dspark_markov_rank"] = markov->cols();
  // The file names the layers whose inputs are read, as V4.1's config does. V4's names outputs.
  const bool is_v4 = config["model_type"] == "deepseek_v4";
  json& layers = config["dspark_target_layer_ids"] = json::array();
  for (const int64_t layer : keys.Integers("target_layers")) {
    layers.push_back(is_v4 ? std::max<int64_t>(layer, 0) - 1 : layer);
  }
}

void CopyVisionKeys(const GgufModel& model, json& config) {
  KeyCopier keys(model.vision->keys(), "clip.vision.");
  json& vision = config["vision_config"];
  vision = {{"max_image_tokens", kDefaultImageTokens}, {"rope_theta", 10000}};
  keys.Copy(Need::kRequired,
            {{"patch_size", "patch_size"},
             {"projector.scale_factor", "downsample_ratio"},
             {"image_min_pixels", "min_pixels"},
             {"block_count", "num_hidden_layers"},
             {"embedding_length", "hidden_size"},
             {"attention.head_count", "num_attention_heads"},
             {"feed_forward_length", "intermediate_size"}},
            vision);
  keys.Expect("image_mean", 0.5);
  keys.Expect("image_std", 0.5);
  keys.Expect("attention.layer_norm_epsilon", 1e-6);
  constexpr std::string_view kTokens = "tokenizer.ggml.tokens";
  const std::vector<std::string_view> tokens = model.main.keys().Texts(kTokens);
  const auto token = std::ranges::find(tokens, kImageTokenSpelling);
  if (token == tokens.end()) {
    model.main.keys().Reject(kTokens, fmt::format("images need {}", kImageTokenSpelling));
  }
  config["image_token_id"] = token - tokens.begin();
}

json BackboneConfig(const GgufSet& set, KeyCopier& keys) {
  const std::string architecture = set.architecture();
  if (architecture == "deepseek41" && keys.Has("config")) return EmbeddedConfig(set);
  json config;
  CopyCommonKeys(set, keys, config);
  if (architecture == "deepseek41") {
    CopyV41Keys(set, keys, config);
  } else if (architecture == "deepseek4") {
    CopyV4Keys(keys, config);
  } else if (architecture.starts_with("deepseek")) {
    CopyMlaKeys(set, keys, config);
  } else {
    CopyDenseKeys(set, keys, config);
  }
  return config;
}

}  // namespace

void RequireGgufArchitecture(const GgufKeys& keys) {
  constexpr std::string_view kKey = "general.architecture";
  const std::string name = keys.Text(kKey);
  if (std::ranges::count(kGgufArchitectures, name) > 0) return;
  if (name == "dflash" || name == "clip") {
    keys.Refuse(kKey, fmt::format("this is a {}; give the model's own file, which finds this one",
                                  name == "clip" ? "vision tower" : "drafter"));
  }
  keys.Refuse(kKey, fmt::format("'{:.60}' is not supported; Hadal supports {}", name,
                                fmt::join(kGgufArchitectures, ", ")));
}

json ConfigOfGguf(const GgufModel& model) {
  const GgufKeys& all = model.main.keys();
  KeyCopier keys(all, model.main.architecture() + ".");
  json config = BackboneConfig(model.main, keys);
  config["bos_token_id"] = all.Integer("tokenizer.ggml.bos_token_id", -1);
  json& ends = config["eos_token_id"] = json::array();
  for (const char* kind : {"eos", "eot", "eom"}) {
    const int64_t id = all.Integer(fmt::format("tokenizer.ggml.{}_token_id", kind), -1);
    if (id >= 0 && id < INT32_MAX) ends.push_back(id);
  }
  if (model.drafter) CopyDrafterKeys(*model.drafter, config);
  if (model.vision) CopyVisionKeys(model, config);
  return config;
}

json GenerationConfigOfGguf(const GgufKeys& keys) {
  json config = json::object();
  KeyCopier(keys, "general.sampling.")
      .Copy(Need::kOptional, {{"temp", "temperature"}, {"top_p", "top_p"}, {"top_k", "top_k"}},
            config);
  return config;
}

std::vector<std::string> UnreadGgufKeys(const GgufModel& model) {
  KeyCopier keys(model.main.keys(), model.main.architecture() + ".");
  if (keys.Has("config")) return {};  // The other keys repeat it.
  BackboneConfig(model.main, keys);
  return keys.Unread();
}

}  // namespace hadal
