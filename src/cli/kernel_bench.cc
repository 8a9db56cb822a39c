#include "cli/kernel_bench.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cli/kernel_bench_rows.h"

namespace hadal {
namespace {

using Json = nlohmann::ordered_json;

// Calls rotate over this much data, so that none finds its own in a cache.
constexpr double kColdBytes = 256 << 20;
constexpr int kMaxCopies = 512;
// A graph this long makes the cost of launching it and waiting for it about half a percent.
constexpr double kGraphUs = 3000;
constexpr int kSamples = 5;

double TimeLaunchUs(Backend& backend, Graph& graph) {
  backend.Synchronize();
  const auto start = std::chrono::steady_clock::now();
  graph.Launch();
  backend.Synchronize();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

// Zeros and NaN draw less power than real data, and would flatter the time.
void CheckResult(Backend& backend, const Tensor& result, const Workload& workload) {
  if (result.absent()) return;
  std::vector<std::byte> row(result.cols * ElementBytes(result.dtype));
  backend.Copy(row.data(), result.Rows(result.rows - 1, 1).data, row.size());
  backend.Synchronize();
  double magnitude = 0;
  for (int64_t i = 0; i < result.cols; ++i) {
    magnitude += std::fabs(LoadFloat(row.data(), result.dtype, i));
  }
  if (!std::isnormal(magnitude)) {
    Fail(ErrorCode::kInternal, "the result of {} is zero or not finite", workload.shape);
  }
}

double MedianCallUs(BenchData& data, const Workload& workload) {
  Backend& backend = data.backend();
  data.Clear();
  std::vector<OpCall> calls(std::min<double>(std::ceil(kColdBytes / workload.bytes), kMaxCopies));
  for (OpCall& call : calls) call = workload.prepare(data);
  const auto rotate = [&] {
    for (const OpCall& call : calls) call.enqueue();
  };
  data.Run(calls.front().enqueue);
  CheckResult(backend, calls.front().result, workload);

  std::unique_ptr<Graph> graph = backend.Capture(rotate);
  graph->Launch();
  const int rotations = std::ceil(kGraphUs / TimeLaunchUs(backend, *graph));
  if (rotations > 1) {
    graph = backend.Capture([&] {
      for (int i = 0; i < rotations; ++i) rotate();
    });
    graph->Launch();
  }
  std::array<double, kSamples> samples;
  for (double& sample : samples) sample = TimeLaunchUs(backend, *graph);
  std::ranges::sort(samples);
  return samples[kSamples / 2] / (rotations * calls.size());
}

bool Matches(std::string_view name, std::string_view filter) {
  const size_t comma = filter.find(',');
  return name.find(filter.substr(0, comma)) != std::string_view::npos ||
         (comma != std::string_view::npos && Matches(name, filter.substr(comma + 1)));
}

std::vector<KernelFamily> ChosenFamilies(std::string_view filter) {
  std::vector<KernelFamily> families = KernelFamilies();
  std::string names;
  for (KernelFamily& family : families) {
    names += fmt::format(" {}", family.name);
    std::erase_if(family.rows, [&](const KernelRow& row) {
      return !Matches(fmt::format("{} {}", family.name, row.workload.shape), filter);
    });
  }
  std::erase_if(families, [](const KernelFamily& family) { return family.rows.empty(); });
  if (families.empty()) {
    Fail(ErrorCode::kInvalidArgument, "no row's name contains '{}'; the names start with:{}",
         filter, names);
  }
  return families;
}

Json TimeFamily(BenchData& data, const KernelFamily& family) {
  Json report = {{"name", family.name}, {"note", family.note}, {"rows", Json::array()}};
  int compared = 0;
  double log_ratios = 0;
  double total_us = 0;
  double peer_total_us = 0;
  for (const auto& [workload, peer_us] : family.rows) {
    const double us = MedianCallUs(data, workload);
    Json row = {{"shape", workload.shape},
                {"us", us},
                {"gb_per_s", workload.bytes / us / 1e3},
                {"tflop_per_s", workload.flops / us / 1e6}};
    if (peer_us > 0) {
      row["peer_us"] = peer_us;
      row["speedup"] = peer_us / us;
      ++compared;
      log_ratios += std::log(peer_us / us);
      total_us += us;
      peer_total_us += peer_us;
    }
    report["rows"].push_back(row);
  }
  if (compared > 1) {
    report["mean_speedup"] = std::exp(log_ratios / compared);
    report["total_speedup"] = peer_total_us / total_us;
  }
  return report;
}

void PrintFamily(const Json& report) {
  fmt::print("\n{:<40}{:>9}{:>8}{:>9}{:>9}{:>9}\n", report["name"].get<std::string>(), "us", "GB/s",
             "TFLOP/s", "peer us", "speedup");
  for (const Json& row : report["rows"]) {
    const auto value = [&](const char* key) { return row[key].get<double>(); };
    fmt::print("  {:<38}{:>9.1f}{:>8.0f}{:>9.1f}", row["shape"].get<std::string>(), value("us"),
               value("gb_per_s"), value("tflop_per_s"));
    if (row.contains("peer_us"))
      fmt::print("{:>9.1f}{:>8.2f}x", value("peer_us"), value("speedup"));
    fmt::print("\n");
  }
  if (report.contains("mean_speedup")) {
    fmt::print("  Speedup: {:.2f}x as a geometric mean, {:.2f}x on the sum.\n",
               report["mean_speedup"].get<double>(), report["total_speedup"].get<double>());
  }
  fmt::print("  {}\n", report["note"].get<std::string>());
  std::fflush(stdout);
}

}  // namespace

void RunKernelBench(const KernelBenchOptions& options) {
  const std::vector<KernelFamily> families = ChosenFamilies(options.filter);
  const std::unique_ptr<Backend> backend = CreateBackend(options.backend);
  const double read_gb_per_s = backend->MeasureReadBandwidth() / 1e9;
  Json report = {{"device", backend->info().description},
                 {"read_gb_per_s", read_gb_per_s},
                 {"peers", kPeerSetup}};
  if (!options.json) {
    fmt::print(
        "{}; a plain read reaches {:.0f} GB/s.\n"
        "Median time per call inside a graph, on random data that no cache holds.\n"
        "Peers: {}.\n",
        backend->info().description, read_gb_per_s, kPeerSetup);
  }
  BenchData data(*backend);
  for (const KernelFamily& family : families) {
    report["families"].push_back(TimeFamily(data, family));
    if (!options.json) PrintFamily(report["families"].back());
  }
  if (options.json) fmt::print("{}\n", report.dump(2));
}

}  // namespace hadal
