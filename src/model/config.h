// A checkpoint's config.json, checked and typed. Fields keep the names that the file gives them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/dense_ops.h"
#include "backend/engram_ops.h"
#include "base/image.h"
#include "checkpoint/stored_matrix.h"

namespace hadal {

class ModelMetadata;

enum class Architecture {
  kDeepseekV2,
  kDeepseekV3,
  kDeepseekV32,
  kDeepseekV4,
  kDeepseekV41,
  kQwen2,
  kQwen3,
  kLlama
};

// The architecture's `model_type`.
std::string_view NameOf(Architecture architecture);

// RoPE takes a position as a float, which counts exactly up to here.
inline constexpr int kMaxPositions = 1 << 24;

enum class RopeScaling { kNone, kLinear, kYarn, kLlama3 };

struct RopeConfig {
  double theta = 10000;
  RopeScaling scaling = RopeScaling::kNone;
  double factor = 1;
  int original_max_position_embeddings = 0;
  double beta_fast = 32;  // These two are YaRN's.
  double beta_slow = 1;
  double low_freq_factor = 1;  // These two are Llama 3's.
  double high_freq_factor = 4;
  double magnitude = 1;      // Multiplies cosine and sine.
  double softmax_boost = 1;  // Multiplies MLA's softmax scale.
};

struct MoeConfig {
  int n_routed_experts = 0;  // 0: a dense network.
  int n_shared_experts = 0;
  int num_experts_per_tok = 0;
  int moe_intermediate_size = 0;
  int first_k_dense_replace = 0;
  int num_hash_layers = 0;
  RouterScore scoring_func = RouterScore::kSoftmax;
  bool has_correction_bias = false;
  int n_group = 1;
  int topk_group = 1;
  GroupRank group_rank = GroupRank::kBestKey;
  bool norm_topk_prob = false;
  float routed_scaling_factor = 1;
};

// Tokens in a compressed entry. Compressed sparse attention has overlapping groups and an indexer;
// heavily compressed attention has neither.
inline constexpr int kCsaRatio = 4;
inline constexpr int kHcaRatio = 128;

struct V4Config {
  std::vector<int> compress_ratios;  // One for each layer: 0, 4 or 128, and in V4.1 0, 1 or 2.
  RopeConfig compress_rope;          // Of the layers whose ratio is not 0.
  int sliding_window = 0;
  int o_groups = 0;
  int o_lora_rank = 0;
  float hc_eps = 0;
  int hc_sinkhorn_iters = 0;
};

struct EngramConfig {
  struct Table {
    int layer = 0;  // It adds to this layer's input.
    int rows = 0;
    NgramHash hash;
  };

  std::vector<Table> tables;
  int head_dim = 0;
  int pad_token_id = 0;
  int compressed_vocab_size = 0;  // The number of classes of tokens.
};

// What V4.1 has besides V4's fields.
struct V41Config {
  std::vector<int> kv_source_layer_ids;  // These two are ascending.
  std::vector<int> index_source_layer_ids;
  int candidate_source_layer_id = -1;  // -1: selections have one level.
  int candidate_topk_blocks = 0;
  EngramConfig engram;
  bool rounds_attention_output = false;  // The 1017 release does, and September's does not.
  std::string release;                   // Which of those it is taken for and why, in words.
};

struct VisionConfig {
  ImageGeometry geometry;
  int num_hidden_layers = 0;
  int hidden_size = 0;
  int num_attention_heads = 0;
  int intermediate_size = 0;
  double rope_theta = 0;

  int head_dim() const { return hidden_size / num_attention_heads; }
};

struct DsparkConfig {
  int block_size = 0;  // 0: the model has no DSpark drafter.
  int num_stages = 0;  // As far as the config tells; a checkpoint's tensors decide.
  int noise_token_id = 0;
  int markov_rank = 0;
  std::vector<int> target_layer_ids;  // The layers whose outputs it reads.
};

// The formats that the config announces. Only random weights follow them: a real tensor's format
// comes from its own header.
struct QuantizationConfig {
  struct Rule {
    std::string pattern;  // A module's name, a glob, or "re:" and a regular expression.
    WeightFormat format = WeightFormat::kBf16;
  };

  WeightFormat unquantized = WeightFormat::kBf16;
  WeightFormat linear = WeightFormat::kBf16;  // Of a linear layer that no rule matches.
  std::vector<Rule> rules;                    // The first match decides.
};

struct ModelConfig {
  Architecture architecture = Architecture::kDeepseekV3;
  int vocab_size = 0;
  int hidden_size = 0;
  int num_hidden_layers = 0;
  int max_position_embeddings = 0;
  int32_t bos_token_id = -1;           // -1: none.
  std::vector<int32_t> eos_token_ids;  // With those of generation_config.json.
  bool tie_word_embeddings = false;
  float rms_norm_eps = 0;

  int num_attention_heads = 0;
  int num_key_value_heads = 0;  // This and the next four: Qwen and Llama.
  int head_dim = 0;
  bool qkv_bias = false;
  bool o_bias = false;
  bool qk_norm = false;  // Each head's query and key has an RMS norm.
  int q_lora_rank = 0;   // 0: queries are projected in one step.
  int index_n_heads = 0;
  int index_topk = 0;  // 0: there is no indexer.
  RopeConfig rope;

  int intermediate_size = 0;  // Of a dense layer.
  float swiglu_limit = 0;
  MoeConfig moe;
  MoeConfig drafter_moe;

  V4Config v4;
  V41Config v41;
  std::optional<VisionConfig> vision;
  int num_nextn_predict_layers = 0;
  DsparkConfig dspark;
  QuantizationConfig quantization;
};

// Throws kInvalidArgument or kUnsupported, naming `source` and the field.
ModelConfig ParseModelConfig(std::string_view text, std::string_view source = "config.json");

// Also reads generation_config.json and hf_quant_config.json where they exist, and tells V4.1's
// releases apart.
ModelConfig ReadModelConfig(const ModelMetadata& metadata);
ModelConfig ReadModelConfig(const std::filesystem::path& path);

}  // namespace hadal
