#include "server/request_record.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

namespace hadal {
namespace {

constexpr size_t kMaxFieldBytes = 256;
constexpr size_t kMaxLoggedBodyBytes = 64 << 10;

bool IsOneWord(std::string_view text) {
  return std::ranges::all_of(
      text, [](unsigned char c) { return c > ' ' && c < 0x7f && c != '"' && c != '='; });
}

// A value that could pass for further fields is written as a JSON string.
void AddField(std::string& line, std::string_view name, std::string_view value,
              size_t max_bytes = kMaxFieldBytes) {
  if (value.empty()) return;
  const std::string shown =
      std::string(value.substr(0, max_bytes)) + (value.size() > max_bytes ? "..." : "");
  line += fmt::format(" {}={}", name, IsOneWord(shown) ? shown : Dump(shown));
}

std::string ChooseRequestId(const std::string& given) {
  const bool fits = !given.empty() && given.size() <= kMaxFieldBytes && IsOneWord(given);
  return fits ? given : RandomId("req_");
}

std::string_view LoggedName(StopReason reason) {
  switch (reason) {
    case StopReason::kLength:
      return "length";
    case StopReason::kToolCalls:
      return "tool_calls";
    case StopReason::kRepetition:
      return "repetition";
    case StopReason::kAborted:
      return "abort";
    default:
      return "stop";
  }
}

double InSeconds(std::chrono::duration<double> duration) { return duration.count(); }

}  // namespace

RequestRecord::RequestRecord(const HttpRequest& request, Labels labels,
                             std::shared_ptr<TrafficMetrics> metrics)
    : labels_(std::move(labels)),
      metrics_(std::move(metrics)),
      arrival_(request.arrival),
      id_(ChooseRequestId(request.x_request_id)) {
  AddField(head_fields_, "id", id_);
  AddField(head_fields_, "client", request.client);
  AddField(head_fields_, "key", labels_.key_name);
  AddField(head_fields_, "method", request.method);
  AddField(head_fields_, "route", request.path);
  if (labels_.with_text) AddField(last_fields_, "body", request.body, kMaxLoggedBodyBytes);
}

void RequestRecord::NoteChoice(const Choice& choice) {
  if (choice.index >= std::ssize(choices_)) choices_.resize(choice.index + 1);
  Choice& noted = choices_[choice.index];
  const int64_t num_new = choice.usage.completion_tokens - noted.usage.completion_tokens;
  noted.prompt_index = choice.prompt_index;
  noted.usage = choice.usage;
  noted.stop = choice.stop;
  if (num_new == 0) return;
  num_tokens_ += num_new;
  last_token_ = Clock::now();
  if (first_token_) return;
  first_token_ = last_token_;
  num_first_tokens_ = num_new;
}

void RequestRecord::End(const ApiError& error) {
  std::string fields;
  AddField(fields, "error", error.code);
  AddField(fields, "param", error.param);
  if (labels_.with_text) AddField(fields, "message", error.message, kMaxLoggedBodyBytes);
  last_fields_.insert(0, fields);
  End(error.status);
}

void RequestRecord::End(int status) {
  if (std::exchange(ended_, true)) return;
  const Usage usage = TotalUsage(choices_);
  metrics_->Count({.route = labels_.route, .key_name = labels_.key_name, .status = status},
                  {usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens});
  std::string line = fmt::format("request{} status={} seconds={:.3f}", head_fields_, status,
                                 InSeconds(Clock::now() - arrival_));
  if (!choices_.empty()) AddGenerationFields(usage, status, line);
  if (status == kClientLeft) line += " finish=cancelled";
  LogLine(labels_.level, line + last_fields_);
}

void RequestRecord::AddGenerationFields(const Usage& usage, int status, std::string& line) const {
  AddField(line, "reply_id", reply_id_);
  line += fmt::format(" prompt_tokens={} cached_tokens={} completion_tokens={}",
                      usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens);
  if (first_token_)
    line += fmt::format(" first_token_s={:.3f}", InSeconds(*first_token_ - arrival_));
  if (first_token_ && last_token_ > *first_token_) {
    line += fmt::format(" tokens_per_s={:.1f}",
                        (num_tokens_ - num_first_tokens_) / InSeconds(last_token_ - *first_token_));
  }
  if (status == kClientLeft) return;
  std::set<std::string_view> reasons;
  for (const Choice& choice : choices_) {
    reasons.insert(status == 200 && choice.stop ? LoggedName(*choice.stop) : "error");
  }
  line += " finish=";
  for (const std::string_view reason : reasons) line.append(reason).append(",");
  line.pop_back();
}

}  // namespace hadal
