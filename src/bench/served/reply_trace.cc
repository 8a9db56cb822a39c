#include "bench/served/reply_trace.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace hadal {
namespace {

// Null if there is none.
const nlohmann::json* MemberAt(const nlohmann::json& event, const char* place) {
  const nlohmann::json::json_pointer pointer(place);
  return event.contains(pointer) && !event[pointer].is_null() ? &event[pointer] : nullptr;
}

}  // namespace

void ReplyTrace::Add(const nlohmann::json& event, double seconds) {
  try {
    AddWellFormed(event, seconds);
  } catch (const nlohmann::json::exception& error) {
    Fail(ErrorCode::kUnavailable, "the server sent a malformed event: {}", error.what());
  }
}

void ReplyTrace::AddWellFormed(const nlohmann::json& event, double seconds) {
  // OpenAI's place, DeepSeek's and llama.cpp's.
  for (const char* place : {"/usage/prompt_tokens_details/cached_tokens",
                            "/usage/prompt_cache_hit_tokens", "/timings/cache_n"}) {
    if (const nlohmann::json* cached = MemberAt(event, place)) cached_tokens_ = cached->get<int>();
  }
  const nlohmann::json* total = MemberAt(event, "/usage/completion_tokens");
  const nlohmann::json* ids = MemberAt(event, "/choices/0/token_ids");
  const nlohmann::json* text = MemberAt(event, "/choices/0/text");
  if (ids != nullptr) {
    for (const nlohmann::json& id : *ids) token_ids_.push_back(id.get<int32_t>());
  }

  double count = 0;
  if (text == nullptr && ids == nullptr && total == nullptr) return;
  if (ids != nullptr) {
    count = static_cast<double>(ids->size());
  } else if (total != nullptr && text != nullptr && !counts_are_estimates_) {
    count = total->get<double>() - num_tokens_;
  } else if (text != nullptr) {
    // An empty event is a token that has no text yet, unless it only ends the reply.
    const bool only_ends = *text == "" && MemberAt(event, "/choices/0/finish_reason") != nullptr;
    count = only_ends ? 0 : 1;
    counts_are_estimates_ = counts_are_estimates_ || !only_ends;
  }
  if (count > 0) {
    arrivals_.push_back({seconds, count});
    num_tokens_ += count;
  }
  if (total != nullptr && counts_are_estimates_ && total->get<double>() > 0) {
    const double scale = total->get<double>() / num_tokens_;
    for (TokenArrival& arrival : arrivals_) arrival.num_tokens *= scale;
    num_tokens_ = total->get<double>();
  }
}

std::optional<double> RateBetween(std::span<const ReplyTrace> replies, double start, double end) {
  if (end <= start) return std::nullopt;
  double num_tokens = 0;
  for (const ReplyTrace& reply : replies) {
    for (const TokenArrival& arrival : reply.arrivals()) {
      if (arrival.seconds > start && arrival.seconds <= end) num_tokens += arrival.num_tokens;
    }
  }
  return num_tokens / (end - start);
}

ReplyTimes SummarizeReplies(std::span<const ReplyTrace> replies) {
  ReplyTimes times;
  double first_sent = INFINITY;
  double last_begun = -INFINITY;
  double first_ended = INFINITY;
  double last_ended = -INFINITY;
  double sum_of_rates = 0;
  int num_rates = 0;
  for (const ReplyTrace& reply : replies) {
    const std::vector<TokenArrival>& arrivals = reply.arrivals();
    HADAL_CHECK(!arrivals.empty());
    const double begun = arrivals.front().seconds;
    const double ended = arrivals.back().seconds;
    const double wait = begun - reply.sent_seconds();
    times.first_token_seconds += wait / static_cast<double>(replies.size());
    times.slowest_first_token_seconds = std::max(times.slowest_first_token_seconds, wait);
    if (const std::optional<double> rate = RateBetween({&reply, 1}, begun, ended)) {
      sum_of_rates += *rate;
      ++num_rates;
    }
    for (size_t i = 1; i < arrivals.size(); ++i) {
      times.longest_gap_seconds = std::max(times.longest_gap_seconds.value_or(0),
                                           arrivals[i].seconds - arrivals[i - 1].seconds);
    }
    first_sent = std::min(first_sent, reply.sent_seconds());
    last_begun = std::max(last_begun, begun);
    first_ended = std::min(first_ended, ended);
    last_ended = std::max(last_ended, ended);
  }
  if (num_rates > 0) times.tokens_per_second_each = sum_of_rates / num_rates;
  times.tokens_per_second_overall = RateBetween(replies, first_sent, last_ended).value_or(0);
  times.tokens_per_second_decoding = RateBetween(replies, last_begun, first_ended);
  return times;
}

}  // namespace hadal
