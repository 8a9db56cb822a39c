#include "model/testing/tiny_config.h"

#include <nlohmann/json.hpp>

#include "base/json.h"

namespace hadal {
namespace {

constexpr std::string_view kCommon = R"({
  "vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2,
  "intermediate_size": 96, "max_position_embeddings": 4096, "bos_token_id": 0, "eos_token_id": 1
})";

constexpr std::string_view kDense = R"({"num_key_value_heads": 1})";

constexpr std::string_view kMoe = R"({
  "n_routed_experts": 8, "n_shared_experts": 2, "num_experts_per_tok": 2,
  "moe_intermediate_size": 32, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1,
  "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
                   "mscale": 1, "mscale_all_dim": 1}
})";

constexpr std::string_view kV3 = R"({
  "q_lora_rank": 32, "n_group": 4, "topk_group": 2, "num_nextn_predict_layers": 1,
  "index_n_heads": 8, "index_topk": 16
})";

constexpr std::string_view kV4 = R"({
  "model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0],
  "num_hash_layers": 1, "sliding_window": 16, "o_groups": 2, "o_lora_rank": 32, "swiglu_limit": 2
})";

constexpr std::string_view kDspark = R"({
  "compress_ratios": [0, 4, 128, 0, 0], "dspark_block_size": 5, "dspark_noise_token_id": 2,
  "dspark_markov_rank": 16, "dspark_target_layer_ids": [1, 2]
})";

// Every kind of layer: a window alone, and entries and selections made, shared and made anew.
constexpr std::string_view kV41 = R"({
  "model_type": "deepseek_v41", "num_hidden_layers": 5, "compress_ratios": [0, 2, 2, 1, 1, 0, 0],
  "num_hash_layers": 0, "kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3, 4],
  "candidate_source_layer_id": 3, "candidate_topk_blocks": 3, "engram_layer_ids": [0, 2],
  "engram_num_embeddings": [60, 120], "engram_vocab_size": 10, "engram_max_ngram_size": 3,
  "engram_n_heads": 2, "engram_head_dim": 32, "engram_pad_token_id": 2,
  "engram_compressed_vocab_size": 4, "dspark_target_layer_ids": [2, 4],
  "dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 1
})";

}  // namespace

std::string TinyConfig(std::string_view name, std::string_view patch) {
  nlohmann::json config = {{"model_type", std::string(name)}};
  const auto add = [&](std::string_view fields) { config.merge_patch(ParseJson(fields, name)); };
  const bool dense = name == "llama" || name.starts_with("qwen");
  add(kCommon);
  add(dense ? kDense : kMoe);
  if (!dense && name != "deepseek_v2") add(kV3);
  if (name.starts_with("deepseek_v4") || name == "dspark") add(kV4);
  if (name == "dspark" || name == "deepseek_v41") add(kDspark);
  if (name == "deepseek_v41") add(kV41);
  add(patch);
  return config.dump();
}

}  // namespace hadal
