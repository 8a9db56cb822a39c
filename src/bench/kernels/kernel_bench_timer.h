// Checks and times one workload of `hadal bench kernels`.
#pragma once

#include <optional>
#include <vector>

#include "backend/kernel_probe.h"
#include "bench/kernels/kernel_bench_ops.h"

namespace hadal {

// Runs one call and returns some rows of its result, which is empty if it only writes a cache. A
// selection becomes a 1 for each entry in it. Throws if all are zero or any is not finite, since
// such data draws less power and would flatter the time.
std::vector<float> SampleResult(BenchData& data, const Workload& workload);

// Median times of a call inside a graph, with data that no cache holds.
struct CallTimes {
  double op_us = 0;
  double stage_us = 0;  // The whole op's, without a stage or a KernelProbe.
};
CallTimes TimeCalls(BenchData& data, const Workload& workload, std::optional<OpStage> stage);

}  // namespace hadal
