#include "model/config/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "model/config/config_fields.h"

namespace hadal {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr Bounds<double> kTheta = {2, 1e30};
constexpr Bounds<double> kPositive = {1e-6, 1e9};

constexpr std::array<Choice<RopeScaling>, 5> kScalings = {{
    {"default", RopeScaling::kNone},
    {"linear", RopeScaling::kLinear},
    {"yarn", RopeScaling::kYarn},
    {"deepseek_yarn", RopeScaling::kYarn},
    {"llama3", RopeScaling::kLlama3},
}};

ConfigFields ScalingFields(const ConfigFields& config) {
  return config.Object(config.Has("rope_scaling") ? "rope_scaling" : "rope_parameters");
}

RopeConfig ParseScaling(const ConfigFields& config, const ConfigFields& fields, double theta) {
  RopeConfig rope = {.theta = theta,
                     .scaling = fields.OneOf(fields.Has("rope_type") ? "rope_type" : "type",
                                             kScalings, "default")};
  if (rope.scaling == RopeScaling::kNone) return rope;
  rope.factor = fields.Number("factor", {1, 1e9});
  rope.original_max_position_embeddings =
      fields.Int("original_max_position_embeddings", {1, kMaxPositions},
                 config.Int("max_position_embeddings", {1, kMaxPositions}));
  rope.beta_fast = fields.Number("beta_fast", kPositive, rope.beta_fast);
  rope.beta_slow = fields.Number("beta_slow", kPositive, rope.beta_slow);
  fields.ExpectFlag("truncate", true);
  rope.low_freq_factor = fields.Number("low_freq_factor", kPositive, rope.low_freq_factor);
  rope.high_freq_factor = fields.Number("high_freq_factor", kPositive, rope.high_freq_factor);
  if (rope.high_freq_factor <= rope.low_freq_factor) {
    fields.Reject("high_freq_factor", "must exceed low_freq_factor");
  }
  return rope;
}

// YaRN sharpens attention to make up for the longer context. DeepSeek's mscale fields move some or
// all of that from the rotary part to the whole score.
void ParseYarnTemperature(const ConfigFields& fields, RopeConfig& rope) {
  const auto gain = [&](double mscale) { return 1 + 0.1 * mscale * std::log(rope.factor); };
  const double mscale = fields.Number("mscale", {0, 100}, 0);
  const double all_dim = fields.Number("mscale_all_dim", {0, 100}, 0);
  rope.magnitude =
      fields.Number("attention_factor", kPositive,
                    mscale > 0 && all_dim > 0 ? gain(mscale) / gain(all_dim) : gain(1));
  // R1-0528-Qwen3-8B cancels the gain with this. vLLM and SGLang read it; transformers does not.
  rope.magnitude *= fields.Number("attn_factor", kPositive, 1);
  rope.softmax_boost = gain(all_dim) * gain(all_dim);
}

// YaRN: a ramp between the pairs that turn beta_fast and beta_slow
// times in the original context.
double YarnShare(const RopeConfig& rope, int width, int pair) {
  const auto pair_with = [&](double turns) {
    return width * std::log(rope.original_max_position_embeddings / (kTurn * turns)) /
           (2 * std::log(rope.theta));
  };
  const double low = std::max(std::floor(pair_with(rope.beta_fast)), 0.0);
  const double high = std::min(std::ceil(pair_with(rope.beta_slow)), width - 1.0);
  return std::clamp((pair - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
}

double Llama3Share(const RopeConfig& rope, double frequency) {
  const double turns = rope.original_max_position_embeddings * frequency / kTurn;
  const double ramp =
      (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor);
  return 1 - std::clamp(ramp, 0.0, 1.0);
}

// How much of a pair's frequency is slowed by `factor`, from 0 to 1.
double SlowedShare(const RopeConfig& rope, int width, int pair, double frequency) {
  switch (rope.scaling) {
    case RopeScaling::kLinear:
      return 1;
    case RopeScaling::kYarn:
      return YarnShare(rope, width, pair);
    case RopeScaling::kLlama3:
      return Llama3Share(rope, frequency);
    default:
      return 0;
  }
}

}  // namespace

RopeConfig ParseRope(const ConfigFields& config) {
  const ConfigFields fields = ScalingFields(config);
  for (const ConfigFields* holder : {&config, &fields}) {
    if (holder->Number("partial_rotary_factor", {0, 1}, 1) != 1) {
      holder->Refuse("partial_rotary_factor", "Hadal supports only 1");
    }
  }
  const double theta =
      fields.Number("rope_theta", kTheta, config.Number("rope_theta", kTheta, 10000));
  RopeConfig rope = ParseScaling(config, fields, theta);
  if (rope.scaling == RopeScaling::kYarn) ParseYarnTemperature(fields, rope);
  return rope;
}

RopeConfig ParseV4WindowRope(const ConfigFields& config) {
  const ConfigFields fields = ScalingFields(config).Object("main");
  return ParseScaling(
      config, fields,
      fields.Number("rope_theta", kTheta, config.Number("rope_theta", kTheta, 10000)));
}

// V4 uses YaRN's frequencies without its temperature.
RopeConfig ParseV4CompressRope(const ConfigFields& config) {
  const ConfigFields fields = ScalingFields(config);
  const ConfigFields nested = fields.Object("compress");
  const double theta =
      nested.Number("rope_theta", kTheta, config.Number("compress_rope_theta", kTheta, 160000));
  return ParseScaling(config, fields.Has("compress") ? nested : fields, theta);
}

std::vector<float> RopeFrequencies(const RopeConfig& rope, int width) {
  std::vector<float> frequencies(width / 2);
  for (int pair = 0; pair < width / 2; ++pair) {
    const double plain = std::pow(rope.theta, -2.0 * pair / width);
    const double slowed = SlowedShare(rope, width, pair, plain);
    frequencies[pair] = static_cast<float>(plain * (1 - slowed + slowed / rope.factor));
  }
  return frequencies;
}

}  // namespace hadal
