// The calls that `hadal bench kernels` times, and the work that each is credited with.
#pragma once

#include <functional>
#include <string>

#include "bench/kernels/kernel_bench_data.h"

namespace hadal {

struct OpCall {
  std::function<void()> enqueue;
  Tensor result;
};

struct Workload {
  std::string shape;
  double bytes = 0;  // The least that a call must read and write, with BF16 activations.
  double flops = 0;
  std::function<OpCall(BenchData&)> prepare;  // Each call gets arguments of its own.
};

Workload LinearWorkload(WeightFormat format, int m, int n, int k);
Workload VendorGemmWorkload(int m, int n, int k);  // Needs a KernelProbe.

// The tokens' choices are spread evenly over all the experts.
struct ExpertShape {
  WeightFormat format;
  int hidden_size;
  int top_k;
  int experts;
  int tokens;
};
Workload ExpertsWorkload(const ExpertShape& shape);

// With a `top_k`, decoding reads the FP8 cache. 0 attends to every position.
Workload MlaWorkload(int heads, const BenchSequences& sequences, int top_k = 0);
// V4's window, and `top_k` entries of the cache with ratio 4.
Workload WindowWorkload(int heads, const BenchSequences& sequences, int top_k);
// Ratio 1 is V3.2's indexer, and ratio 4 is V4's.
Workload IndexerWorkload(int ratio, const BenchSequences& sequences, int top_k);
Workload CompressWorkload(int ratio, const BenchSequences& sequences);

enum class HyperStage { kPre, kPostAndPre };
Workload HyperConnectWorkload(HyperStage stage, int tokens);

Workload SampleWorkload(int rows, const SlotSampling& settings);

}  // namespace hadal
