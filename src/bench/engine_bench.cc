#include "bench/engine_bench.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "backend/create.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "bench/bench_driver.h"
#include "engine/driver.h"
#include "engine/run/start_up.h"
#include "model/config.h"

namespace hadal {
namespace {

using Json = nlohmann::ordered_json;

// How the table shows one field of a result.
struct Column {
  std::string_view field;
  std::string_view title;
  int decimals = 0;
  double scale = 1;
};

constexpr Column kColumns[] = {
    {"batch_size", "batch"},
    {"input_length", "input"},
    {"draft_tokens", "drafts"},
    {"prefill_tokens_per_second", "prefill tok/s"},
    {"decode_tokens_per_second", "decode tok/s", 1},
    {"step_seconds", "ms/step", 3, 1e3},
    {"cost_ratio", "x plain", 2},
    {"break_even_acceptance", "break-even %", 1, 100},
    {"bytes_per_token", "MB/token", 1, 1e-6},
    {"experts_per_layer", "experts/layer", 1},
    {"share_of_bound", "% of bound", 1, 100},
    {"host_share_of_reads", "% on host", 1, 100},
    {"link_share_of_host_reads", "% by link", 1, 100},
    {"cpu_seconds_per_step", "CPU ms", 2, 1e3},
    {"cpu_bytes_per_second", "CPU GB/s", 1, 1e-9},
    {"cpu_share_of_bandwidth", "% of host", 1, 100},
    {"expert_swaps", "swaps"},
    {"image_width", "width"},
    {"image_height", "height"},
    {"image_tokens", "tokens"},
    {"encode_seconds", "encode ms", 1, 1e3},
    {"cold_seconds", "cold ms", 1, 1e3},
    {"repeated_seconds", "repeated ms", 1, 1e3},
    {"cached_tokens", "cached"},
    {"speedup", "x sooner", 1},
};

void PrintTable(const Json& results) {
  const auto print_row = [&](const auto& cell) {
    for (const Column& column : kColumns) {
      if (!results.front().contains(column.field)) continue;
      fmt::print("{:>{}}", cell(column), std::max<size_t>(column.title.size(), 6) + 2);
    }
    fmt::print("\n");
  };
  print_row([](const Column& column) { return column.title; });
  for (const Json& result : results) {
    print_row([&](const Column& column) {
      const Json& value = result.at(std::string(column.field));
      if (value.is_null()) return std::string("-");
      return fmt::format("{:.{}f}", value.get<double>() * column.scale, column.decimals);
    });
  }
}

// The chance of each draft, given those before it, at which a step yields `cost_ratio` tokens. Null
// if not even accepting them all does.
Json BreakEvenAcceptance(double cost_ratio, int num_drafts) {
  if (num_drafts == 0 || cost_ratio > num_drafts + 1) return nullptr;
  double low = 0;
  double high = 1;
  while (high - low > 1e-6) {
    const double acceptance = (low + high) / 2;
    double tokens = 0;
    for (int i = 0; i <= num_drafts; ++i) tokens += std::pow(acceptance, i);
    (tokens < cost_ratio ? low : high) = acceptance;
  }
  return low;
}

void CheckPositive(std::string_view what, std::span<const int> values) {
  if (values.empty() || std::ranges::min(values) < 1) {
    Fail(ErrorCode::kInvalidArgument, "{} must be 1 or more", what);
  }
}

// It grows by what is allocated. Other programs change the host's free memory, so there it is this
// process's resident memory, which leaves out the pages of the cache that were never touched.
int64_t MemoryGauge(const Backend& backend) {
  if (backend.info().asynchronous) return -static_cast<int64_t>(backend.FreeBytes());
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

class Bench {
 public:
  explicit Bench(const BenchOptions& options)
      : options_(options),
        config_(ReadModelConfig(options.engine.model_path)),
        backend_(CreateBackend(options.engine.backend)),
        bandwidth_(backend_->MeasureReadBandwidth()) {}

  void Run() {
    switch (options_.mode) {
      case BenchMode::kThroughput:
        MeasureThroughput();
        break;
      case BenchMode::kSpeculation:
        MeasureSpeculation();
        break;
      case BenchMode::kPrefix:
        MeasurePrefixReuse();
        break;
      case BenchMode::kImage:
        MeasureImage();
        break;
    }
    if (results_.empty()) Fail(ErrorCode::kInvalidArgument, "none of the measurements fits");
    options_.json ? PrintJson() : PrintText();
  }

 private:
  std::vector<BatchWorkload> Workloads() const {
    if (options_.mode == BenchMode::kImage) return {{1, 1, 0}};
    std::vector<BatchWorkload> workloads;
    for (const int input_length : options_.input_lengths) {
      if (options_.mode == BenchMode::kPrefix) {
        workloads.push_back({1, input_length, 0});
        continue;
      }
      for (const int batch_size : options_.batch_sizes) {
        workloads.push_back({batch_size, input_length, options_.output_length});
      }
    }
    return workloads;
  }

  // None, unless a flag asks for them.
  std::optional<int> Drafts() const {
    const EngineOptions& engine = options_.engine;
    return engine.simulate_acceptance ? engine.speculative_num_steps
                                      : engine.speculative_num_steps.value_or(0);
  }

  // Loads the model with room for the workloads, and measures each that fits.
  template <typename Measure>
  void ForEachWorkload(std::optional<int> num_drafts, const Measure& measure) {
    EngineOptions engine = options_.engine;
    engine.speculative_num_steps = num_drafts;
    if (options_.mode == BenchMode::kSpeculation && num_drafts == 0)
      engine.simulate_acceptance.reset();
    int context = 0;
    int batch_size = 0;
    for (const BatchWorkload& workload : Workloads()) {
      context = std::max(context, ContextFor(workload, engine));
      batch_size = std::max(batch_size, workload.batch_size);
    }
    context = std::min(context, config_.max_position_embeddings);
    engine.context_length = engine.context_length.value_or(context);
    engine.max_running_requests = engine.max_running_requests.value_or(batch_size);
    // The CPU's cache is small by default.
    if (!backend_->info().asynchronous && !engine.mem_fraction_static) {
      engine.mem_fraction_static = kDefaultMemoryFraction;
    }

    const int64_t gauge_before = MemoryGauge(*backend_);
    Driver loaded(engine);
    if (loaded.info().max_draft_tokens < num_drafts) {
      Fail(ErrorCode::kUnsupported, "cannot measure {} drafts: this checkpoint makes at most {}",
           *num_drafts, loaded.info().max_draft_tokens);
    }
    const ExpertStore* store = loaded.rank().model().store();
    host_bandwidth_ = store != nullptr ? store->MeasureHostBandwidth(UsableCores()) : 0;
    host_description_ = store != nullptr ? store->Describe() : "";
    BenchDriver driver(loaded);
    for (const BatchWorkload& workload : Workloads()) {
      if (driver.Fits(workload, engine)) {
        results_.push_back(measure(driver, workload));
      } else {
        Log(LogLevel::kWarning, "skipping batch {} of {} tokens: the context or cache is too small",
            workload.batch_size, workload.input_length);
      }
    }
    plan_ = loaded.rank().plan();
    num_layers_ = loaded.rank().model().config().num_hidden_layers;
    used_bytes_ = MemoryGauge(*backend_) - gauge_before;
  }

  void MeasureThroughput() {
    ForEachWorkload(Drafts(), [&](BenchDriver& driver, const BatchWorkload& workload) {
      const BatchTiming timing = driver.TimeBatch(workload);
      const double step_seconds = timing.decode_seconds / workload.decode_steps;
      const double tokens = static_cast<double>(timing.decoded_tokens);
      Json result = {
          {"batch_size", workload.batch_size},
          {"input_length", workload.input_length},
          {"mean_context", timing.context},
          {"prefill_tokens_per_second",
           workload.input_length / timing.prefill_seconds * workload.batch_size},
          {"decode_tokens_per_second", tokens / timing.decode_seconds},
          {"output_tokens_per_second", tokens / (timing.prefill_seconds + timing.decode_seconds)},
          {"step_seconds", step_seconds},
          {"bytes_per_token", timing.bytes_per_step * workload.decode_steps / tokens},
          {"experts_per_layer", timing.experts_per_layer},
          {"share_of_bound", timing.bytes_per_step / bandwidth_ / step_seconds}};
      if (host_bandwidth_ > 0) result.update(HostResults(timing, workload.decode_steps));
      return result;
    });
  }

  // Null where the CPU was never asked, since only its requests are counted.
  Json HostResults(const BatchTiming& timing, int steps) const {
    const ExpertStats& host = timing.host;
    const auto ratio = [&](double part, double whole) {
      return host.cpu_seconds > 0 && whole > 0 ? Json(part / whole) : Json();
    };
    const double bytes = host.cpu_bytes + host.link_bytes;
    return {{"host_share_of_reads", ratio(bytes, timing.routed_bytes_per_step * steps)},
            {"link_share_of_host_reads", ratio(host.link_bytes, bytes)},
            {"cpu_seconds_per_step", ratio(host.cpu_seconds, steps)},
            {"cpu_bytes_per_second", ratio(host.cpu_bytes, host.cpu_seconds)},
            {"cpu_share_of_bandwidth", ratio(host.cpu_bytes, host.cpu_seconds * host_bandwidth_)},
            {"expert_swaps", host.moves}};
  }

  // The plain step runs on a model that is loaded without its drafter.
  void MeasureSpeculation() {
    std::vector<int> depths = options_.draft_tokens;
    depths.insert(depths.begin(), 0);
    std::map<std::pair<int, int>, double> plain_seconds;
    for (const int depth : depths) {
      ForEachWorkload(depth, [&](BenchDriver& driver, const BatchWorkload& workload) {
        const BatchTiming timing = driver.TimeBatch(workload);
        const double seconds = timing.decode_seconds / workload.decode_steps;
        const std::pair key(workload.batch_size, workload.input_length);
        const double cost_ratio = seconds / plain_seconds.try_emplace(key, seconds).first->second;
        return Json{{"batch_size", workload.batch_size},
                    {"input_length", workload.input_length},
                    {"draft_tokens", depth},
                    {"step_seconds", seconds},
                    {"cost_ratio", cost_ratio},
                    {"break_even_acceptance", BreakEvenAcceptance(cost_ratio, depth)},
                    {"experts_per_layer", timing.experts_per_layer}};
      });
    }
  }

  void MeasurePrefixReuse() {
    ForEachWorkload(Drafts(), [](BenchDriver& driver, const BatchWorkload& workload) {
      const FirstTokenTiming timing = driver.TimeFirstToken(workload.input_length);
      return Json{{"input_length", workload.input_length},
                  {"cold_seconds", timing.cold_seconds},
                  {"repeated_seconds", timing.repeated_seconds},
                  {"cached_tokens", timing.cached_tokens},
                  {"speedup", timing.cold_seconds / timing.repeated_seconds}};
    });
  }

  void MeasureImage() {
    if (!config_.vision) Fail(ErrorCode::kUnsupported, "--mode image: this model sees no images");
    ForEachWorkload(Drafts(), [](BenchDriver& driver, const BatchWorkload&) {
      const ImageTiming timing = driver.TimeLargestImage();
      return Json{{"image_width", timing.width},
                  {"image_height", timing.height},
                  {"image_tokens", timing.tokens},
                  {"encode_seconds", timing.encode_seconds}};
    });
  }

  bool random_weights() const { return options_.engine.load_format == LoadFormat::kDummy; }

  std::vector<std::string> Simulations() const {
    EngineOptions engine = options_.engine;
    engine.num_layers.reset();  // Reported by itself.
    return SimulationsOf(engine);
  }

  void PrintText() const {
    fmt::print("model      {}, {} of {} layers", NameOf(config_.architecture), num_layers_,
               config_.num_hidden_layers);
    for (const std::string& simulation : Simulations()) fmt::print(", {}", simulation);
    fmt::print("\n");
    fmt::print("device     {}\n", backend_->info().description);
    fmt::print("bandwidth  {:.1f} GB/s\n", bandwidth_ / 1e9);
    if (host_bandwidth_ > 0) {
      fmt::print("host       {:.1f} GB/s; {}\n", host_bandwidth_ / 1e9, host_description_);
    }
    fmt::print("memory     {} used, {} planned: {}\n\n", FormatBytes(used_bytes_),
               FormatBytes(plan_.TotalBytes()), DescribeMemory(plan_));
    PrintTable(results_);
  }

  void PrintJson() const {
    const Json report = {
        {"model", options_.engine.model_path.string()},
        {"model_type", NameOf(config_.architecture)},
        {"num_layers", num_layers_},
        {"random_weights", random_weights()},
        {"simulations", Simulations()},
        {"device", backend_->info().name},
        {"device_description", backend_->info().description},
        {"read_bytes_per_second", bandwidth_},
        {"host_read_bytes_per_second", host_bandwidth_ > 0 ? Json(host_bandwidth_) : Json()},
        {"memory",
         {{"used_bytes", used_bytes_},
          {"planned_bytes", plan_.TotalBytes()},
          {"weight_bytes", plan_.weight_bytes + plan_.expert_bytes},
          {"activation_bytes", plan_.activation_bytes},
          {"host_weight_bytes", plan_.host_weight_bytes},
          {"scratch_bytes", plan_.scratch_bytes + plan_.tiers.staging_bytes},
          {"cache_bytes", plan_.ring_bytes + plan_.page_bytes}}},
        {"results", results_}};
    fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
  }

  const BenchOptions& options_;
  ModelConfig config_;
  std::unique_ptr<Backend> backend_;
  double bandwidth_;
  Json results_ = Json::array();
  // Of the latest load.
  MemoryPlan plan_;
  double host_bandwidth_ = 0;  // 0: there are no host experts.
  std::string host_description_;
  int num_layers_ = 0;
  int64_t used_bytes_ = 0;
};

}  // namespace

void RunBench(const BenchOptions& options) {
  CheckPositive("each batch size", options.batch_sizes);
  CheckPositive("each input length", options.input_lengths);
  CheckPositive("the output length", {&options.output_length, 1});
  CheckPositive("each number of draft tokens", options.draft_tokens);
  Bench(options).Run();
}

}  // namespace hadal
