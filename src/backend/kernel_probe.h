// What a GPU back end offers to benchmarks beside its ops: get it with dynamic_cast.
#pragma once

#include <functional>

#include "base/tensor.h"

namespace hadal {

// The parts of ops that other libraries have as kernels of their own.
enum class OpStage {
  kOther,
  kProduct,    // A matrix product, without the conversion of its input.
  kExperts,    // The same for routed experts.
  kAttention,  // Shared-KV attention and the merging of its pieces.
  kScores,     // The indexer's.
  kTopK,
};

// out = x * weight^T, with a scale for each 1 x 128 of x and each 128 x 128 of the weight.
struct VendorGemmArgs {
  Tensor x;       // [M, K], E4M3; M is a multiple of 4
  Tensor weight;  // [N, K], E4M3
  const float* x_scales = nullptr;
  const float* weight_scales = nullptr;
  Tensor out;  // [M, N], BF16
};

class KernelProbe {
 public:
  virtual ~KernelProbe() = default;

  // Calls `ops` and launches only the kernels of one stage. These read what an earlier whole run
  // of the same op left in scratch.
  virtual void RunStage(OpStage stage, const std::function<void()>& ops) = 0;

  // Returns what enqueues the product on the vendor's library. Throws kUnavailable without one.
  virtual std::function<void()> PlanVendorGemm(const VendorGemmArgs& args) = 0;
};

}  // namespace hadal
