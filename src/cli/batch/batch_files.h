// The two files of `hadal batch`, in OpenAI's format. Only the places of their lines are kept in
// memory. One thread uses it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "server/api_error.h"
#include "server/request_json.h"

namespace hadal {

// Of one line of the input.
inline constexpr int64_t kMaxBatchRequestBytes = int64_t{32} << 20;

struct BatchRequest {
  std::string url;
  Json body;
};

class BatchFiles {
 public:
  // Reads both, and records each line that is no request as failed. Throws Error if `output` holds
  // anything but results, or if another process is writing it.
  BatchFiles(const std::filesystem::path& input, const std::filesystem::path& output);

  int64_t num_lines() const { return std::ssize(entries_); }
  int64_t num_failed() const { return num_failed_; }
  // The requests that no earlier run has answered with success.
  const std::vector<size_t>& pending() const { return pending_; }

  BatchRequest Read(size_t request) const;
  // Each appends a line at once, so that it survives the process.
  void RecordAnswer(size_t request, const Json& body);
  void RecordFailure(size_t request, const ApiError& error);

  // Rewrites the output with one line for each request, in their order.
  void Finish();

 private:
  struct Span {
    int64_t offset = 0;
    int64_t size = 0;
  };
  struct Entry {
    int64_t line_number = 0;
    Span request;
    std::optional<std::string> custom_id;
    std::string id;       // Follows from the request, and so shows when that has changed.
    std::string problem;  // Why the line is no request.
    std::optional<Span> result;
  };

  void ReadInput();
  void ReadOutput();
  void Append(Entry& entry, const Json& response, const Json& error);

  std::filesystem::path input_path_;
  std::filesystem::path output_path_;
  File input_;
  File output_;
  std::vector<Entry> entries_;
  std::vector<size_t> pending_;
  std::vector<Span> unasked_;   // Answers to requests that the input does not have.
  std::vector<Span> outdated_;  // Answers to requests that have changed since.
  int64_t num_failed_ = 0;
};

}  // namespace hadal
