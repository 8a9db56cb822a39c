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
    text_ += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
  }

  // A sample of the latest family. Each of `labels` starts with a comma.
  void Sample(double value, std::string_view labels = "", std::string_view suffix = "") {
    text_ += fmt::format("{}{}{{model_name=\"{}\"{}}} {}\n", family_, suffix, model_name_, labels,
                         value);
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
  page.Gauge("vllm:num_requests_running", "Requests being computed.", stats.num_running);
  page.Gauge("vllm:num_requests_waiting", "Requests in the queue.", stats.num_waiting);
  page.Gauge("vllm:kv_cache_usage_perc",
             "Share of the cache held by running requests, from 0 to 1.",
             static_cast<double>(stats.used_pages) / info.num_pages);
  page.Family("vllm:cache_config_info", "gauge", "The geometry of the cache, in the labels.");
  page.Sample(1, fmt::format(R"(,block_size="{}",num_gpu_blocks="{}",num_cpu_blocks="{}")",
                             info.page_tokens, info.num_pages, info.num_host_pages));
  page.Counter("vllm:prompt_tokens_total", "Prompt tokens, cached or not.", stats.prompt_tokens);
  page.Counter("vllm:generation_tokens_total", "Tokens generated.", stats.generated_tokens);
  page.Counter("vllm:prefix_cache_queries_total", "Tokens looked up in the prefix cache.",
               stats.prompt_tokens);
  page.Counter("vllm:prefix_cache_hits_total", "Tokens found in the prefix cache.",
               stats.cached_tokens);
  page.Counter("vllm:num_preemptions_total", "Requests put back in the queue.", stats.preemptions);
  page.Counter("vllm:spec_decode_num_drafts_total", "Drafts verified.", stats.drafts);
  page.Counter("vllm:spec_decode_num_draft_tokens_total", "Draft tokens verified.",
               stats.draft_tokens);
  page.Counter("vllm:spec_decode_num_accepted_tokens_total", "Draft tokens accepted.",
               stats.accepted_tokens);
}

void AddStepMetrics(const EngineInfo& info, const EngineStats& stats, MetricsPage& page) {
  page.Counter("hadal_steps_total", "Steps of the engine.", stats.steps);
  page.Counter("hadal_prefill_seconds_total", "Time in steps that computed prompt tokens.",
               stats.prefill_seconds);
  page.Counter("hadal_decode_seconds_total", "Time in the other steps.", stats.decode_seconds);
  page.Counter("hadal_prefill_tokens_total", "Prompt tokens computed.", stats.prefill_tokens);
  page.Gauge("hadal_pending_prompt_tokens",
             "Prompt tokens that running requests have yet to compute.",
             stats.pending_prompt_tokens);
  page.Family("hadal_cache_pages", "gauge", "Pages of the cache that hold tokens.");
  page.Sample(stats.used_pages, R"(,state="running")");
  page.Sample(stats.cached_pages, R"(,state="cached")");
  page.Sample(stats.host_pages, R"(,state="host")");

  const ExpertStats& experts = stats.experts;
  page.Family("hadal_expert_hits_total", "counter",
              "Routed experts chosen, by where they were found.");
  page.Sample(experts.device_hits, R"(,tier="device")");
  page.Sample(experts.host_hits, R"(,tier="host")");
  page.Sample(experts.disk_hits, R"(,tier="disk")");
  page.Family("hadal_expert_moved_bytes_total", "counter",
              "Weights of experts copied between tiers.");
  page.Sample(experts.bytes_to_device, R"(,direction="to_device")");
  page.Sample(experts.bytes_to_host, R"(,direction="to_host")");
  page.Sample(experts.bytes_from_disk, R"(,direction="from_disk")");

  if (info.simulations.empty()) return;
  page.Family("hadal_simulated", "gauge", "What is made up for a measurement, in the label.");
  for (const std::string& what : info.simulations) {
    page.Sample(1, fmt::format(R"(,what="{}")", EscapeLabel(what)));
  }
}

void AddTransferMetrics(const EngineInfo& info, const EngineStats& stats, MetricsPage& page) {
  const TransferStats& transfers = stats.transfers;
  const bool is_split = info.disaggregation_mode != DisaggregationMode::kNone;
  if (info.disk_cache_bytes == 0 && !is_split) return;
  page.Gauge("hadal_cache_exports", "Requests whose pages have yet to be stored or sent.",
             stats.num_exports);
  page.Gauge("hadal_cache_busy_buffers", "Buffers with pages on their way in or out.",
             stats.lent_buffers);
  if (info.disk_cache_bytes > 0) {
    page.Counter("hadal_disk_cache_hit_tokens_total", "Prompt tokens loaded from the disk.",
                 stats.disk_tokens);
    page.Gauge("hadal_disk_cache_bytes", "The folder's size when this server last wrote to it.",
               transfers.disk_bytes);
    page.Gauge("hadal_disk_cache_limit_bytes", "The most that it may be.", info.disk_cache_bytes);
    page.Family("hadal_disk_cache_moved_bytes_total", "counter", "Pages and snapshots moved.");
    page.Sample(transfers.disk_read_bytes, R"(,direction="read")");
    page.Sample(transfers.disk_written_bytes, R"(,direction="written")");
    page.Counter("hadal_disk_cache_evictions_total", "Files deleted to make room.",
                 transfers.disk_evictions);
    page.Counter("hadal_disk_cache_faults_total",
                 "Files found damaged or missing, and failed writes.", transfers.disk_faults);
  }
  if (!is_split) return;
  page.Counter("hadal_transfer_tokens_total", "Prompt tokens that came from prefill servers.",
               stats.received_tokens);
  page.Family("hadal_transfer_bytes_total", "counter",
              "Pages and snapshots moved between servers.");
  page.Sample(transfers.sent_bytes, R"(,direction="sent")");
  page.Sample(transfers.received_bytes, R"(,direction="received")");
  page.Counter("hadal_transfer_failures_total",
               "Prompts that did not come, or decode servers that were dropped.",
               transfers.failed_transfers);
}

void AddTrafficMetrics(const TrafficMetrics::Snapshot& traffic, MetricsPage& page) {
  page.Family("hadal_http_requests_total", "counter", "HTTP requests that have ended.");
  for (const auto& [kind, count] : traffic.requests) {
    page.Sample(count, fmt::format(R"(,route="{}",status="{}",key="{}")", kind.route, kind.status,
                                   EscapeLabel(kind.key_name)));
  }
  if (traffic.tokens_by_key.empty()) return;
  page.Family("hadal_key_tokens_total", "counter",
              "Tokens of the requests that have ended, by key.");
  for (const auto& [key_name, tokens] : traffic.tokens_by_key) {
    const std::string key = fmt::format(R"(,key="{}")", EscapeLabel(key_name));
    page.Sample(tokens.prompt, key + R"(,kind="prompt")");
    page.Sample(tokens.cached, key + R"(,kind="cached")");
    page.Sample(tokens.generated, key + R"(,kind="generated")");
  }
}

void AddRequestMetrics(const RequestMetrics& requests, MetricsPage& page) {
  page.Family("vllm:request_success_total", "counter", "Requests finished, by reason.");
  for (size_t i = 0; i < kOutcomeNames.size(); ++i) {
    page.Sample(requests.finished[i], fmt::format(",finished_reason=\"{}\"", kOutcomeNames[i]));
  }
  page.Distribution("vllm:request_queue_time_seconds", "Time until the first step.",
                    requests.queue_time);
  page.Distribution("vllm:time_to_first_token_seconds", "Time until the first token.",
                    requests.time_to_first_token);
  page.Distribution("vllm:inter_token_latency_seconds", "Time between a request's outputs.",
                    requests.inter_token_latency);
  page.Distribution("vllm:e2e_request_latency_seconds", "Time until the last token.",
                    requests.request_latency);
  page.Distribution("vllm:request_prompt_tokens", "Length of prompts.", requests.prompt_tokens);
  page.Distribution("vllm:request_generation_tokens", "Length of replies.",
                    requests.generation_tokens);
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

TrafficMetrics::TrafficMetrics(const std::vector<std::string>& key_names) {
  for (const std::string& name : key_names) state_.tokens_by_key[name] = {};
}

void TrafficMetrics::Count(const Kind& kind, const Tokens& tokens) {
  const std::lock_guard lock(mutex_);
  ++state_.requests[kind];
  const auto found = state_.tokens_by_key.find(kind.key_name);
  if (found == state_.tokens_by_key.end()) return;
  found->second.prompt += tokens.prompt;
  found->second.cached += tokens.cached;
  found->second.generated += tokens.generated;
}

TrafficMetrics::Snapshot TrafficMetrics::Read() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

std::string ListSimulations(const EngineInfo& info) {
  std::string list;
  for (const std::string& what : info.simulations) list += (list.empty() ? "" : ", ") + what;
  return list;
}

std::string RenderMetrics(std::string_view model_name, const EngineInfo& info,
                          const EngineStats& stats, const RequestMetrics& requests,
                          const TrafficMetrics& traffic) {
  MetricsPage page(model_name);
  AddEngineMetrics(info, stats, page);
  AddRequestMetrics(requests, page);
  AddStepMetrics(info, stats, page);
  AddTransferMetrics(info, stats, page);
  AddTrafficMetrics(traffic.Read(), page);
  return page.text();
}

}  // namespace hadal
