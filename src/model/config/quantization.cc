#include "model/config/quantization.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

namespace hadal {
namespace {

enum class Method { kFp8, kQuark, kCompressedTensors, kModelOpt };

constexpr std::array<Choice<Method>, 5> kMethods = {{
    {"fp8", Method::kFp8},
    {"quark", Method::kQuark},
    {"compressed-tensors", Method::kCompressedTensors},
    {"modelopt", Method::kModelOpt},
    {"modelopt_fp4", Method::kModelOpt},
}};

constexpr size_t kMaxOverrides = 4096;
constexpr std::string_view kNoNvfp4 = "NVFP4 is supported only as NVIDIA's ModelOpt writes it";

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

void AddModelOpt(const ConfigFields& fields, QuantizationConfig& config) {
  const auto require_nvfp4 = [](const ConfigFields& scheme) {
    if (const std::string algorithm = scheme.Word("quant_algo"); algorithm != "nvfp4") {
      scheme.Refuse("quant_algo", fmt::format("'{:.60}' is not supported; use NVFP4", algorithm));
    }
    if (scheme.Has("group_size")) scheme.Expect("group_size", kNvfp4GroupSize);
  };
  if (!fields.Has("quant_algo")) return;
  std::vector<QuantizationConfig::Rule> rules;
  if (fields.Word("quant_algo") == "mixed_precision") {
    const ConfigFields layers = fields.Object("quantized_layers");
    for (std::string& module : layers.Keys()) {
      require_nvfp4(layers.Object(module));
      rules.push_back({std::move(module), WeightFormat::kNvfp4});
    }
  } else {
    require_nvfp4(fields);
    for (const char* key : {"exclude_modules", "ignore"}) {
      for (std::string& pattern : fields.Strings(key))
        rules.push_back({std::move(pattern), config.unquantized});
    }
    config.linear = WeightFormat::kNvfp4;
  }
  if (rules.size() > kMaxOverrides) {
    fields.Refuse("quant_algo", fmt::format("has more than {} exceptions", kMaxOverrides));
  }
  config.rules.insert(config.rules.begin(), rules.begin(), rules.end());
}

QuantizationConfig ParseQuantization(const ConfigFields& config, std::string_view text) {
  QuantizationConfig result = {.unquantized = UnquantizedFormat(config)};
  result.linear = result.unquantized;
  const ConfigFields fields = config.Object("quantization_config");
  if (fields.Keys().empty()) return result;

  // What ModelOpt ignores keeps the format that it had.
  const bool requantized = fields.Has("quant_algo");
  for (const char* key : {"exclude", "ignore", "ignored_layers", "modules_to_not_convert"}) {
    if (requantized) break;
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
    case Method::kModelOpt:
      break;
  }
  AddModelOpt(fields, result);
  return result;
}

}  // namespace hadal
