#include "bench/kernels/kernel_bench.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "bench/kernels/kernel_bench_rows.h"
#include "bench/kernels/kernel_bench_timer.h"

namespace hadal {
namespace {

using Json = nlohmann::ordered_json;

// Of the difference between the two sets of kernels. Rounding an input to E4M3 leaves 0.027, which
// an FFN does twice. A selection differs by the square root of twice the share that changed.
constexpr double kMaxDifference = 0.08;
constexpr double kMaxSelectionDifference = 0.15;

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

double RelativeDifference(const std::vector<float>& actual, const std::vector<float>& expected) {
  double differences = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    differences += std::pow(actual[i] - expected[i], 2);
    squares += std::pow(expected[i], 2);
  }
  return std::sqrt(differences / squares);
}

class KernelBench {
 public:
  KernelBench(Backend& backend, BackendOptions options) : data_(backend) {
    has_vendor_ = dynamic_cast<KernelProbe*>(&backend) != nullptr;
    if (!has_vendor_ || options.kernels == KernelSet::kPortable) return;
    options.device = Device::kCuda;
    options.kernels = KernelSet::kPortable;
    portable_backend_ = CreateBackend(options);
    portable_data_.emplace(*portable_backend_);
  }

  Json TimeFamily(const KernelFamily& family) {
    Json report = {{"name", family.name}, {"note", family.note}, {"rows", Json::array()}};
    int compared = 0;
    double log_ratios = 0;
    double total_us = 0;
    double peer_total_us = 0;
    for (const KernelRow& row : family.rows) {
      report["rows"].push_back(TimeRow(family, row));
      if (row.peer_us == 0) continue;
      const double us = report["rows"].back()["us"];
      ++compared;
      log_ratios += std::log(row.peer_us / us);
      total_us += us;
      peer_total_us += row.peer_us;
    }
    if (compared > 1) {
      report["mean_speedup"] = std::exp(log_ratios / compared);
      report["total_speedup"] = peer_total_us / total_us;
    }
    return report;
  }

  int num_wrong() const { return num_wrong_; }

 private:
  Json TimeRow(const KernelFamily& family, const KernelRow& row) {
    const Workload& workload = row.workload;
    const std::vector<float> result = SampleResult(data_, workload);
    const CallTimes times = TimeCalls(data_, workload, family.stage);
    Json report = {{"shape", workload.shape}, {"us", times.stage_us}, {"op_us", times.op_us}};
    if (family.stage != OpStage::kTopK) {
      report["gb_per_s"] = workload.bytes / times.stage_us / 1e3;
      report["tflop_per_s"] = workload.flops / times.stage_us / 1e6;
    }
    if (row.peer_us > 0) {
      report["peer_us"] = row.peer_us;
      report["speedup"] = row.peer_us / times.stage_us;
    }
    if (portable_data_ && !result.empty()) {
      const double difference = RelativeDifference(result, SampleResult(*portable_data_, workload));
      const bool selects = family.stage == OpStage::kScores || family.stage == OpStage::kTopK;
      num_wrong_ += difference > (selects ? kMaxSelectionDifference : kMaxDifference) ? 1 : 0;
      report["difference"] = difference;
    }
    if (row.vendor && has_vendor_) {
      try {
        SampleResult(data_, *row.vendor);
        report["cublaslt_us"] = TimeCalls(data_, *row.vendor, std::nullopt).op_us;
      } catch (const Error& error) {
        Log(LogLevel::kWarning, "leaving out cuBLASLt: {}", error.what());
        has_vendor_ = false;
      }
    }
    return report;
  }

  BenchData data_;
  bool has_vendor_;
  // The op suite holds these kernels to the reference, which would take hours at these sizes.
  std::unique_ptr<Backend> portable_backend_;
  std::optional<BenchData> portable_data_;
  int num_wrong_ = 0;
};

void PrintFamily(const Json& report) {
  struct Column {
    const char* field;
    const char* title;
    int decimals;
  };
  constexpr Column kColumns[] = {
      {"us", "us", 1},           {"gb_per_s", "GB/s", 0},      {"tflop_per_s", "TFLOP/s", 1},
      {"peer_us", "peer us", 1}, {"speedup", "speedup", 2},    {"cublaslt_us", "cuBLASLt", 1},
      {"op_us", "op us", 1},     {"difference", "differs", 4},
  };
  fmt::print("\n{:<36}", report["name"].get<std::string>());
  for (const Column& column : kColumns) fmt::print("{:>9}", column.title);
  for (const Json& row : report["rows"]) {
    fmt::print("\n  {:<34}", row["shape"].get<std::string>());
    for (const Column& column : kColumns) {
      fmt::print("{:>9}",
                 row.contains(column.field)
                     ? fmt::format("{:.{}f}", row[column.field].get<double>(), column.decimals)
                     : "-");
    }
  }
  if (report.contains("mean_speedup")) {
    fmt::print("\n  Speedup: {:.2f}x as a geometric mean, {:.2f}x on the sum.",
               report["mean_speedup"].get<double>(), report["total_speedup"].get<double>());
  }
  fmt::print("\n  {}\n", report["note"].get<std::string>());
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
        "Median time per call inside a graph, on random data that no cache holds: of the kernels\n"
        "that do the peer's work, and of the whole op. `differs` is from the portable kernels.\n"
        "Peers: {}.\n",
        backend->info().description, read_gb_per_s, kPeerSetup);
  }
  KernelBench bench(*backend, options.backend);
  for (const KernelFamily& family : families) {
    report["families"].push_back(bench.TimeFamily(family));
    if (!options.json) PrintFamily(report["families"].back());
  }
  if (options.json) fmt::print("{}\n", report.dump(2));
  if (bench.num_wrong() > 0) {
    Fail(ErrorCode::kInternal, "{} rows differ from the portable kernels by more than rounding",
         bench.num_wrong());
  }
}

}  // namespace hadal
