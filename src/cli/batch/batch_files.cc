#include "cli/batch/batch_files.h"

#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <functional>
#include <string_view>
#include <system_error>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "server/generation.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kBatchPieceBytes = 1 << 20;
constexpr std::string_view kBatchIdPrefix = "batch_req_";
constexpr size_t kBatchIdDigits = 16;

struct FileLine {
  int64_t number = 0;
  int64_t offset = 0;
  int64_t size = 0;  // Without the line feed.
};

void ForEachLine(const File& file, const std::function<void(const FileLine&)>& visit) {
  FileLine line = {.number = 1};
  if (file.Read(0, kByteOrderMark.size()) == kByteOrderMark) line.offset = kByteOrderMark.size();
  const int64_t file_size = file.Size();
  for (int64_t start = line.offset; start < file_size; start += kBatchPieceBytes) {
    const std::string piece = file.Read(start, kBatchPieceBytes);
    for (size_t at = piece.find('\n'); at != std::string::npos; at = piece.find('\n', at + 1)) {
      line.size = start + static_cast<int64_t>(at) - line.offset;
      visit(line);
      line = {.number = line.number + 1, .offset = line.offset + line.size + 1};
    }
  }
  line.size = file_size - line.offset;
  if (line.size > 0) visit(line);
}

bool IsBlankLine(std::string_view text) {
  return text.find_first_not_of(" \t\r") == std::string_view::npos;
}

std::string IdOfRequest(const std::string& custom_id, const BatchRequest& request) {
  const std::string text = Dump(Json::array({custom_id, request.url, request.body}));
  return fmt::format("{}{:0{}x}", kBatchIdPrefix, std::hash<std::string>()(text), kBatchIdDigits);
}

BatchRequest ReadBatchRequest(const Field& line) {
  if (line["method"] && line["method"].Keyword() != "post") line["method"].Expected("POST");
  if (!line["body"].Required().IsObject()) line["body"].Expected("an object");
  BatchRequest request = {line["url"].Required().String(), line["body"].json()};
  // A result is always whole.
  request.body.erase("stream");
  request.body.erase("stream_options");
  return request;
}

// Before the output is created, so that a slip on the command line leaves no trace.
fs::path OtherThan(const fs::path& input, const fs::path& output) {
  if (std::error_code error; fs::equivalent(input, output, error)) {
    Fail(ErrorCode::kInvalidArgument, "{}: is also the input; name another output",
         output.string());
  }
  return output;
}

}  // namespace

BatchFiles::BatchFiles(const fs::path& input, const fs::path& output)
    : input_path_(input),
      output_path_(output),
      input_(input, File::Mode::kRead),
      output_(OtherThan(input, output), File::Mode::kUpdate) {
  if (flock(output_.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    Fail(ErrorCode::kUnavailable, "{}: another batch is writing it", output.string());
  }
  ReadInput();
  ReadOutput();
  for (size_t i = 0; i < entries_.size(); ++i) {
    Entry& entry = entries_[i];
    if (entry.problem.empty()) {
      if (!entry.result) pending_.push_back(i);
      continue;
    }
    Append(entry, nullptr, {{"code", "invalid_line"}, {"message", entry.problem}});
  }
}

void BatchFiles::ReadInput() {
  RefuseUtf16(input_path_, input_.Read(0, 2));
  std::unordered_map<std::string, int64_t> lines_of_ids;
  ForEachLine(input_, [&](const FileLine& line) {
    Entry entry = {.line_number = line.number, .request = {line.offset, line.size}};
    try {
      if (line.size > kMaxBatchRequestBytes) {
        Fail(ErrorCode::kInvalidArgument, "the line has {} bytes, and the limit is {}", line.size,
             kMaxBatchRequestBytes);
      }
      const std::string text = input_.Read(line.offset, line.size);
      if (IsBlankLine(text)) return;
      const Json json = ParseClientJson(text, "the line");
      if (!json.is_object()) Fail(ErrorCode::kInvalidArgument, "the line is not a JSON object");
      const std::string custom_id = Field(json)["custom_id"].Required().String();
      const auto [first, is_new] = lines_of_ids.emplace(custom_id, line.number);
      entry.custom_id = custom_id;
      if (!is_new) {
        Fail(ErrorCode::kInvalidArgument, "custom_id: line {} has the same", first->second);
      }
      entry.id = IdOfRequest(custom_id, ReadBatchRequest(Field(json)));
    } catch (const Error& error) {
      entry.id = RandomId(kBatchIdPrefix);
      entry.problem = error.what();
    }
    entries_.push_back(std::move(entry));
  });
}

void BatchFiles::ReadOutput() {
  std::unordered_map<std::string_view, Entry*> requests;
  for (Entry& entry : entries_) {
    if (entry.custom_id && entry.problem.empty()) requests[*entry.custom_id] = &entry;
  }
  const int64_t file_size = output_.Size();
  std::optional<int64_t> torn_offset;
  ForEachLine(output_, [&](const FileLine& line) {
    const std::string opening = output_.Read(line.offset, 1);
    const bool may_be_result = opening == "{";
    if (!may_be_result && line.size < kBatchPieceBytes &&
        IsBlankLine(output_.Read(line.offset, line.size))) {
      return;
    }
    const auto result = may_be_result ? nlohmann::json::parse(output_.Read(line.offset, line.size),
                                                              nullptr, /*allow_exceptions=*/false)
                                      : nlohmann::json();
    // A crash of the machine can leave zeros in place of the end.
    const bool is_last = line.offset + line.size == file_size;
    if (is_last && (result.is_discarded() || opening.front() == '\0')) {
      torn_offset = line.offset;
      return;
    }
    if (!result.contains("custom_id") || !result.contains("response")) {
      Fail(ErrorCode::kInvalidArgument,
           "{}: line {} is not the result of a batch; name another output", output_path_.string(),
           line.number);
    }
    const nlohmann::json& response = result["response"];
    const bool succeeded = response.contains("status_code") && response["status_code"] == 200;
    if (!succeeded || !result["custom_id"].is_string()) return;

    const Span span = {line.offset, line.size};
    const auto found = requests.find(result["custom_id"].get_ref<const std::string&>());
    if (found == requests.end()) return unasked_.push_back(span);
    Entry& entry = *found->second;
    // Another program's ids say nothing of the request.
    const std::string id = result.contains("id") && result["id"].is_string() ? result["id"] : "";
    const bool is_outdated =
        id.starts_with(kBatchIdPrefix) && id.size() == entry.id.size() && id != entry.id;
    if (is_outdated || entry.result) return outdated_.push_back(span);
    entry.result = span;
  });
  if (torn_offset) fs::resize_file(output_path_, *torn_offset);
  if (const int64_t size = output_.Size(); size > 0 && output_.Read(size - 1, 1) != "\n") {
    output_.Write(size, "\n");
  }
}

BatchRequest BatchFiles::Read(size_t request) const {
  const Entry& entry = entries_[request];
  const Json json =
      ParseClientJson(input_.Read(entry.request.offset, entry.request.size), "the line");
  BatchRequest read = ReadBatchRequest(Field(json));
  if (IdOfRequest(entry.custom_id.value_or(""), read) != entry.id) {
    Fail(ErrorCode::kInvalidArgument, "the line changed while the batch ran");
  }
  return read;
}

void BatchFiles::RecordAnswer(size_t request, const Json& body) {
  Append(entries_[request],
         {{"status_code", 200}, {"request_id", RandomId("req_")}, {"body", body}}, nullptr);
}

void BatchFiles::RecordFailure(size_t request, const ApiError& error) {
  Append(
      entries_[request],
      {{"status_code", error.status},
       {"request_id", RandomId("req_")},
       {"body", ErrorJson(error, ErrorForm::kOpenAi)}},
      {{"code", error.code.empty() ? "request_failed" : error.code}, {"message", error.message}});
}

void BatchFiles::Append(Entry& entry, const Json& response, const Json& error) {
  Json result = {{"id", entry.id},
                 {"custom_id", entry.custom_id ? Json(*entry.custom_id) : Json()},
                 {"response", response},
                 {"error", error}};
  if (!error.is_null()) {
    const std::string message =
        fmt::format("line {}: {}", entry.line_number, error["message"].get<std::string>());
    result["error"].update({{"message", message}, {"line", entry.line_number}});
    Log(LogLevel::kWarning, "{}: {}", input_path_.string(), message);
    ++num_failed_;
  }
  const std::string text = Dump(result);
  entry.result = {output_.Size(), std::ssize(text)};
  output_.Write(entry.result->offset, text + "\n");
}

void BatchFiles::Finish() {
  const auto copy = [&](const std::vector<Span>& spans, const fs::path& path) {
    File file(path, File::Mode::kAppend);
    fs::permissions(path, fs::status(output_path_).permissions());
    for (const Span& span : spans) file.Append(output_.Read(span.offset, span.size) + "\n");
    fdatasync(file.descriptor());
  };
  const fs::path output = fs::canonical(output_path_);
  if (!outdated_.empty()) {
    const fs::path kept = fs::path(output) += ".replaced";
    copy(outdated_, kept);
    Log(LogLevel::kWarning, "{} requests had changed; their old answers are now in {}",
        outdated_.size(), kept.string());
  }
  std::vector<Span> spans;
  for (const Entry& entry : entries_) {
    if (entry.result) spans.push_back(*entry.result);
  }
  spans.insert(spans.end(), unasked_.begin(), unasked_.end());
  const fs::path draft = fs::path(output) += ".sorting";
  fs::remove(draft);
  copy(spans, draft);
  fs::rename(draft, output);
}

}  // namespace hadal
