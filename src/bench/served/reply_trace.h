// When the tokens of streamed completions arrived, and what follows for their readers.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <vector>

namespace hadal {

struct TokenArrival {
  double seconds = 0;
  double num_tokens = 0;  // A fraction where only the reply's total is known.
};

// All times are on one clock.
class ReplyTrace {
 public:
  explicit ReplyTrace(double sent_seconds) : sent_seconds_(sent_seconds) {}

  // Takes an event of /v1/completions. Throws Error for a malformed one.
  void Add(const nlohmann::json& event, double seconds);

  double sent_seconds() const { return sent_seconds_; }
  const std::vector<TokenArrival>& arrivals() const { return arrivals_; }
  double num_tokens() const { return num_tokens_; }
  // Both are empty if the server does not give them.
  const std::vector<int32_t>& token_ids() const { return token_ids_; }
  std::optional<int> cached_tokens() const { return cached_tokens_; }
  // The events did not say how many tokens each held.
  bool counts_are_estimates() const { return counts_are_estimates_; }

 private:
  void AddWellFormed(const nlohmann::json& event, double seconds);

  double sent_seconds_;
  std::vector<TokenArrival> arrivals_;
  double num_tokens_ = 0;
  std::vector<int32_t> token_ids_;
  std::optional<int> cached_tokens_;
  bool counts_are_estimates_ = false;
};

// A value that the replies are too short to give is left out.
struct ReplyTimes {
  double first_token_seconds = 0;  // The mean.
  double slowest_first_token_seconds = 0;
  std::optional<double> tokens_per_second_each;      // The mean, after each one's first token.
  double tokens_per_second_overall = 0;              // From the first request to the last token.
  std::optional<double> tokens_per_second_decoding;  // While all replies were being written.
  std::optional<double> longest_gap_seconds;
};

// Every reply has at least one arrival.
ReplyTimes SummarizeReplies(std::span<const ReplyTrace> replies);

// Of the tokens that arrived after `start` and up to `end`. Nothing if that is no time at all.
std::optional<double> RateBetween(std::span<const ReplyTrace> replies, double start, double end);

}  // namespace hadal
