#include "bench/served/served_report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/log.h"

namespace hadal {
namespace {

constexpr const char* kServedRow =
    "{:<14}{:>6}{:>7}{:>7}{:>5}{:>9}{:>9}{:>8}{:>9}{:>11}{:>9}{:>6}{:>18}";

template <typename Number>
nlohmann::ordered_json NumberOrNull(const std::optional<Number>& number) {
  return number ? nlohmann::ordered_json(*number) : nlohmann::ordered_json();
}

std::string ServedCell(const std::optional<double>& number, int decimals) {
  return number ? fmt::format("{:.{}f}", *number, decimals) : "-";
}

std::string ServedRowText(const ServedResult& result) {
  const ReplyTimes& times = result.times;
  std::vector<double> percents = result.counters.SharesOfHits();
  for (double& share : percents) share *= 100;
  return fmt::format(
      fmt::runtime(kServedRow), result.scenario, result.num_users, result.input_tokens,
      ServedCell(result.cached_tokens, 0), result.output_tokens,
      ServedCell(times.first_token_seconds, 3), ServedCell(times.slowest_first_token_seconds, 3),
      ServedCell(times.tokens_per_second_each, 1), ServedCell(times.tokens_per_second_overall, 1),
      ServedCell(times.tokens_per_second_decoding, 1), ServedCell(times.longest_gap_seconds, 3),
      ServedCell(result.counters.TokensPerStep(), 2),
      percents.empty() ? "-" : fmt::format("{:.1f}", fmt::join(percents, "/")));
}

nlohmann::ordered_json ServedRowJson(const ServedResult& result) {
  const ReplyTimes& times = result.times;
  nlohmann::ordered_json row = {
      {"mode", result.mode},
      {"scenario", result.scenario},
      {"users", result.num_users},
      {"input_tokens", result.input_tokens},
      {"cached_tokens", NumberOrNull(result.cached_tokens)},
      {"output_tokens", result.output_tokens},
      {"first_token_seconds", times.first_token_seconds},
      {"slowest_first_token_seconds", times.slowest_first_token_seconds},
      {"tokens_per_second_each", NumberOrNull(times.tokens_per_second_each)},
      {"tokens_per_second_overall", times.tokens_per_second_overall},
      {"tokens_per_second_decoding", NumberOrNull(times.tokens_per_second_decoding)},
      {"longest_gap_seconds", NumberOrNull(times.longest_gap_seconds)},
      {"tokens_per_step", NumberOrNull(result.counters.TokensPerStep())},
      {"expert_hit_shares", nullptr}};
  const std::vector<double> shares = result.counters.SharesOfHits();
  for (size_t i = 0; i < shares.size(); ++i) row["expert_hit_shares"][kExpertTiers[i]] = shares[i];
  return row;
}

}  // namespace

ServedReport::ServedReport(std::ostream& out, bool json, ServedSubject subject)
    : out_(out), json_(json), subject_(std::move(subject)) {
  if (json_) return;
  out_ << subject_.model;
  if (subject_.context_length) out_ << ", context of " << *subject_.context_length << " tokens";
  if (!subject_.simulations.empty()) {
    out_ << fmt::format("\nSimulated: {}", fmt::join(subject_.simulations, ", "));
  }
  out_ << "\n\n"
       << fmt::format(fmt::runtime(kServedRow), "", "", "", "", "", "first", "slowest", "tok/s",
                      "tok/s", "tok/s all", "longest", "tok/", "% of experts on")
       << '\n'
       << fmt::format(fmt::runtime(kServedRow), "scenario", "users", "input", "cached", "out",
                      "token s", "first s", "each", "overall", "decoding", "gap s", "step",
                      "device/host/disk")
       << '\n';
}

void ServedReport::Add(const ServedResult& result) {
  results_.push_back(result);
  if (json_) return LogLine(LogLevel::kInfo, ServedRowText(result));
  out_ << ServedRowText(result) << '\n' << std::flush;
}

void ServedReport::Note(const std::string& note) {
  if (std::ranges::count(notes_, note) == 0) notes_.push_back(note);
}

void ServedReport::Finish() {
  if (json_) {
    nlohmann::ordered_json report = {{"model", subject_.model},
                                     {"context_length", NumberOrNull(subject_.context_length)},
                                     {"simulated", subject_.simulations},
                                     {"notes", notes_},
                                     {"results", nlohmann::ordered_json::array()}};
    for (const ServedResult& result : results_) report["results"].push_back(ServedRowJson(result));
    out_ << report.dump(2, ' ', false, nlohmann::ordered_json::error_handler_t::replace) << '\n';
  } else {
    if (!notes_.empty()) out_ << '\n';
    for (const std::string& note : notes_) out_ << "Note: " << note << ".\n";
  }
  out_.flush();
}

}  // namespace hadal
