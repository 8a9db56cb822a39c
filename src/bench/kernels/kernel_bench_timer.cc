#include "bench/kernels/kernel_bench_timer.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <span>
#include <thread>

#include "base/error.h"
#include "base/numeric.h"

namespace hadal {
namespace {

// Calls rotate over this much data, so that none finds its own in a cache.
constexpr double kColdBytes = 256 << 20;
constexpr int kMaxCopies = 512;
// A graph this long makes the cost of launching it and waiting for it about half a percent.
constexpr double kGraphUs = 3000;
constexpr int kSamples = 5;
// Lets the card's power limit forget the row before. With it cuBLASLt takes as long as it did in
// the run that timed the peers, and without it up to 15% longer.
constexpr std::chrono::milliseconds kRest{40};
constexpr int64_t kCheckedRows = 7;

double TimeLaunchUs(Backend& backend, Graph& graph) {
  backend.Synchronize();
  const auto start = std::chrono::steady_clock::now();
  graph.Launch();
  backend.Synchronize();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

double MedianUs(Backend& backend, const std::function<void()>& work) {
  std::unique_ptr<Graph> graph = backend.Capture(work);
  graph->Launch();
  const int repeats = std::ceil(kGraphUs / TimeLaunchUs(backend, *graph));
  if (repeats > 1) {
    graph = backend.Capture([&] {
      for (int i = 0; i < repeats; ++i) work();
    });
    graph->Launch();
  }
  std::array<double, kSamples> samples;
  backend.Synchronize();
  std::this_thread::sleep_for(kRest);
  for (double& sample : samples) sample = TimeLaunchUs(backend, *graph);
  std::ranges::sort(samples);
  return samples[kSamples / 2] / repeats;
}

void AppendRow(Backend& backend, const Tensor& row, std::vector<float>& values) {
  std::vector<int32_t> words(row.cols);
  backend.Copy(words.data(), row.data, row.cols * ElementBytes(row.dtype));
  backend.Synchronize();
  if (row.dtype == DType::kI32) {
    constexpr uint32_t kMaxEntries = 1 << 18;
    values.resize(values.size() + kMaxEntries);
    for (const uint32_t entry : words) std::span(values).last(kMaxEntries)[entry % kMaxEntries] = 1;
    return;
  }
  for (int64_t i = 0; i < row.cols; ++i) {
    values.push_back(LoadFloat(reinterpret_cast<const std::byte*>(words.data()), row.dtype, i));
  }
}

}  // namespace

std::vector<float> SampleResult(BenchData& data, const Workload& workload) {
  data.Clear();
  const OpCall call = workload.prepare(data);
  data.Run(call.enqueue);
  std::vector<float> values;
  if (call.result.absent()) return values;
  const int64_t step = CeilDiv(call.result.rows, kCheckedRows);
  for (int64_t row = call.result.rows - 1; row >= 0; row -= step) {
    AppendRow(data.backend(), call.result.Rows(row, 1), values);
  }
  double magnitude = 0;
  for (const float value : values) magnitude += std::fabs(value);
  if (!std::isnormal(magnitude)) {
    Fail(ErrorCode::kInternal, "the result of {} is zero or not finite", workload.shape);
  }
  return values;
}

CallTimes TimeCalls(BenchData& data, const Workload& workload, std::optional<OpStage> stage) {
  Backend& backend = data.backend();
  data.Clear();
  std::vector<OpCall> calls(std::min<double>(std::ceil(kColdBytes / workload.bytes), kMaxCopies));
  for (OpCall& call : calls) call = workload.prepare(data);
  data.Run(calls.front().enqueue);
  const auto rotate = [&] {
    for (const OpCall& call : calls) call.enqueue();
  };
  const auto count = static_cast<double>(calls.size());
  const double op_us = MedianUs(backend, rotate) / count;
  auto* probe = dynamic_cast<KernelProbe*>(&backend);
  if (probe == nullptr || !stage) return {op_us, op_us};
  return {op_us, MedianUs(backend, [&] { probe->RunStage(*stage, rotate); }) / count};
}

}  // namespace hadal
