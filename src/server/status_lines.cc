#include "server/status_lines.h"

#include <fmt/core.h>

#include "server/metrics.h"

namespace hadal {
namespace {

constexpr double kThroughputIntervalSeconds = 10;
constexpr double kPrefillIntervalSeconds = 5;

// Empty if every expert is on the device.
std::string ExpertShares(ExpertStats gained, const ExpertStats& before) {
  gained -= before;
  const int64_t hits = gained.device_hits + gained.host_hits + gained.disk_hits;
  if (hits == 0) return "";
  return fmt::format(" experts_on_device={:.1f}% in_ram={:.1f}% on_disk={:.1f}%",
                     100.0 * gained.device_hits / hits, 100.0 * gained.host_hits / hits,
                     100.0 * gained.disk_hits / hits);
}

}  // namespace

StatusLines::StatusLines(const EngineInfo& info, const EngineStats& stats, Clock::time_point now)
    : info_(info), throughput_{stats, now}, prefill_{stats, now} {}

std::vector<std::string> StatusLines::Update(const EngineStats& stats, Clock::time_point now) {
  const auto seconds_since = [now](const Mark& mark) {
    return std::chrono::duration<double>(now - mark.time).count();
  };
  std::vector<std::string> lines;
  if (stats.pending_prompt_tokens == 0) prefill_ = {stats, now};
  if (const double seconds = seconds_since(prefill_); seconds >= kPrefillIntervalSeconds) {
    lines.push_back(Prefill(stats, seconds));
    prefill_ = {stats, now};
  }
  // An interval begins with work, so that idle time before it does not lower the rates.
  const bool is_idle = stats.num_running + stats.num_waiting == 0;
  if (is_idle && stats.steps == throughput_.stats.steps) throughput_ = {stats, now};
  if (const double seconds = seconds_since(throughput_); seconds >= kThroughputIntervalSeconds) {
    lines.push_back(Throughput(stats, seconds));
    throughput_ = {stats, now};
  }
  return lines;
}

std::string StatusLines::Throughput(const EngineStats& stats, double seconds) const {
  const auto gained = [&](int64_t EngineStats::* total) {
    return static_cast<double>(stats.*total - throughput_.stats.*total);
  };
  std::string line = fmt::format(
      "throughput prefill_tokens_per_s={:.1f} decode_tokens_per_s={:.1f} running={} waiting={} "
      "cache_used={:.1f}%",
      gained(&EngineStats::prefill_tokens) / seconds,
      gained(&EngineStats::generated_tokens) / seconds, stats.num_running, stats.num_waiting,
      100.0 * stats.used_pages / info_.num_pages);
  if (const double prompts = gained(&EngineStats::prompt_tokens); prompts > 0) {
    line += fmt::format(" cache_hits={:.1f}%", 100 * gained(&EngineStats::cached_tokens) / prompts);
  }
  if (const double drafts = gained(&EngineStats::drafts); drafts > 0) {
    line +=
        fmt::format(" tokens_per_step={:.2f}", 1 + gained(&EngineStats::accepted_tokens) / drafts);
  }
  line += ExpertShares(stats.experts, throughput_.stats.experts);
  if (!info_.simulations.empty()) line += fmt::format(" simulated=\"{}\"", ListSimulations(info_));
  return line;
}

std::string StatusLines::Prefill(const EngineStats& stats, double seconds) const {
  const double rate = (stats.prefill_tokens - prefill_.stats.prefill_tokens) / seconds;
  std::string line =
      fmt::format("prefill tokens_left={} tokens_per_s={:.1f}", stats.pending_prompt_tokens, rate);
  if (rate > 0) line += fmt::format(" seconds_left={:.0f}", stats.pending_prompt_tokens / rate);
  return line + ExpertShares(stats.experts, prefill_.stats.experts);
}

}  // namespace hadal
