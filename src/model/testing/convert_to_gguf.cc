#include "model/testing/convert_to_gguf.h"

#include <algorithm>
#include <sstream>
#include <utility>
#include <vector>

#include "base/json.h"

namespace hadal {
namespace {

// A part of a published name, and what replaces it. Each applies to the result of those before.
constexpr const char* kConversions = R"(
  model.embed_tokens token_embd  model.norm output_norm  lm_head output  model.layers blk
  ^embed. ^token_embd.  ^norm. ^output_norm.  ^head. ^output.  ^hc_head ^output_hc  ^layers ^blk
  input_layernorm attn_norm  post_attention_layernorm ffn_norm
  self_attn.indexer attn.indexer  attn.indexer.wq_b indexer.attn_q_b  attn.indexer.wk. indexer.attn_k.
  attn.indexer.weights_proj indexer.proj  attn.indexer.k_norm indexer.k_norm
  attn.indexer.compressor. indexer_compressor_  attn.compressor. attn_compressor_
  compressor_w compressor_  self_attn.o_proj attn_output  self_attn. attn_  _proj_with_mqa _mqa
  _layernorm _norm  attn_q_proj attn_q  _a_proj _a  _b_proj _b  k_proj k  attn_v_proj attn_v
  attn.q_norm attn_q_a_norm  attn.kv_norm attn_kv_a_norm  attn.wo_ attn_output_  attn.w attn_
  attn.attn_sink attn_sinks  .mlp. .ffn.  ffn.gate.e_score_correction_bias exp_probs_b.bias
  ffn.gate.bias exp_probs_b.bias  ffn.gate.tid2eid ffn_gate_tid2eid  ffn.gate.weight ffn_gate_inp.weight
  .gate_proj .w1  .up_proj .w3  .down_proj .w2
  ffn.shared_experts.w1 ffn_gate_shexp  ffn.shared_experts.w3 ffn_up_shexp
  ffn.shared_experts.w2 ffn_down_shexp  ffn.experts.w1 ffn_gate_exps  ffn.experts.w3 ffn_up_exps
  ffn.experts.w2 ffn_down_exps  ffn.w1 ffn_gate  ffn.w3 ffn_up  ffn.w2 ffn_down
  engram.embed engram_embd  engram.wkv engram_kv  engram.q_weight engram_q_norm
  engram.k_weight engram_k_norm)";

std::string ReplacedOnce(std::string text, std::string_view from, std::string_view to) {
  const size_t at = text.find(from);
  return at == std::string::npos ? text : text.replace(at, from.size(), to);
}

std::string ConvertedName(std::string name) {
  name.insert(0, "^");
  std::istringstream conversions(kConversions);
  for (std::string from, to; conversions >> from >> to;) name = ReplacedOnce(name, from, to);
  return name.substr(1) + (name.ends_with(".weight") || name.ends_with(".bias") ? "" : ".weight");
}

std::vector<std::string> NamesWith(std::string_view part, const GgufDraft& draft) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : draft.tensors) {
    if (name.find(part) != std::string::npos) names.push_back(name);
  }
  return names;
}

GgufDraft::Tensor TakeTensor(const std::string& name, GgufDraft& draft) {
  return std::move(draft.tensors.extract(name).mapped());
}

}  // namespace

GgufDraft ConvertToGguf(const std::filesystem::path& safetensors) {
  const SafetensorsFile file(safetensors);
  std::vector<StoredTensor> tensors = file.tensors();
  std::ranges::sort(tensors, {}, &StoredTensor::name);  // There are fewer than ten experts.
  GgufDraft draft;
  for (const StoredTensor& tensor : tensors) {
    std::string name = tensor.name;
    const size_t experts = name.find(".experts.");
    if (experts != std::string::npos) name.erase(experts + 9, 2);
    GgufDraft::Tensor& out = draft.tensors[ConvertedName(name)];
    const int64_t count = out.shape.empty() ? 1 : out.shape.front() + 1;
    out.shape = tensor.shape;
    if (experts != std::string::npos) out.shape.insert(out.shape.begin(), count);
    if (IsFloat(tensor.dtype)) {
      out.bytes += BytesOfValues(tensor.ToFloats());
    } else {
      out.type = kGgufI32;
      out.bytes = BytesOfValues(tensor.ToIndices(INT32_MAX));
    }
  }
  return draft;
}

void AddGgufKeys(const std::string& architecture, std::string_view keys, GgufDraft& draft) {
  draft.keys["general.architecture"] = architecture;
  const nlohmann::json parsed = ParseJson(keys, architecture);
  for (const auto& [key, value] : parsed.items()) {
    draft.keys[fmt::format("{}.{}", architecture, key)] = value;
  }
}

void PairRotaryRows(int head_dim, GgufDraft& draft) {
  for (const char* part : {".attn_q.", ".attn_k."}) {
    for (const std::string& name : NamesWith(part, draft)) {
      GgufDraft::Tensor& tensor = draft.tensors[name];
      const size_t row_bytes = tensor.bytes.size() / tensor.shape.front();
      std::string paired;
      for (int64_t head = 0; head < tensor.shape.front(); head += head_dim) {
        for (int64_t row = head; row < head + head_dim / 2; ++row) {
          paired += tensor.bytes.substr(row * row_bytes, row_bytes);
          paired += tensor.bytes.substr((row + head_dim / 2) * row_bytes, row_bytes);
        }
      }
      tensor.bytes = paired;
    }
  }
}

void SplitLatentUp(GgufDraft& draft) {
  for (const std::string& name : NamesWith("attn_kv_b", draft)) {
    const GgufDraft::Tensor joined = TakeTensor(name, draft);
    const int64_t heads = joined.shape.front() / 256;
    GgufDraft::Tensor keys = {{heads, 512, 128}};
    GgufDraft::Tensor values = {{heads, 128, 512}};
    for (int64_t head = 0; head < heads; ++head) {
      for (int i = 0; i < 512 * 128; ++i) {
        keys.bytes.append(joined.bytes, 4 * ((head * 256 + i % 128) * 512 + i / 128), 4);
      }
      values.bytes.append(joined.bytes, 4 * (head * 256 + 128) * 512, 4 * 128 * 512);
    }
    draft.tensors[ReplacedOnce(name, "kv_b", "k_b")] = keys;
    draft.tensors[ReplacedOnce(name, "kv_b", "v_b")] = values;
  }
}

void JoinTensors(std::string_view first, std::string_view second, std::string_view joined,
                 int pieces, GgufDraft& draft) {
  for (const std::string& name : NamesWith(first, draft)) {
    const GgufDraft::Tensor a = TakeTensor(name, draft);
    const GgufDraft::Tensor b = TakeTensor(ReplacedOnce(name, first, second), draft);
    GgufDraft::Tensor& out = draft.tensors[ReplacedOnce(name, first, joined)] = {a.shape};
    const size_t axis = pieces == 1 ? 0 : 1;
    out.shape[axis] += b.shape[axis];
    for (int piece = 0; piece < pieces; ++piece) {
      for (const std::string* bytes : {&a.bytes, &b.bytes}) {
        out.bytes.append(*bytes, bytes->size() / pieces * piece, bytes->size() / pieces);
      }
    }
  }
}

void MoveTensors(std::string_view from, std::string_view to, GgufDraft& draft, GgufDraft& out) {
  for (const std::string& name : NamesWith(from, draft)) {
    out.tensors[ReplacedOnce(name, from, to)] = TakeTensor(name, draft);
  }
}

}  // namespace hadal
