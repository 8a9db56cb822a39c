// What became of one request, for the log and the metrics. One thread at a time may use a record.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/log.h"
#include "server/api_error.h"
#include "server/generation.h"
#include "server/http.h"
#include "server/metrics.h"

namespace hadal {

class RequestRecord {
 public:
  struct Labels {
    std::string_view route;  // As the table spells it, or "unknown". A literal.
    std::string key_name;
    LogLevel level = LogLevel::kInfo;
    bool with_text = false;  // Log the body, and error messages, which may quote it.
  };

  RequestRecord(const HttpRequest& request, Labels labels, std::shared_ptr<TrafficMetrics> metrics);
  // A request that has not ended by then was cancelled.
  ~RequestRecord() { End(kClientLeft); }
  RequestRecord(const RequestRecord&) = delete;
  RequestRecord& operator=(const RequestRecord&) = delete;

  // The client's X-Request-Id if it is fit for a header and a log, and otherwise a new one.
  const std::string& id() const { return id_; }

  void SetReplyId(std::string id) { reply_id_ = std::move(id); }
  // Takes each choice when it is accepted, and again whenever it has grown.
  void NoteChoice(const Choice& choice);

  // The first call of either writes the line and counts the request.
  void End(int status);
  void End(const ApiError& error);

 private:
  using Clock = std::chrono::steady_clock;

  void AddGenerationFields(const Usage& usage, int status, std::string& line) const;

  const Labels labels_;
  const std::shared_ptr<TrafficMetrics> metrics_;
  const Clock::time_point arrival_;
  const std::string id_;
  std::string head_fields_;
  std::string last_fields_;
  std::string reply_id_;
  std::vector<Choice> choices_;  // With only their indices, usage and stop reason.
  std::optional<Clock::time_point> first_token_;
  Clock::time_point last_token_;
  int64_t num_first_tokens_ = 0;
  int64_t num_tokens_ = 0;
  bool ended_ = false;
};

}  // namespace hadal
