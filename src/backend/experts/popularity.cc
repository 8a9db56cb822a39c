#include "backend/experts/popularity.h"

#include <algorithm>
#include <cmath>

namespace hadal::experts {
namespace {

// In steps.
constexpr float kRecentHalfLife = 32;
constexpr float kLastingHalfLife = 512;
constexpr float kFitHalfLife = 256;

constexpr float kLastingShare = 0.25F;  // Of a score.
// Until the sums are larger than this, the fit is guessed.
constexpr float kFitGuessWeight = 0.05F;
// Scores below this are dropped, since subnormal floats are slow.
constexpr float kLeastScore = 1e-12F;

float KeptAfter(float steps, float half_life) { return std::exp2(-steps / half_life); }

}  // namespace

Popularity::Popularity(std::span<const Layer> layers, int num_experts)
    : layer_of_(num_experts), recent_(num_experts) {
  for (const Layer& layer : layers) {
    std::fill_n(layer_of_.begin() + layer.first, layer.count, static_cast<int>(layers_.size()));
    std::fill_n(recent_.begin() + layer.first, layer.count, layer.chance);
    layers_.push_back({layer, layer.chance});
  }
  lasting_ = recent_;
}

float Popularity::Score(int expert) const {
  return (1 - kLastingShare) * recent_[expert] + kLastingShare * lasting_[expert];
}

void Popularity::Use(int expert, float weight) {
  static const float kRecentGain = 1 - KeptAfter(1, kRecentHalfLife);
  static const float kLastingGain = 1 - KeptAfter(1, kLastingHalfLife);
  Fit& layer = layers_[layer_of_[expert]];
  const float before = Score(expert);
  layer.with_use += weight * (before - layer.mean);
  recent_[expert] += weight * kRecentGain;
  lasting_[expert] += weight * kLastingGain;
  layer.mean += (Score(expert) - before) / static_cast<float>(layer.count);
}

void Popularity::Advance(int steps) {
  const auto time = static_cast<float>(steps);
  const float recent_kept = KeptAfter(time, kRecentHalfLife);
  const float lasting_kept = KeptAfter(time, kLastingHalfLife);
  const float fit_kept = KeptAfter(time, kFitHalfLife);
  for (Fit& layer : layers_) {
    float sum = 0;
    float squares = 0;
    for (int expert = layer.first; expert < layer.first + layer.count; ++expert) {
      recent_[expert] = std::max(recent_[expert] * recent_kept, kLeastScore);
      lasting_[expert] = std::max(lasting_[expert] * lasting_kept, kLeastScore);
      const float score = Score(expert);
      sum += score;
      squares += score * score;
    }
    layer.mean = sum / static_cast<float>(layer.count);
    layer.with_use *= fit_kept;
    layer.with_itself = layer.with_itself * fit_kept + time * (squares - sum * layer.mean);
  }
}

void Popularity::Estimate(std::span<float> chances) const {
  for (const Fit& layer : layers_) {
    const float guess = layer.by_token_ids ? 0 : kFitGuessWeight;
    const float slope =
        std::clamp((layer.with_use + guess) / (layer.with_itself + kFitGuessWeight), 0.0F, 1.0F);
    for (int expert = layer.first; expert < layer.first + layer.count; ++expert) {
      chances[expert] = layer.mean + slope * (Score(expert) - layer.mean);
    }
  }
}

void Popularity::Restore(std::span<const float> lasting) {
  lasting_.assign(lasting.begin(), lasting.end());
  recent_ = lasting_;
  Advance(0);
}

}  // namespace hadal::experts
