#include "model/gguf/tensor_names.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <span>
#include <utility>

#include "base/error.h"
#include "model/gguf/engram_tables.h"
#include "model/weights/weight_source.h"

namespace hadal {
namespace {

using Form = GgufWeight::Form;

// Names are without ".weight". A tensor may be in several rules.
struct NameRule {
  std::string_view stored;
  std::string_view published;  // Empty: a copy, or the `second` of another rule.
  Form form = Form::kWhole;
};
using NameRules = std::span<const NameRule>;

constexpr auto kTransformersTop = std::to_array<NameRule>({
    {"token_embd", "model.embed_tokens"},
    {"output_norm", "model.norm"},
    {"output", "lm_head"},
    {"rope_freqs", kRopeDivisorsTensor},
});

constexpr auto kTransformersLayer = std::to_array<NameRule>({
    {"attn_norm", "input_layernorm"},
    {"attn_q", "self_attn.q_proj", Form::kPairedRows},
    {"attn_k", "self_attn.k_proj", Form::kPairedRows},
    {"attn_v", "self_attn.v_proj"},
    {"attn_q_norm", "self_attn.q_norm"},
    {"attn_k_norm", "self_attn.k_norm"},
    {"attn_output", "self_attn.o_proj"},
    {"attn_q_a", "self_attn.q_a_proj"},
    {"attn_q_a_norm", "self_attn.q_a_layernorm"},
    {"attn_q_b", "self_attn.q_b_proj"},
    {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
    {"attn_kv_a_norm", "self_attn.kv_a_layernorm"},
    {"attn_k_b", "self_attn.k_b_proj"},
    {"attn_v_b", "self_attn.v_b_proj"},
    {"attn_kv_b", "self_attn.kv_b_proj"},
    {"indexer.attn_q_b", "self_attn.indexer.wq_b"},
    {"indexer.attn_k", "self_attn.indexer.wk"},
    {"indexer.k_norm", "self_attn.indexer.k_norm"},
    {"indexer.proj", "self_attn.indexer.weights_proj"},
    {"ffn_norm", "post_attention_layernorm"},
    {"ffn_gate", "mlp.gate_proj"},
    {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
    {"ffn_gate_inp", "mlp.gate"},
    {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias"},
    {"ffn_gate_shexp", "mlp.shared_experts.gate_proj"},
    {"ffn_up_shexp", "mlp.shared_experts.up_proj"},
    {"ffn_down_shexp", "mlp.shared_experts.down_proj"},
    {"ffn_gate_exps", "mlp.experts.*.gate_proj", Form::kExperts},
    {"ffn_up_exps", "mlp.experts.*.up_proj", Form::kExperts},
    {"ffn_down_exps", "mlp.experts.*.down_proj", Form::kExperts},
    {"ffn_gate_up_exps", "mlp.experts.*.gate_proj", Form::kFusedGates},
    {"ffn_gate_up_exps", "mlp.experts.*.up_proj", Form::kFusedUps},
    {"nextn.eh_proj", "eh_proj"},
    {"nextn.enorm", "enorm"},
    {"nextn.hnorm", "hnorm"},
    {"nextn.shared_head_norm", "shared_head.norm"},
    {"nextn.embed_tokens", ""},
    {"nextn.shared_head_head", ""},
});

constexpr auto kV4Top = std::to_array<NameRule>({
    {"token_embd", "embed"},
    {"output_norm", "norm"},
    {"output", "head"},
    {"output_hc_fn", "hc_head_fn"},
    {"output_hc_base", "hc_head_base"},
    {"output_hc_scale", "hc_head_scale"},
});

// Those that are missing here, such as the norms and hc_attn_fn, have their published names.
constexpr auto kV4Layer = std::to_array<NameRule>({
    {"attn_q_a", "attn.wq_a"},
    {"attn_q_a_norm", "attn.q_norm"},
    {"attn_q_b", "attn.wq_b"},
    {"attn_kv", "attn.wkv"},
    {"attn_kv_a_norm", "attn.kv_norm"},
    {"attn_sinks", "attn.attn_sink"},
    {"attn_output_a", "attn.wo_a"},
    {"attn_output_b", "attn.wo_b"},
    {"attn_compressor_kv", "attn.compressor.wkv"},
    {"attn_compressor_gate", "attn.compressor.wgate"},
    {"attn_compressor_ape", "attn.compressor.ape"},
    {"attn_compressor_norm", "attn.compressor.norm"},
    {"indexer_compressor_kv", "attn.indexer.compressor.wkv"},
    {"indexer_compressor_gate", "attn.indexer.compressor.wgate"},
    {"indexer_compressor_ape", "attn.indexer.compressor.ape"},
    {"indexer_compressor_norm", "attn.indexer.compressor.norm"},
    {"indexer.attn_q_b", "attn.indexer.wq_b"},
    {"indexer.attn_k", "attn.indexer.wk"},
    {"indexer.k_norm", "attn.indexer.k_norm"},
    {"indexer.proj", "attn.indexer.weights_proj"},
    {"ffn_gate_inp", "ffn.gate"},
    {"ffn_gate_tid2eid", "ffn.gate.tid2eid"},
    {"exp_probs_b.bias", "ffn.gate.bias"},
    {"exp_probs_b_vl.bias", "ffn.gate.bias_vl"},
    {"ffn_gate_shexp", "ffn.shared_experts.w1"},
    {"ffn_up_shexp", "ffn.shared_experts.w3"},
    {"ffn_down_shexp", "ffn.shared_experts.w2"},
    {"ffn_gate_exps", "ffn.experts.*.w1", Form::kExperts},
    {"ffn_up_exps", "ffn.experts.*.w3", Form::kExperts},
    {"ffn_down_exps", "ffn.experts.*.w2", Form::kExperts},
    {"ffn_gate_up_exps", "ffn.experts.*.w1", Form::kFusedGates},
    {"ffn_gate_up_exps", "ffn.experts.*.w3", Form::kFusedUps},
    {"engram_kv", "engram.wkv"},
    {"engram_gate", "engram.q_weight"},
    {"engram_gate", "engram.k_weight", Form::kOnes},
    {"engram_q_norm", "engram.q_weight"},  // These two are ds4's,
    {"engram_k_norm", "engram.k_weight"},
    {"engram_wkv", "engram.wkv"},  // and these three ISTA-DASLab's.
    {"engram_q", "engram.q_weight"},
    {"engram_k", "engram.k_weight"},
    {"nextn.eh_proj", "e_proj", Form::kLeftHalf},
    {"nextn.eh_proj", "h_proj", Form::kRightHalf},
    {"nextn.enorm", "enorm"},
    {"nextn.hnorm", "hnorm"},
    {"nextn.shared_head_norm", "norm"},
    {"nextn.embed_tokens", ""},
    {"nextn.shared_head_head", ""},
});

// The top levels of drafters' files, within the first of their layers or the last.
constexpr auto kFirstStageTop = std::to_array<NameRule>({
    {"fc", "main_proj"},
    {"enc.output_norm", "main_norm"},
});

constexpr auto kLastStageTop = std::to_array<NameRule>({
    {"token_embd", ""},
    {"output", ""},
    {"output_norm", "norm"},
    {"output_hc_fn", "hc_head_fn"},
    {"output_hc_base", "hc_head_base"},
    {"output_hc_scale", "hc_head_scale"},
    {"markov_w1", "markov_head.markov_w1"},
    {"markov_w2", "markov_head.markov_w2"},
    {"conf_proj", "confidence_head.proj"},
});

constexpr auto kTowerTop = std::to_array<NameRule>({
    {"mm.1", "aligner.w1"},
    {"mm.2", "aligner.w2"},
    {"v.patch_embd", "vision.patch_embed.proj"},
    {"v.post_ln", "vision.norm"},
    {"v.token_embd.img_start", "image_start"},
    {"v.token_embd.img_end", "image_end"},
    {"v.image_newline", "image_newline"},
});

constexpr auto kTowerLayer = std::to_array<NameRule>({
    {"ln1", "norm1"},
    {"ln2", "norm2"},
    {"attn_qkv", "attn.wqkv"},
    {"attn_out", "attn.wo"},
    {"ffn_gate", "mlp.w1", Form::kTwoHalves},
    {"ffn_up", ""},
    {"ffn_down", "mlp.w2"},
});

bool HasV4Names(Architecture architecture) {
  return architecture == Architecture::kDeepseekV4 || architecture == Architecture::kDeepseekV41;
}

std::string_view WithoutSuffix(std::string_view name, std::string_view suffix) {
  return name.ends_with(suffix) ? name.substr(0, name.size() - suffix.size()) : name;
}

struct LayerTensor {
  int layer;
  std::string_view leaf;
};

// PREFIX N . LEAF
std::optional<LayerTensor> SplitAtLayer(std::string_view name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return std::nullopt;
  uint16_t layer = 0;
  const auto [end, error] = std::from_chars(name.begin() + prefix.size(), name.end(), layer);
  if (error != std::errc() || end == name.end() || *end != '.') return std::nullopt;
  return LayerTensor{layer, {end + 1, name.end()}};
}

class TensorNamer {
 public:
  TensorNamer(const GgufModel& model, Architecture architecture)
      : architecture_(architecture), num_layers_(model.main.BackboneLayers()) {
    AddAll(model.main, &TensorNamer::AddToBackbone);
    if (model.drafter) AddAll(*model.drafter, &TensorNamer::AddToDrafter);
    if (model.vision) AddAll(*model.vision, &TensorNamer::AddToTower);
  }

  GgufWeights Take() { return std::move(weights_); }

 private:
  void AddAll(const GgufSet& set, void (TensorNamer::*add)(const GgufTensor&)) {
    set_ = &set;
    for (const auto& [name, tensor] : set.tensors) {
      // A matrix brings its scale along. Inputs are scaled as they come, so theirs has no use.
      const std::string_view module = WithoutSuffix(WithoutSuffix(name, ".scale"), ".input_scale");
      if (module == name || set.Find(fmt::format("{}.weight", module)) == nullptr) {
        (this->*add)(tensor);
      }
    }
  }

  void AddToBackbone(const GgufTensor& tensor) {
    if (architecture_ == Architecture::kDeepseekV41 && IsEngramTableOrConstant(tensor.name)) return;
    const bool is_v4 = HasV4Names(architecture_);
    const std::optional<LayerTensor> in_layer = SplitAtLayer(tensor.name, "blk.");
    if (!in_layer)
      return Add(tensor, "", tensor.name, is_v4 ? NameRules(kV4Top) : kTransformersTop);
    const auto [layer, leaf] = *in_layer;
    if (!is_v4)
      return Add(tensor, fmt::format("model.layers.{}.", layer), leaf, kTransformersLayer);
    // V4.1 has no MTP layer, and ds4 writes no block_count for it.
    const bool is_mtp = architecture_ == Architecture::kDeepseekV4 && layer >= num_layers_;
    const std::string prefix =
        !is_mtp ? fmt::format("layers.{}.", layer) : fmt::format("mtp.{}.", layer - num_layers_);
    Add(tensor, prefix, leaf, kV4Layer);
  }

  void AddToDrafter(const GgufTensor& tensor) {
    const bool is_dspark = set_->architecture() == "dflash";
    if (const auto in_layer = SplitAtLayer(tensor.name, is_dspark ? "blk." : "mtp.")) {
      return Add(tensor, fmt::format("mtp.{}.", in_layer->layer), in_layer->leaf, kV4Layer);
    }
    if (tensor.name.starts_with("blk.")) return AddToBackbone(tensor);
    const std::string_view stem = WithoutSuffix(tensor.name, ".weight");
    if (!is_dspark && stem == "output_norm") return;  // A copy of the backbone's.
    if (std::ranges::count(kFirstStageTop, stem, &NameRule::stored) > 0) {
      return Add(tensor, "mtp.0.", tensor.name, kFirstStageTop);
    }
    const int64_t stages = is_dspark ? set_->keys().Integer("dflash.block_count") : 1;
    Add(tensor, fmt::format("mtp.{}.", std::max<int64_t>(stages, 1) - 1), tensor.name,
        kLastStageTop);
  }

  void AddToTower(const GgufTensor& tensor) {
    const std::optional<LayerTensor> in_layer = SplitAtLayer(tensor.name, "v.blk.");
    if (!in_layer) return Add(tensor, "", tensor.name, kTowerTop);
    Add(tensor, fmt::format("vision.blocks.{}.", in_layer->layer), in_layer->leaf, kTowerLayer);
  }

  // `leaf` ends the tensor's name.
  void Add(const GgufTensor& tensor, const std::string& prefix, std::string_view leaf,
           NameRules rules) {
    const std::string_view stem = WithoutSuffix(leaf, ".weight");
    const auto beside = [&](std::string_view other) {
      return set_->Find(fmt::format("{}{}", WithoutSuffix(tensor.name, leaf), other));
    };
    // Some files have the joined matrix as well as its halves.
    if (stem == "attn_kv_b" && beside("attn_k_b.weight") != nullptr) return;
    const GgufTensor* scale = stem == leaf ? nullptr : beside(fmt::format("{}.scale", stem));
    bool known = false;
    for (const NameRule& rule : rules) {
      const bool is_bias = stem != rule.stored && WithoutSuffix(stem, ".bias") == rule.stored;
      if (stem != rule.stored && (!is_bias || rule.published.empty())) continue;
      known = true;
      if (rule.published.empty()) continue;
      GgufWeight weight = {.tensor = &tensor, .form = rule.form, .scale = scale};
      if (rule.form == Form::kPairedRows && architecture_ != Architecture::kLlama) {
        weight.form = Form::kWhole;
      } else if (rule.form == Form::kTwoHalves) {
        weight.second = beside("ffn_up.weight");
        if (weight.second == nullptr) tensor.Reject("has no ffn_up beside it");
        if (scale != nullptr || beside("ffn_up.scale") != nullptr) {
          tensor.Refuse("a scale for it or for ffn_up is not supported");
        }
      }
      Insert(fmt::format("{}{}{}", prefix, rule.published, is_bias ? ".bias" : ""), weight);
    }
    if (!known) Insert(prefix + std::string(stem), {.tensor = &tensor, .scale = scale});
  }

  void Insert(const std::string& name, const GgufWeight& weight) {
    const auto [place, is_new] = weights_.emplace(GgufWeightKey(name), weight);
    if (!is_new) weight.tensor->Reject(fmt::format("repeats {}", place->second.tensor->name));
  }

  Architecture architecture_;
  int64_t num_layers_;
  const GgufSet* set_ = nullptr;
  GgufWeights weights_;
};

}  // namespace

std::string GgufWeightKey(std::string_view name) {
  return fmt::format("{}.", WithoutSuffix(name, ".weight"));
}

GgufWeights NameGgufTensors(const GgufModel& model, Architecture architecture) {
  return TensorNamer(model, architecture).Take();
}

std::string GgufNameOf(std::string_view key, Architecture architecture) {
  std::string_view name = WithoutSuffix(key, ".");
  const bool is_v4 = HasV4Names(architecture);
  NameRules rules = is_v4 ? NameRules(kV4Top) : kTransformersTop;
  std::string prefix;
  if (const auto in_layer = SplitAtLayer(name, is_v4 ? "layers." : "model.layers.")) {
    prefix = fmt::format("blk.{}.", in_layer->layer);
    name = in_layer->leaf;
    rules = is_v4 ? NameRules(kV4Layer) : kTransformersLayer;
  }
  const auto rule = std::ranges::find(rules, name, &NameRule::published);
  return prefix + std::string(rule == rules.end() ? name : rule->stored);
}

}  // namespace hadal
