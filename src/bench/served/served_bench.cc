#include "bench/served/served_bench.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <future>
#include <limits>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>
#include <utility>

#include "base/error.h"
#include "bench/served/api_client.h"
#include "bench/served/reply_trace.h"
#include "bench/served/served_report.h"
#include "bench/served/server_counters.h"

namespace hadal {
namespace {

using TokenIds = std::vector<int32_t>;

constexpr int kShortInputTokens = 100;
constexpr int kBriefOutputTokens = 8;
constexpr int kMaxReaderTokens = 16384;
constexpr int kLeastBenchContext = 64;
// Ids below this are plain text in nearly every vocabulary, so all servers get the same prompts.
constexpr int kCommonVocabulary = 32000;
constexpr int kLeastVocabulary = 16;

// The long prompt must be in the server's queue first. Some servers answer only with its first
// token, and others before they have queued it.
constexpr std::chrono::milliseconds kMaxWaitForAcceptance{500};
constexpr std::chrono::milliseconds kLongPromptHeadStart{50};

// Lets one thread follow and end a request that another makes.
struct RequestWatch {
  std::atomic<bool> accepted = false;
  std::atomic<int> num_arrivals = 0;
  std::atomic<bool> cancelled = false;
};

class ServedBench {
 public:
  ServedBench(const ServedBenchOptions& options, std::ostream& out)
      : options_(options),
        client_(options.url, options.api_key),
        model_(client_.FindModel(options.model_name)),
        random_(options.seed),
        report_(out, options.json, WarmUp()) {}

  void Run() {
    for (const ServedCase which : options_.cases) {
      if (which == ServedCase::kAgent) MeasureAgent();
      if (which == ServedCase::kAtOnce) MeasureUsers();
      if (which == ServedCase::kLongPrompt) MeasureShortBehindLong();
    }
    report_.Finish();
  }

 private:
  using Clock = std::chrono::steady_clock;

  // Also finds a range of ids that the server takes, since the API does not tell its vocabulary.
  ServedSubject WarmUp() {
    if (options_.context_length) {
      model_.context_length = std::min(context_length(), *options_.context_length);
    }
    if (context_length() < kLeastBenchContext) {
      Fail(ErrorCode::kInvalidArgument, "a context of {} tokens is too short; the least is {}",
           context_length(), kLeastBenchContext);
    }
    for (;; id_limit_ /= 2) {
      TokenIds prompt = RandomPrompt(std::min(kShortInputTokens, context_length() / 2));
      prompt.back() = id_limit_ - 1;
      try {
        Complete(prompt, kBriefOutputTokens);
        break;
      } catch (const Error& error) {
        if (error.code() != ErrorCode::kInvalidArgument || id_limit_ <= kLeastVocabulary) throw;
      }
    }
    return {.model = model_.id,
            .context_length = model_.context_length,
            .simulations = ParseSimulations(client_.GetPage("/server_info").value_or(""))};
  }

  void MeasureAgent() {
    std::vector<int> added = options_.turn_lengths;
    int output_length = options_.turn_output_length;
    FitConversation(added, output_length);

    TokenIds conversation;
    const auto append = [&](const TokenIds& ids) {
      conversation.insert(conversation.end(), ids.begin(), ids.end());
    };
    for (const int length : added) {
      const bool is_start = conversation.empty();
      append(RandomPrompt(length));
      const std::string scenario = is_start ? "start" : fmt::format("turn +{}", length);
      const ReplyTrace reply =
          MeasureAtOnce("agent", scenario, {conversation}, output_length, is_start).front();
      if (reply.token_ids().empty()) {
        report_.Note("the server gives no token ids, so other tokens stand in for its replies");
      }
      append(reply.token_ids().empty() ? RandomPrompt(output_length) : reply.token_ids());
    }
  }

  // The start gives way first, since the turns are what is measured.
  void FitConversation(std::vector<int>& added, int& output_length) {
    const int64_t total =
        std::accumulate(added.begin(), added.end(), int64_t{0}) + std::ssize(added) * output_length;
    const int64_t excess = total - usable_length();
    if (excess <= 0) return;
    if (added.front() - excess >= usable_length() / 4) {
      added.front() -= static_cast<int>(excess);
    } else {
      // Every size keeps one token, and the rest are shared in proportion.
      const int64_t spare = std::max<int64_t>(usable_length() - 2 * std::ssize(added), 0);
      const auto shrink = [&](int& length) { length = 1 + (length - 1) * spare / total; };
      std::ranges::for_each(added, shrink);
      shrink(output_length);
    }
    NoteShrinking("the agent's conversation");
  }

  void MeasureUsers() {
    const std::vector<int>& output_lengths = options_.output_lengths;
    for (const int input_length : options_.input_lengths) {
      for (size_t i = 0; i < options_.user_counts.size(); ++i) {
        int length = input_length;
        int output_length = output_lengths[std::min(i, output_lengths.size() - 1)];
        if (int64_t{length} + output_length > usable_length()) {
          output_length =
              std::min(output_length, std::max(usable_length() - length, usable_length() / 2));
          length = usable_length() - output_length;
          NoteShrinking("each user's request");
        }
        std::vector<TokenIds> prompts(options_.user_counts[i]);
        for (TokenIds& prompt : prompts) prompt = RandomPrompt(length);
        MeasureAtOnce("users", "at once", prompts, output_length, true);
      }
    }
  }

  // Adds one result to the report. The prompts have one length.
  std::vector<ReplyTrace> MeasureAtOnce(const char* mode, const std::string& scenario,
                                        const std::vector<TokenIds>& prompts, int output_length,
                                        bool are_new) {
    std::vector<RequestWatch> watches(prompts.size());
    std::vector<std::future<ReplyTrace>> requests(prompts.size());
    for (size_t i = 0; i < prompts.size(); ++i) {
      requests[i] = Begin(prompts[i], output_length, &watches[i]);
    }
    for (size_t i = 0; i < prompts.size(); ++i) {
      while (watches[i].num_arrivals == 0 && !IsOverSoon(requests[i])) continue;
    }
    const ServerCounters before = ReadCounters();
    std::vector<ReplyTrace> replies;
    replies.reserve(requests.size());
    for (std::future<ReplyTrace>& request : requests) replies.push_back(request.get());
    ServedResult result = Describe(mode, scenario, std::ssize(prompts.front()), replies);
    result.counters = ReadCounters().Since(before);
    Check(result, output_length, are_new);
    report_.Add(result);
    return replies;
  }

  void MeasureShortBehindLong() {
    const int short_length = std::min(kShortInputTokens, usable_length() / 4);
    // The context may be all the cache that there is, and the other two need their part of it.
    const int long_length = std::min(options_.long_input_length, usable_length() / 8 * 7);
    if (long_length < options_.long_input_length) NoteShrinking("the long prompt");
    const int brief_length = std::min(kBriefOutputTokens, usable_length() / 8);
    const int reader_length = std::min(kMaxReaderTokens, usable_length() - short_length);

    RequestWatch reader_watch;
    RequestWatch long_watch;
    std::future<ReplyTrace> reading =
        Begin(RandomPrompt(short_length), reader_length, &reader_watch);
    std::vector<ReplyTrace> replies;
    ServerCounters before;
    try {
      while (reader_watch.num_arrivals < kBriefOutputTokens && !IsOverSoon(reading)) continue;
      before = ReadCounters();
      std::future<ReplyTrace> long_request =
          Begin(RandomPrompt(long_length), brief_length, &long_watch);
      const Clock::time_point deadline = Clock::now() + kMaxWaitForAcceptance;
      while (!long_watch.accepted && Clock::now() < deadline && !IsOverSoon(long_request)) continue;
      long_request.wait_for(kLongPromptHeadStart);
      replies.push_back(Complete(RandomPrompt(short_length), brief_length));
      replies.push_back(long_request.get());
    } catch (...) {
      reader_watch.cancelled = true;
      throw;
    }
    reader_watch.cancelled = true;
    const ReplyTrace reader = reading.get();
    const ReplyTrace& short_reply = replies[0];
    const ReplyTrace& long_reply = replies[1];

    ServedResult long_result = Describe("users", "long prompt", long_length, {&long_reply, 1});
    long_result.counters = ReadCounters().Since(before);
    Check(long_result, brief_length, true);
    report_.Add(long_result);
    report_.Add(Describe("users", "short behind", short_length, {&short_reply, 1}));
    ServedResult result = Describe("users", "reader", short_length, {&reader, 1});
    const double long_begun = long_reply.arrivals().front().seconds;
    result.times.tokens_per_second_each =
        RateBetween({&reader, 1}, long_reply.sent_seconds(), long_begun);
    report_.Add(result);
    report_.Note("the reader's rate for each user is that while the long prompt was computed");
    if (short_reply.sent_seconds() > long_begun) {
      report_.Note("the long prompt was over before the short one was sent");
    }
    if (reader.num_tokens() >= reader_length && reader.arrivals().back().seconds < long_begun) {
      report_.Note("the reader's reply ended before the long prompt did");
    }
  }

  static bool IsOverSoon(const std::future<ReplyTrace>& request) {
    return request.wait_for(std::chrono::milliseconds(2)) == std::future_status::ready;
  }

  std::future<ReplyTrace> Begin(TokenIds prompt, int output_length, RequestWatch* watch = nullptr) {
    return std::async(std::launch::async, [=, this, prompt = std::move(prompt)] {
      return Complete(prompt, output_length, watch);
    });
  }

  ReplyTrace Complete(const TokenIds& prompt, int output_length,
                      RequestWatch* watch = nullptr) const {
    const nlohmann::json body = {
        {"model", model_.id},
        {"prompt", prompt},
        {"max_tokens", output_length},
        // Greedy decoding with random weights would repeat one token, and so one set of experts.
        {"temperature", 1},
        {"ignore_eos", true},
        {"return_token_ids", true},
        {"stream", true},
        {"stream_options", {{"include_usage", true}, {"continuous_usage_stats", true}}}};
    RequestWatch unwatched;
    RequestWatch& state = watch != nullptr ? *watch : unwatched;
    ReplyTrace reply(Now());
    client_.Stream("/v1/completions", body,
                   {.on_event =
                        [&](const nlohmann::json& event) {
                          reply.Add(event, Now());
                          state.num_arrivals = std::ssize(reply.arrivals());
                          return !state.cancelled;
                        },
                    .on_accepted = [&] { state.accepted = true; },
                    .is_cancelled = [&] { return state.cancelled.load(); }});
    if (reply.arrivals().empty()) Fail(ErrorCode::kUnavailable, "the server's reply has no token");
    return reply;
  }

  ServedResult Describe(const char* mode, std::string scenario, int input_length,
                        std::span<const ReplyTrace> replies) {
    ServedResult result = {.mode = mode,
                           .scenario = std::move(scenario),
                           .num_users = static_cast<int>(replies.size()),
                           .input_tokens = input_length,
                           .output_tokens = std::numeric_limits<int>::max(),
                           .times = SummarizeReplies(replies)};
    for (const ReplyTrace& reply : replies) {
      result.cached_tokens = std::max(result.cached_tokens, reply.cached_tokens());
      result.output_tokens = std::min<int>(result.output_tokens, std::lround(reply.num_tokens()));
      if (reply.counts_are_estimates()) {
        report_.Note("the server's events give no counts, so each is taken to hold as many tokens");
      }
    }
    return result;
  }

  // Notes what makes a result measure something else than was meant.
  void Check(const ServedResult& result, int output_length, bool is_new_prompt) {
    if (result.output_tokens < output_length) {
      report_.Note("some replies ended early; the server may not know ignore_eos");
    }
    if (is_new_prompt && result.cached_tokens > result.input_tokens / 10) {
      report_.Note("the server had new prompts in its cache; run again with another --prompt-seed");
    }
  }

  void NoteShrinking(const char* what) {
    report_.Note(
        fmt::format("{} is shortened to fit a context of {} tokens", what, context_length()));
  }

  // The lowest ids are left out, since special tokens often come first.
  TokenIds RandomPrompt(int length) {
    const int first = id_limit_ / 8;
    TokenIds prompt(length);
    for (int32_t& id : prompt) id = first + static_cast<int32_t>(random_() % (id_limit_ - first));
    return prompt;
  }

  int context_length() const {
    return model_.context_length.value_or(std::numeric_limits<int>::max());
  }
  // Some servers keep the last position to themselves.
  int usable_length() const { return context_length() - 1; }
  ServerCounters ReadCounters() const {
    return ServerCounters::Parse(client_.GetPage("/metrics").value_or(""));
  }
  double Now() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  const ServedBenchOptions& options_;
  const Clock::time_point start_ = Clock::now();
  ApiClient client_;
  ListedModel model_;
  std::mt19937 random_;
  int id_limit_ = kCommonVocabulary;
  ServedReport report_;  // Last, since WarmUp uses the others.
};

}  // namespace

void RunServedBench(const ServedBenchOptions& options, std::ostream& out) {
  ServedBench(options, out).Run();
}

}  // namespace hadal
