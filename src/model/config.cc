#include "model/config.h"

#include <algorithm>
#include <array>
#include <climits>
#include <nlohmann/json.hpp>

#include "backend/batch.h"
#include "base/error.h"
#include "base/json.h"
#include "checkpoint/metadata.h"
#include "checkpoint/shards.h"
#include "model/config/config_fields.h"
#include "model/config/quantization.h"
#include "model/config/rope.h"
#include "model/config/v41.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

// Far above any published model, and low enough that no product of sizes overflows.
constexpr int kMaxLayers = 512;
constexpr Bounds<int> kVocabSize = {2, 1 << 22};
constexpr Bounds<int> kWidth = {1, 1 << 16};
constexpr Bounds<int> kFfnWidth = {1, 1 << 20};
constexpr Bounds<int> kHeads = {1, 512};
constexpr Bounds<int> kLayerCount = {0, kMaxLayers};
constexpr Bounds<double> kEpsilon = {1e-30, 1};

constexpr int kMaxIndexHeads = 64;
constexpr int kMaxExpertGroups = 32;
constexpr int kMaxHeadDim = 128;
constexpr int kQwen3HeadDim = 128;
constexpr int kPublishedDsparkStages = 3;

constexpr std::array<Choice<Architecture>, 8> kArchitectures = {{
    {"deepseek_v2", Architecture::kDeepseekV2},
    {"deepseek_v3", Architecture::kDeepseekV3},
    {"deepseek_v32", Architecture::kDeepseekV32},
    {"deepseek_v4", Architecture::kDeepseekV4},
    {"deepseek_v41", Architecture::kDeepseekV41},
    {"qwen2", Architecture::kQwen2},
    {"qwen3", Architecture::kQwen3},
    {"llama", Architecture::kLlama},
}};

constexpr std::array<Choice<RouterScore>, 3> kScoringFuncs = {{
    {"softmax", RouterScore::kSoftmax},
    {"sigmoid", RouterScore::kSigmoid},
    {"sqrtsoftplus", RouterScore::kSqrtSoftplus},
}};

enum class TopkMethod { kGreedy, kGroupLimited, kNoAux };
constexpr std::array<Choice<TopkMethod>, 3> kTopkMethods = {{
    {"greedy", TopkMethod::kGreedy},
    {"group_limited_greedy", TopkMethod::kGroupLimited},
    {"noaux_tc", TopkMethod::kNoAux},
}};

// How transformers spells V4's compress_ratios.
constexpr std::array<Choice<int>, 3> kV4LayerTypes = {{
    {"sliding_attention", 0},
    {"compressed_sparse_attention", kCsaRatio},
    {"heavily_compressed_attention", kHcaRatio},
}};

Architecture ParseArchitecture(const ConfigFields& fields) {
  if (!fields.Has("model_type") && fields.Has("n_layers")) {
    fields.Refuse("model_type",
                  "is missing: this is a config of DeepSeek's native inference demo, which is not "
                  "supported; use the config.json that comes with the checkpoint");
  }
  if (fields.Word("model_type") == "deepseek_v41_text") return Architecture::kDeepseekV41;
  return fields.OneOf("model_type", kArchitectures);
}

void AddEosTokens(const ConfigFields& fields, ModelConfig& config) {
  std::vector<int32_t>& ids = config.eos_token_ids;
  std::vector<bool> listed(config.vocab_size);
  for (const int id : ids) listed[id] = true;
  // An id outside the vocabulary is never generated. Models with a cut vocabulary keep such ids.
  for (const int id : fields.Ints("eos_token_id", {-1, INT_MAX})) {
    if (id < 0 || id >= config.vocab_size || listed[id]) continue;
    listed[id] = true;
    ids.push_back(id);
  }
}

void AddSpecialTokens(const ConfigFields& fields, ModelConfig& config) {
  const int bos = fields.Int("bos_token_id", {-1, INT_MAX}, config.bos_token_id);
  config.bos_token_id = bos < config.vocab_size ? bos : -1;
  AddEosTokens(fields, config);
}

void ParseCommon(const ConfigFields& fields, ModelConfig& config) {
  config.vocab_size = fields.Int("vocab_size", kVocabSize);
  config.hidden_size = fields.Int("hidden_size", kWidth);
  config.num_hidden_layers = fields.Int("num_hidden_layers", {1, kMaxLayers});
  config.num_attention_heads = fields.Int("num_attention_heads", kHeads);
  config.max_position_embeddings = fields.Int("max_position_embeddings", {2, kMaxPositions});
  config.rms_norm_eps = static_cast<float>(fields.Number("rms_norm_eps", kEpsilon, 1e-6));
  config.tie_word_embeddings = fields.Flag("tie_word_embeddings", false);
  AddSpecialTokens(fields, config);
  fields.OneOf("hidden_act", std::array<Choice<bool>, 2>{{{"silu", true}, {"swish", true}}},
               "silu");
  fields.ExpectFlag("mlp_bias", false);
}

void ParseDense(const ConfigFields& fields, ModelConfig& config) {
  const int heads = config.num_attention_heads;
  config.num_key_value_heads = fields.Int("num_key_value_heads", {1, heads}, heads);
  if (heads % config.num_key_value_heads != 0) {
    fields.Reject("num_key_value_heads", "must divide num_attention_heads");
  }
  config.qk_norm = config.architecture == Architecture::kQwen3;
  config.head_dim =
      fields.Int("head_dim", kWidth, config.qk_norm ? kQwen3HeadDim : config.hidden_size / heads);
  if (config.head_dim == 0 || config.head_dim % 16 != 0 || config.head_dim > kMaxHeadDim) {
    fields.Refuse("head_dim",
                  fmt::format("{} is not supported; Hadal supports multiples of 16 up to {}",
                              config.head_dim, kMaxHeadDim));
  }
  const bool is_qwen2 = config.architecture == Architecture::kQwen2;
  config.o_bias = !is_qwen2 && fields.Flag("attention_bias", false);
  config.qkv_bias = is_qwen2 || config.o_bias;
  fields.ExpectFlag("use_sliding_window", false);
  config.intermediate_size = fields.Int("intermediate_size", kFfnWidth);
  config.rope = ParseRope(fields);
}

void ParseExpertGroups(const ConfigFields& fields, MoeConfig& moe) {
  moe.n_group = fields.Int("n_group", {1, kMaxExpertGroups}, 1);
  moe.topk_group = fields.Int("topk_group", {1, moe.n_group}, moe.n_group);
  const int group_size = moe.n_routed_experts / moe.n_group;
  if (moe.n_routed_experts % moe.n_group != 0) {
    fields.Reject("n_group", "must divide n_routed_experts");
  }
  if (moe.n_group > 1 && moe.group_rank == GroupRank::kSumOfTwoBestKeys && group_size < 2) {
    fields.Reject("n_group", "must leave at least two experts in a group");
  }
  if (moe.topk_group * group_size < moe.num_experts_per_tok) {
    fields.Reject("topk_group", "leaves fewer experts than num_experts_per_tok");
  }
}

MoeConfig ParseMoe(const ConfigFields& fields, Architecture architecture) {
  const bool is_v2 = architecture == Architecture::kDeepseekV2;
  const bool is_v4 =
      architecture == Architecture::kDeepseekV4 || architecture == Architecture::kDeepseekV41;
  MoeConfig moe;
  moe.n_routed_experts = fields.Int("n_routed_experts", {1, kMaxRoutedExperts});
  moe.n_shared_experts = fields.Int("n_shared_experts", {0, kMaxExpertsPerToken}, 0);
  moe.num_experts_per_tok =
      fields.Int("num_experts_per_tok", {1, std::min(moe.n_routed_experts, kMaxExpertsPerToken)});
  moe.moe_intermediate_size = fields.Int("moe_intermediate_size", kFfnWidth);
  moe.routed_scaling_factor =
      static_cast<float>(fields.Number("routed_scaling_factor", {0, 1e6}, 1));
  fields.Expect("moe_layer_freq", 1);

  moe.scoring_func = fields.OneOf("scoring_func", kScoringFuncs,
                                  is_v2   ? "softmax"
                                  : is_v4 ? "sqrtsoftplus"
                                          : "sigmoid");
  // Neither DeepSeek's code nor transformers renormalises a softmax.
  moe.norm_topk_prob =
      moe.scoring_func != RouterScore::kSoftmax && fields.Flag("norm_topk_prob", true);
  const TopkMethod method =
      fields.OneOf("topk_method", kTopkMethods, is_v2 ? "greedy" : "noaux_tc");
  moe.has_correction_bias = method == TopkMethod::kNoAux;
  if (moe.has_correction_bias) moe.group_rank = GroupRank::kSumOfTwoBestKeys;
  if (method != TopkMethod::kGreedy && !is_v4) ParseExpertGroups(fields, moe);
  return moe;
}

// V4.1's drafter has fewer experts, and one in a GGUF file of its own may have more.
MoeConfig ParseDrafterMoe(const ConfigFields& fields, MoeConfig moe) {
  constexpr std::string_view kKey = "dspark_n_routed_experts";
  const int own = fields.Int(kKey, {1, kMaxRoutedExperts}, moe.n_routed_experts);
  if (own != moe.n_routed_experts && moe.n_group > 1) {
    fields.Refuse(kKey, "a drafter with groups of experts must have as many as the model");
  }
  moe.n_routed_experts = own;
  const int most = std::min(own / moe.n_group * moe.topk_group, kMaxExpertsPerToken);
  moe.num_experts_per_tok =
      fields.Int("dspark_num_experts_per_tok", {1, most}, std::min(moe.num_experts_per_tok, most));
  return moe;
}

void ParseIndexer(const ConfigFields& fields, ModelConfig& config) {
  fields.Expect("index_head_dim", kIndexDim);
  config.q_lora_rank = fields.Int("q_lora_rank", kWidth);
  config.index_n_heads = fields.Int("index_n_heads", {1, kMaxIndexHeads});
  config.index_topk = fields.Int("index_topk", kWidth);
}

void ParseDeepseek(const ConfigFields& fields, ModelConfig& config) {
  fields.Expect("qk_rope_head_dim", kRopeDim);
  fields.ExpectFlag("attention_bias", false);
  fields.ExpectFlag("rope_interleave", true);
  config.moe = ParseMoe(fields, config.architecture);
  config.drafter_moe = ParseDrafterMoe(fields, config.moe);
  config.num_nextn_predict_layers = fields.Int("num_nextn_predict_layers", kLayerCount,
                                               fields.Int("num_mtp_layers", kLayerCount, 0));
}

void ParseMla(const ConfigFields& fields, ModelConfig& config) {
  ParseDeepseek(fields, config);
  fields.Expect("kv_lora_rank", kLatentDim);
  fields.Expect("qk_nope_head_dim", kNopeDim);
  fields.Expect("v_head_dim", kNopeDim);
  config.q_lora_rank = fields.Int("q_lora_rank", {0, kWidth.max}, 0);
  config.intermediate_size = fields.Int("intermediate_size", kFfnWidth);
  config.moe.first_k_dense_replace = fields.Int("first_k_dense_replace", kLayerCount, 0);
  config.rope = ParseRope(fields);
  if (config.architecture == Architecture::kDeepseekV32) ParseIndexer(fields, config);
}

// With the entries of the draft layers, if there are any.
std::vector<int> ParseCompressRatios(const ConfigFields& fields, const ModelConfig& config) {
  const int num_layers = config.num_hidden_layers;
  std::vector<int> ratios = fields.Ints("compress_ratios", {0, INT_MAX});
  if (ratios.empty()) {
    for (const auto& [type, ratio] : kV4LayerTypes)
      fields.Object("compress_rates").Expect(type, ratio);
    for (const std::string& type : fields.Strings("layer_types")) {
      ratios.push_back(fields.Choose("layer_types", type, kV4LayerTypes));
    }
  }
  if (std::ssize(ratios) < num_layers || std::ssize(ratios) > kMaxLayers) {
    fields.Reject("compress_ratios",
                  fmt::format("has {} entries for {} layers", ratios.size(), num_layers));
  }
  const auto [small, large] = config.architecture == Architecture::kDeepseekV41
                                  ? std::pair{1, 2}
                                  : std::pair{kCsaRatio, kHcaRatio};
  for (const int ratio : ratios) {
    if (ratio == 0 || ratio == small || ratio == large) continue;
    fields.Refuse("compress_ratios", fmt::format("{} is not supported; Hadal supports 0, {} and {}",
                                                 ratio, small, large));
  }
  return ratios;
}

DsparkConfig ParseDspark(const ConfigFields& fields, const ModelConfig& config) {
  DsparkConfig dspark = {.block_size = fields.Int("dspark_block_size", {0, kMaxDecodeRows - 1}, 0)};
  if (dspark.block_size == 0) return dspark;
  const int listed = static_cast<int>(config.v4.compress_ratios.size()) - config.num_hidden_layers;
  dspark.num_stages = listed > 0 ? listed : kPublishedDsparkStages;
  dspark.noise_token_id = fields.Int("dspark_noise_token_id", {0, config.vocab_size - 1});
  dspark.markov_rank = fields.Int("dspark_markov_rank", kWidth);
  dspark.target_layer_ids =
      fields.Ints("dspark_target_layer_ids", {0, config.num_hidden_layers - 1});
  if (dspark.target_layer_ids.empty() || std::ssize(dspark.target_layer_ids) > kMaxLayers) {
    fields.Reject("dspark_target_layer_ids", fmt::format("must list 1 to {} layers", kMaxLayers));
  }
  return dspark;
}

void ParseV4(const ConfigFields& fields, ModelConfig& config) {
  ParseDeepseek(fields, config);
  ParseIndexer(fields, config);
  fields.Expect("head_dim", kLatentDim);
  fields.Expect("num_key_value_heads", 1);
  fields.Expect("hc_mult", kStreams);
  config.swiglu_limit = static_cast<float>(fields.Number("swiglu_limit", {0, 1e30}, 0));
  const std::vector<std::string> mlp_types = fields.Strings("mlp_layer_types");
  config.moe.num_hash_layers =
      fields.Int("num_hash_layers", kLayerCount, std::ranges::count(mlp_types, "hash_moe"));

  V4Config& v4 = config.v4;
  v4.sliding_window = fields.Int("sliding_window", kWidth);
  v4.o_groups = fields.Int("o_groups", kHeads);
  if (config.num_attention_heads % v4.o_groups != 0) {
    fields.Reject("o_groups", "must divide num_attention_heads");
  }
  v4.o_lora_rank = fields.Int("o_lora_rank", kWidth);
  v4.hc_eps = static_cast<float>(fields.Number("hc_eps", kEpsilon, 1e-6));
  v4.hc_sinkhorn_iters = fields.Int("hc_sinkhorn_iters", {1, 1000}, 20);
  config.rope = ParseV4WindowRope(fields);
  v4.compress_rope = ParseV4CompressRope(fields);
  v4.compress_ratios = ParseCompressRatios(fields, config);
  config.dspark = ParseDspark(fields, config);
  v4.compress_ratios.resize(config.num_hidden_layers);
}

}  // namespace

std::string_view NameOf(Architecture architecture) {
  return std::ranges::find(kArchitectures, architecture, &Choice<Architecture>::second)->first;
}

ModelConfig ParseModelConfig(std::string_view text, std::string_view source) {
  const nlohmann::json json = ParseJson(text, source);
  if (!json.is_object()) Fail(ErrorCode::kInvalidArgument, "{}: expected a JSON object", source);
  const ConfigFields whole(json, fmt::format("{}: ", source));
  ModelConfig config = {.architecture = ParseArchitecture(whole),
                        .quantization = ParseQuantization(whole, text)};
  const bool nested = config.architecture == Architecture::kDeepseekV41 && whole.Has("text_config");
  const ConfigFields fields = nested ? whole.Object("text_config") : whole;
  ParseCommon(fields, config);
  switch (config.architecture) {
    case Architecture::kQwen2:
    case Architecture::kQwen3:
    case Architecture::kLlama:
      ParseDense(fields, config);
      break;
    case Architecture::kDeepseekV4:
      ParseV4(fields, config);
      break;
    case Architecture::kDeepseekV41:
      AddSpecialTokens(whole, config);
      ParseV4(fields, config);
      ParseV41(fields, config);
      config.vision = ParseV41Vision(whole, config);
      break;
    case Architecture::kDeepseekV2:
    case Architecture::kDeepseekV3:
    case Architecture::kDeepseekV32:
      ParseMla(fields, config);
  }
  return config;
}

ModelConfig ReadModelConfig(const ModelMetadata& metadata) {
  const fs::path& path = metadata.path();
  if (std::error_code error; !metadata.gguf() && !fs::is_directory(path, error)) {
    RefuseOtherContainers(path.native(), {path.filename()});
  } else if (!metadata.Has(kConfigFile)) {
    RefuseOtherContainers(path.native(), ListFolder(path));
  }
  ModelConfig config =
      ParseModelConfig(metadata.Text(kConfigFile), metadata.PathOf(kConfigFile).native());

  const auto read_beside = [&](std::string_view name, const auto& use) {
    const nlohmann::json json = metadata.JsonIfAny(name);
    use(ConfigFields(json, metadata.PathOf(name).string() + ": "));
  };
  read_beside("hf_quant_config.json", [&](const ConfigFields& fields) {
    AddModelOpt(fields.Object("quantization"), config.quantization);
  });
  read_beside(kGenerationConfigFile,
              [&](const ConfigFields& fields) { AddEosTokens(fields, config); });
  if (config.architecture == Architecture::kDeepseekV41) ChooseV41Release(metadata, config.v41);
  return config;
}

ModelConfig ReadModelConfig(const fs::path& path) { return ReadModelConfig(ModelMetadata(path)); }

}  // namespace hadal
