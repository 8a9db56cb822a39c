#include "server/metrics.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace hadal {
namespace {

constexpr std::array kOutcomeNames = {"stop", "length", "abort", "error", "repetition"};

std::string EscapeLabel(std::string_view value) {
  std::string escaped;
  for (const char c : value) {
    if (c == '\\' || c == '"' || c == '\n') escaped += '\\';
    escaped += c == '\n' ? 'n' : c;
  }
  return escaped;
}

class MetricsPage {
 public:
  explicit MetricsPage(std::string_view model_name) : model_name_(EscapeLabel(model_name)) {}

  const std::string& text() const { return text_; }

  void Family(std::string_view name, std::string_view type, std::string_view help) {
    family_ = name;
    text_ += fmt::format("# HELP vllm:{0} {1}\n# TYPE vllm:{0} {2}\n", name, help, type);
  }

  // A sample of the latest family. Each of `labels` starts with a comma.
  void Sample(double value, std::string_view labels = "", std::string_view suffix = "") {
    text_ += fmt::format("vllm:{}{}{{model_name=\"{}\"{}}} {}\n", family_, suffix, model_name_,
                         labels, value);
  }

  void Gauge(std::string_view name, std::string_view help, double value) {
    Family(name, "gauge", help);
    Sample(value);
  }

  void Counter(std::string_view name, std::string_view help, double value) {
    Family(name, "counter", help);
    Sample(value);
  }

  void Distribution(std::string_view name, std::string_view help, const Histogram& histogram) {
    const Histogram::Snapshot snapshot = histogram.Read();
    Family(name, "histogram", help);
    int64_t count = 0;
    for (size_t i = 0; i < snapshot.bounds.size(); ++i) {
      count += snapshot.counts[i];
      Sample(count, fmt::format(",le=\"{:g}\"", snapshot.bounds[i]), "_bucket");
    }
    count += snapshot.counts.back();
    Sample(count, ",le=\"+Inf\"", "_bucket");
    Sample(snapshot.sum, "", "_sum");
    Sample(count, "", "_count");
  }

 private:
  std::string model_name_;
  std::string_view family_;
  std::string text_;
};

void AddEngineMetrics(const EngineInfo& info, const EngineStats& stats, MetricsPage& page) {
  page.Gauge("num_requests_running", "Requests being computed.", stats.num_running);
  page.Gauge("num_requests_waiting", "Requests in the queue.", stats.num_waiting);
  page.Gauge("kv_cache_usage_perc", "Share of the cache held by running requests, from 0 to 1.",
             static_cast<double>(stats.used_pages) / info.num_pages);
  page.Family("cache_config_info", "gauge", "The geometry of the cache, in the labels.");
  page.Sample(1, fmt::format(R"(,block_size="{}",num_gpu_blocks="{}",num_cpu_blocks="{}")",
                             info.page_tokens, info.num_pages, info.num_host_pages));
  page.Counter("prompt_tokens_total", "Prompt tokens, cached or not.", stats.prompt_tokens);
  page.Counter("generation_tokens_total", "Tokens generated.", stats.generated_tokens);
  page.Counter("prefix_cache_queries_total", "Tokens looked up in the prefix cache.",
               stats.prompt_tokens);
  page.Counter("prefix_cache_hits_total", "Tokens found in the prefix cache.", stats.cached_tokens);
  page.Counter("num_preemptions_total", "Requests put back in the queue.", stats.preemptions);
  page.Counter("spec_decode_num_drafts_total", "Drafts verified.", stats.drafts);
  page.Counter("spec_decode_num_draft_tokens_total", "Draft tokens verified.", stats.draft_tokens);
  page.Counter("spec_decode_num_accepted_tokens_total", "Draft tokens accepted.",
               stats.accepted_tokens);
  page.Family("expert_hits_total", "counter", "Routed experts chosen, by where they were found.");
  page.Sample(stats.experts.device_hits, R"(,tier="device")");
  page.Sample(stats.experts.host_hits, R"(,tier="host")");
  page.Sample(stats.experts.disk_hits, R"(,tier="disk")");
}

void AddRequestMetrics(const RequestMetrics& requests, MetricsPage& page) {
  page.Family("request_success_total", "counter", "Requests finished, by reason.");
  for (size_t i = 0; i < kOutcomeNames.size(); ++i) {
    page.Sample(requests.finished[i], fmt::format(",finished_reason=\"{}\"", kOutcomeNames[i]));
  }
  page.Distribution("request_queue_time_seconds", "Time until the first step.",
                    requests.queue_time);
  page.Distribution("time_to_first_token_seconds", "Time until the first token.",
                    requests.time_to_first_token);
  page.Distribution("inter_token_latency_seconds", "Time between a request's outputs.",
                    requests.inter_token_latency);
  page.Distribution("e2e_request_latency_seconds", "Time until the last token.",
                    requests.request_latency);
  page.Distribution("request_prompt_tokens", "Length of prompts.", requests.prompt_tokens);
  page.Distribution("request_generation_tokens", "Length of replies.", requests.generation_tokens);
}

}  // namespace

Histogram::Histogram(int first_power, int last_power) {
  for (int power = first_power; power <= last_power; ++power) {
    for (const int step : {1, 2, 5}) state_.bounds.push_back(step * std::pow(10.0, power));
  }
  state_.counts.resize(state_.bounds.size() + 1);
}

void Histogram::Observe(double value) {
  const std::lock_guard lock(mutex_);
  ++state_.counts[std::ranges::lower_bound(state_.bounds, value) - state_.bounds.begin()];
  state_.sum += value;
}

Histogram::Snapshot Histogram::Read() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

std::string RenderMetrics(std::string_view model_name, const EngineInfo& info,
                          const EngineStats& stats, const RequestMetrics& requests) {
  MetricsPage page(model_name);
  AddEngineMetrics(info, stats, page);
  AddRequestMetrics(requests, page);
  return page.text();
}

}  // namespace hadal
