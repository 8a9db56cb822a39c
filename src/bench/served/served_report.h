// The results of `hadal bench --mode agent|users`, as a table or as JSON. One thread may use it.
#pragma once

#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "bench/served/reply_trace.h"
#include "bench/served/server_counters.h"

namespace hadal {

struct ServedResult {
  std::string mode;
  std::string scenario;
  int num_users = 1;
  int input_tokens = 0;  // These three are of one request.
  std::optional<int> cached_tokens;
  int output_tokens = 0;
  ReplyTimes times;
  // Since the last of the first tokens; for the long prompt, over all of it.
  ServerCounters counters;
};

struct ServedSubject {
  std::string model;
  std::optional<int> context_length;
  std::vector<std::string> simulations;
};

// A table's rows are written as they come, so that a run that is cut short leaves them.
class ServedReport {
 public:
  ServedReport(std::ostream& out, bool json, ServedSubject subject);

  void Add(const ServedResult& result);
  // A repeated note is kept once.
  void Note(const std::string& note);
  void Finish();

 private:
  std::ostream& out_;
  bool json_;
  ServedSubject subject_;
  std::vector<ServedResult> results_;
  std::vector<std::string> notes_;
};

}  // namespace hadal
