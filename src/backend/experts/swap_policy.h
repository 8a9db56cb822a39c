// Decides from the router's choices which experts of a layer are on the device. It only keeps the
// books; its caller moves the weights.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace hadal::experts {

// A layer's groups are the device's routed experts, its fused shared ones, and then the host's.
struct LayerGroups {
  int n_routed_experts = 0;
  int top_k = 0;
  int num_fused = 0;
  int num_host_experts = 0;

  int first_host_group() const { return n_routed_experts - num_host_experts + num_fused; }
};

struct Swap {
  int layer;
  int device_group;
  int host_group;  // Counted from the host's first.
};

class SwapPolicy {
 public:
  // At first each layer's last experts are the host's.
  explicit SwapPolicy(std::vector<LayerGroups> layers);

  // Tables and counts are [layers, stride()], by expert.
  int stride() const { return stride_; }
  std::span<const int32_t> groups() const { return groups_; }

  // Takes the choices since the previous call. Returns the swaps that gain most, which groups()
  // then includes.
  std::vector<Swap> Update(std::span<const int32_t> counts, int max_swaps);

 private:
  std::vector<LayerGroups> layers_;
  int stride_ = 0;
  std::vector<int32_t> groups_;
  std::vector<float> scores_;  // Counts that fade.
};

}  // namespace hadal::experts
