#include "backend/experts/swap_policy.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace hadal::experts {
namespace {

constexpr float kHalfLifeTokens = 2048;

// A swap costs as much as five uses of a host expert, so chance must not cause it. Two counts with
// equal means differ by the root of their sum, and the extremes of a few hundred by under 4 times
// that.
constexpr float kDeviations = 4;

struct Candidate {
  float gain;
  int layer;
  int hot;  // These two index the tables.
  int cold;
};

}  // namespace

SwapPolicy::SwapPolicy(std::vector<LayerGroups> layers) : layers_(std::move(layers)) {
  for (const LayerGroups& layer : layers_) stride_ = std::max(stride_, layer.n_routed_experts);
  scores_.resize(layers_.size() * stride_);
  for (const LayerGroups& layer : layers_) {
    const int on_device = layer.n_routed_experts - layer.num_host_experts;
    for (int expert = 0; expert < stride_; ++expert) {
      groups_.push_back(expert < on_device ? expert : expert + layer.num_fused);
    }
  }
}

std::vector<Swap> SwapPolicy::Update(std::span<const int32_t> counts, int max_swaps) {
  std::vector<Candidate> candidates;
  std::vector<int> on_host;
  std::vector<int> on_device;
  for (int index = 0; index < std::ssize(layers_); ++index) {
    const LayerGroups& layer = layers_[index];
    const int first = index * stride_;
    const int end = first + layer.n_routed_experts;
    const float choices = std::accumulate(counts.begin() + first, counts.begin() + end, 0.0F);
    const float kept = std::exp2(-choices / layer.top_k / kHalfLifeTokens);
    on_host.clear();
    on_device.clear();
    for (int i = first; i < end; ++i) {
      scores_[i] = scores_[i] * kept + counts[i];
      (groups_[i] < layer.first_host_group() ? on_device : on_host).push_back(i);
    }
    const auto score = [this](int i) { return scores_[i]; };
    const auto pairs = std::min<int64_t>({std::ssize(on_host), std::ssize(on_device), max_swaps});
    std::ranges::partial_sort(on_host, on_host.begin() + pairs, std::greater(), score);
    std::ranges::partial_sort(on_device, on_device.begin() + pairs, std::less(), score);
    for (int i = 0; i < pairs; ++i) {
      const float hot = score(on_host[i]);
      const float cold = score(on_device[i]);
      if (hot - cold <= kDeviations * std::sqrt(hot + cold)) break;
      candidates.push_back({hot - cold, index, on_host[i], on_device[i]});
    }
  }

  std::ranges::sort(candidates, std::greater(), &Candidate::gain);
  candidates.resize(std::min<size_t>(candidates.size(), max_swaps));
  std::vector<Swap> swaps;
  for (const auto& [gain, layer, hot, cold] : candidates) {
    swaps.push_back({layer, groups_[cold], groups_[hot] - layers_[layer].first_host_group()});
    std::swap(groups_[hot], groups_[cold]);
  }
  return swaps;
}

}  // namespace hadal::experts
