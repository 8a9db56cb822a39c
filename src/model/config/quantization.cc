#include "model/config/quantization.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

namespace hadal {
namespace {

enum class Method { kFp8, kQuark, kCompressedTensors };

constexpr std::array<Choice<Method>, 3> kMethods = {{
    {"fp8", Method::kFp8},
    {"quark", Method::kQuark},
    {"compressed-tensors", Method::kCompressedTensors},
}};

constexpr size_t kMaxOverrides = 4096;
constexpr std::string_view kNoNvfp4 = "NVFP4 is not supported; use the FP8 or MXFP4 checkpoint";

WeightFormat UnquantizedFormat(const ConfigFields& config) {
  const std::string dtype = config.Word("dtype", config.Word("torch_dtype", ""));
  if (dtype == "float32") return WeightFormat::kF32;
  return dtype == "float16" ? WeightFormat::kF16 : WeightFormat::kBf16;
}

WeightFormat Fp8BlockFormat(const ConfigFields& fields, std::string_view key) {
  const std::vector<int> block = fields.Ints(key, {1, 1 << 20});
  if (block == std::vector{kFp8SmallBlockSize, kFp8SmallBlockSize}) {
    return WeightFormat::kFp8SmallBlock;
  }
  if (!block.empty() && block != std::vector{kFp8BlockSize, kFp8BlockSize}) {
    fields.Refuse(key, "Hadal supports only FP8 blocks of [128, 128] and [32, 32]");
  }
  return WeightFormat::kFp8Block;
}

// The first configs of V4 leave it out, and V4.1 says it among the `quantization` fields.
bool HasFp4Experts(const ConfigFields& config, const ConfigFields& quantization) {
  const std::string_view usual = config.Word("model_type") == "deepseek_v4" ? "fp4" : "";
  return config.Word("expert_dtype", quantization.Word("expert_dtype", usual)) == "fp4";
}

// `scheme` is Quark's global_quant_config, or one of its overrides.
WeightFormat QuarkFormat(const ConfigFields& scheme, WeightFormat unquantized) {
  if (!scheme.Has("weight")) return unquantized;
  const ConfigFields weight = scheme.Object("weight");
  const std::string dtype = weight.Word("dtype");
  if (dtype == "fp4") {
    if (weight.Int("group_size", {1, 1 << 20}, 0) == 16) weight.Refuse("group_size", kNoNvfp4);
    weight.Expect("group_size", kMxfp4GroupSize);
    return WeightFormat::kMxfp4;
  }
  if (dtype != "fp8_e4m3") {
    weight.Refuse("dtype", fmt::format("'{:.60}' is not supported; use fp4 or fp8_e4m3", dtype));
  }
  return weight.Word("qscheme", "") == "per_block" ? Fp8BlockFormat(weight, "block_size")
                                                   : WeightFormat::kFp8Channel;
}

void AddQuarkOverrides(const ConfigFields& quark, std::string_view text,
                       QuantizationConfig& result) {
  constexpr std::string_view kKey = "layer_quant_config";
  const ConfigFields overrides = quark.Object(kKey);
  const std::vector<std::string> patterns = overrides.Keys();
  if (patterns.size() > kMaxOverrides) {
    quark.Refuse(kKey, fmt::format("has more than {} entries", kMaxOverrides));
  }

  const size_t start = text.find(kKey);
  std::vector<std::pair<size_t, std::string>> by_position;
  by_position.reserve(patterns.size());
  for (const std::string& pattern : patterns) {
    by_position.emplace_back(text.find('"' + pattern + '"', start), pattern);
  }
  std::sort(by_position.begin(), by_position.end());
  for (const auto& [position, pattern] : by_position) {
    result.rules.push_back({pattern, QuarkFormat(overrides.Object(pattern), result.unquantized)});
  }
}

// Of compressed-tensors' formats, only FP8 is stored as a plain weight beside its scales.
WeightFormat CompressedTensorsFormat(const ConfigFields& fields) {
  const std::string format = fields.Word("format", "float-quantized");
  if (format.starts_with("nvfp4")) fields.Refuse("format", kNoNvfp4);
  if (format != "float-quantized") {
    fields.Refuse("format", fmt::format("'{:.60}' is not supported; use float-quantized", format));
  }
  const ConfigFields weights = fields.Object("config_groups").Object("group_0").Object("weights");
  return weights.Has("block_structure") ? Fp8BlockFormat(weights, "block_structure")
                                        : WeightFormat::kFp8Channel;
}

}  // namespace

void RefuseNvfp4(const ConfigFields& quantization) {
  for (const char* key : {"quant_algo", "moe_quant_algo", "quant_method"}) {
    const std::string word = quantization.Word(key, "");
    if (word.find("nvfp4") != std::string::npos || word == "modelopt_fp4") {
      quantization.Refuse(key, kNoNvfp4);
    }
  }
}

QuantizationConfig ParseQuantization(const ConfigFields& config, std::string_view text) {
  QuantizationConfig result = {.unquantized = UnquantizedFormat(config)};
  result.linear = result.unquantized;
  const ConfigFields fields = config.Object("quantization_config");
  if (fields.Keys().empty()) return result;
  RefuseNvfp4(fields);

  for (const char* key : {"exclude", "ignore", "ignored_layers", "modules_to_not_convert"}) {
    for (std::string& pattern : fields.Strings(key)) {
      result.rules.push_back({std::move(pattern), result.unquantized});
    }
  }
  switch (fields.OneOf("quant_method", kMethods)) {
    case Method::kFp8:
      result.linear = Fp8BlockFormat(fields, "weight_block_size");
      if (HasFp4Experts(config, fields)) result.rules.push_back({"experts", WeightFormat::kMxfp4});
      break;
    case Method::kQuark:
      result.linear = QuarkFormat(fields.Object("global_quant_config"), result.unquantized);
      AddQuarkOverrides(fields, text, result);
      break;
    case Method::kCompressedTensors:
      result.linear = CompressedTensorsFormat(fields);
      break;
  }
  return result;
}

}  // namespace hadal
