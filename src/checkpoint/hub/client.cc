#include "checkpoint/hub/client.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <chrono>
#include <exception>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/hub/content_hash.h"

namespace hadal {
namespace {

constexpr int kMaxRedirects = 10;
constexpr long kConnectTimeoutSeconds = 10;
constexpr long kStallTimeoutSeconds = 60;
constexpr long kPartialContent = 206;
constexpr long kTooManyRequests = 429;
constexpr int kMaxAttempts = 4;
// The Hub counts requests in windows of five minutes. Doubling delays outlast one in ten waits.
constexpr int kMaxGuessedWaits = 10;
constexpr int kMaxStatedWaits = 20;
constexpr std::chrono::minutes kMaxWaitForRateLimit{15};

// With names in lower case.
using Headers = std::map<std::string, std::string>;

// The state that libcurl's callbacks share.
struct Transfer {
  CURL* handle;
  const ByteSink& sink;
  int64_t requested_offset;
  int64_t end_offset;
  int64_t received_bytes = 0;
  bool has_enough = false;
  Headers headers;
  std::exception_ptr failure;  // An exception must not unwind through libcurl.

  long Status() const {
    long status = 0;
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
    return status;
  }
};

size_t OnHeader(char* data, size_t /*one*/, size_t size, Transfer* transfer) {
  const std::string_view line(data, size);
  const size_t colon = line.find(':');
  const size_t first = line.find_first_not_of(" \t\r\n", colon + 1);
  if (colon != std::string_view::npos && first != std::string_view::npos) {
    const std::string name = AsciiLower(line.substr(0, colon));
    transfer->headers[name] = line.substr(first, line.find_last_not_of(" \t\r\n") + 1 - first);
  }
  return size;
}

size_t OnBody(char* data, size_t /*one*/, size_t size, Transfer* transfer) {
  const long status = transfer->Status();
  if (status / 100 != 2) return size;
  const int64_t offset =
      (status == kPartialContent ? transfer->requested_offset : 0) + transfer->received_bytes;
  // A server that does not do ranges would go on to the end of the file.
  transfer->has_enough = transfer->end_offset > 0 && offset >= transfer->end_offset;
  if (transfer->has_enough) return 0;
  try {
    transfer->sink(offset, {data, size});
  } catch (...) {
    transfer->failure = std::current_exception();
    return 0;
  }
  transfer->received_bytes += static_cast<int64_t>(size);
  return size;
}

int OnTransferProgress(const HubOptions* options, curl_off_t /*to_get*/, curl_off_t /*got*/,
                       curl_off_t /*to_send*/, curl_off_t /*sent*/) {
  return options->stop.stop_requested() ? 1 : 0;
}

std::string PercentEncode(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool is_plain = std::isalnum(byte) != 0 || kept.find(c) != std::string_view::npos;
    encoded += is_plain ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

// From Retry-After, or from the Hub's own header, as in `RateLimit: "api";r=0;t=55`.
std::optional<std::chrono::seconds> StatedWait(CURL* handle, const Headers& headers) {
  curl_off_t seconds = 0;
  curl_easy_getinfo(handle, CURLINFO_RETRY_AFTER, &seconds);
  bool is_stated = headers.contains("retry-after");
  if (const auto limit = headers.find("ratelimit"); limit != headers.end()) {
    std::string text = limit->second;
    std::erase(text, ' ');
    if (const size_t at = text.find(";t="); at != std::string::npos) {
      curl_off_t to_reset = 0;
      std::from_chars(text.data() + at + 3, text.data() + text.size(), to_reset);
      seconds = std::max(seconds, to_reset);
      is_stated = true;
    }
  }
  if (!is_stated) return std::nullopt;
  return std::chrono::seconds(std::clamp<curl_off_t>(seconds, 0, INT32_MAX));
}

// For a large file the Hub redirects to its storage, and describes the target in X-Linked headers.
std::string FileHeader(const Headers& headers, const char* linked, const char* plain) {
  for (const char* name : {linked, plain}) {
    if (const auto found = headers.find(name); found != headers.end()) return found->second;
  }
  return {};
}

}  // namespace

struct HubClient::Request {
  std::string url;
  std::string subject;  // What messages call it. A URL may hold a signature.
  ByteSink sink;        // Empty for a HEAD request.
  int64_t offset = 0;
  int64_t end_offset = 0;  // 0: the end of the file.
  Patience patience = Patience::kFull;
};

struct HubClient::Response {
  long status = 0;
  Headers headers;
  std::string redirect_url;
  std::optional<std::chrono::seconds> stated_wait;
};

HubClient::HubClient(std::string model, HubOptions options)
    : model_(std::move(model)), options_(std::move(options)) {
  [[maybe_unused]] static const CURLcode initialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  while (options_.endpoint.ends_with('/')) options_.endpoint.pop_back();
  if (!options_.endpoint.starts_with("https://") && !options_.endpoint.starts_with("http://")) {
    Fail(ErrorCode::kInvalidArgument, "HF_ENDPOINT must start with https:// or http://");
  }
  if (std::ranges::any_of(options_.token, [](unsigned char c) { return c <= ' '; })) {
    Fail(ErrorCode::kInvalidArgument, "the Hugging Face token holds a space or control character");
  }
}

HubRevision HubClient::List(Patience patience) const {
  const std::string subject = fmt::format("{} (revision {})", model_, options_.revision);
  std::string body;
  const auto fetch = [&] {
    body.clear();
    Fetch({.url = fmt::format("{}/api/models/{}/revision/{}", options_.endpoint, model_,
                              PercentEncode(options_.revision, "-._")),
           .subject = subject,
           .sink =
               [&](int64_t /*offset*/, std::string_view bytes) {
                 if (std::ssize(body.append(bytes)) > kMaxTextFileBytes) {
                   Fail(ErrorCode::kInvalidArgument, "{}: the Hub's file list is too long",
                        subject);
                 }
               },
           .patience = patience});
  };
  patience == Patience::kFull ? Retry(fetch) : fetch();
  HubRevision revision;
  try {
    const nlohmann::json listing = ParseJson(body, subject + ": the Hub's file list");
    revision.commit = listing.at("sha").get<std::string>();
    for (const nlohmann::json& file : listing.at("siblings")) {
      revision.files.push_back(file.at("rfilename").get<std::string>());
    }
  } catch (const nlohmann::json::exception& error) {
    Fail(ErrorCode::kInvalidArgument, "{}: the Hub's file list is malformed: {}", subject,
         error.what());
  }
  // Commits and hashes become file names in the cache, so nothing else may pass for one.
  if (!IsContentHash(revision.commit)) {
    Fail(ErrorCode::kInvalidArgument, "{}: the Hub's file list names no commit", subject);
  }
  return revision;
}

HubFile HubClient::Describe(const std::string& commit, const std::string& name) const {
  const std::string subject = fmt::format("{}/{}", model_, name);
  Headers headers;
  Retry([&] { headers = Fetch({.url = FileUrl(commit, name), .subject = subject}).headers; });
  HubFile file = {.name = name, .commit = commit, .size_bytes = -1};
  file.hash = FileHeader(headers, "x-linked-etag", "etag");
  if (file.hash.starts_with("W/")) file.hash.erase(0, 2);
  std::erase(file.hash, '"');
  const std::string size = FileHeader(headers, "x-linked-size", "content-length");
  std::from_chars(size.data(), size.data() + size.size(), file.size_bytes);
  constexpr int64_t kMaxFileBytes = int64_t{1} << 44;
  if (!IsContentHash(file.hash) || file.size_bytes < 0 || file.size_bytes > kMaxFileBytes) {
    Fail(ErrorCode::kInvalidArgument, "{}: the Hub gave no valid hash and size for it", subject);
  }
  return file;
}

void HubClient::Download(const HubFile& file, int64_t offset, const ByteSink& sink) const {
  Fetch({.url = FileUrl(file.commit, file.name),
         .subject = fmt::format("{}/{}", model_, file.name),
         .sink = sink,
         .offset = offset});
}

std::string HubClient::Read(const HubFile& file, int64_t offset, int64_t count) const {
  const std::string subject = fmt::format("{}/{}", model_, file.name);
  std::string result;
  const ByteSink keep_wanted = [&](int64_t at, std::string_view bytes) {
    bytes.remove_prefix(std::clamp<int64_t>(offset - at, 0, std::ssize(bytes)));
    result.append(bytes.substr(0, count - result.size()));
  };
  Retry([&] {
    result.clear();
    Fetch({.url = FileUrl(file.commit, file.name),
           .subject = subject,
           .sink = keep_wanted,
           .offset = offset,
           .end_offset = offset + count});
    if (std::ssize(result) < count) {
      Fail(ErrorCode::kUnavailable, "{}: the Hub sent only {} of {} bytes", subject, result.size(),
           count);
    }
  });
  return result;
}

void HubClient::Retry(const std::function<void()>& action) const {
  for (int attempt = 1;; ++attempt) {
    try {
      action();
      return;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kUnavailable || attempt == kMaxAttempts) throw;
      Log(LogLevel::kWarning, "{}; trying again", error.what());
    }
    options_.Sleep(options_.first_retry_delay * (1 << (attempt - 1)));
  }
}

std::string HubClient::FileUrl(std::string_view commit, std::string_view name) const {
  return fmt::format("{}/{}/resolve/{}/{}", options_.endpoint, model_, commit,
                     PercentEncode(name, "-._/"));
}

HubClient::Response HubClient::Fetch(Request request) const {
  Headers linked;  // The storage server's own tag is no hash of the contents.
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    Response response = FetchWithinLimits(request);
    response.headers.insert(linked.begin(), linked.end());
    if (const auto tag = response.headers.find("x-linked-etag"); tag != response.headers.end()) {
      linked.insert(*tag);
    }
    if (response.status / 100 == 2) return response;
    if (response.redirect_url.empty()) FailWithStatus(request, response.status);
    if (!request.sink && response.headers.contains("x-linked-size")) return response;
    const bool may_be_plain = request.url.starts_with("http://");
    request.url = std::move(response.redirect_url);
    if (!request.url.starts_with("https://") &&
        !(may_be_plain && request.url.starts_with("http://"))) {
      Fail(ErrorCode::kInvalidArgument, "{}: the Hub redirected to an address that is not HTTPS",
           request.subject);
    }
  }
  Fail(ErrorCode::kInvalidArgument, "{}: the Hub redirected more than {} times", request.subject,
       kMaxRedirects);
}

HubClient::Response HubClient::FetchWithinLimits(const Request& request) const {
  std::chrono::milliseconds waited{0};
  for (int num_waits = 0;; ++num_waits) {
    const bool with_token = !options_.token.empty() && !token_refused_ &&
                            request.url.starts_with(options_.endpoint + "/");
    Response response = FetchOnce(request, with_token);
    if (with_token && (response.status == 401 || response.status == 403)) {
      // The Hub refuses a stale token even for a public model.
      if (!token_refused_.exchange(true)) {
        Log(LogLevel::kWarning, "the Hub answered {} to your token; trying without it",
            response.status);
      }
      response = FetchOnce(request, false);
    }
    if (response.status != kTooManyRequests) return response;

    const std::chrono::milliseconds delay = response.stated_wait
                                                ? *response.stated_wait + options_.first_retry_delay
                                                : options_.first_retry_delay * (1 << num_waits);
    const double seconds = std::chrono::duration<double>(delay).count();
    waited += delay;
    if (request.patience == Patience::kNone || waited > kMaxWaitForRateLimit ||
        num_waits >= (response.stated_wait ? kMaxStatedWaits : kMaxGuessedWaits)) {
      Fail(ErrorCode::kOverloaded, "{}: the Hub answered 429, too many requests; try again {}{}",
           request.subject, response.stated_wait ? fmt::format("in {:.0f} s", seconds) : "later",
           options_.token.empty() ? ", or set HF_TOKEN for a higher limit" : "");
    }
    Log(LogLevel::kWarning, "{}: the Hub answered 429, too many requests; waiting {:.1f} s",
        request.subject, seconds);
    options_.Sleep(delay);
  }
}

HubClient::Response HubClient::FetchOnce(const Request& request, bool with_token) const {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl(curl_easy_init(),
                                                                 curl_easy_cleanup);
  HADAL_CHECK(curl != nullptr);
  const auto set = [&](CURLoption option, auto value) {
    curl_easy_setopt(curl.get(), option, value);
  };
  Transfer transfer = {curl.get(), request.sink, request.offset, request.end_offset};
  std::array<char, CURL_ERROR_SIZE> reason{};
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_USERAGENT, "hadal");
  set(CURLOPT_NOBODY, request.sink ? 0L : 1L);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_BUFFERSIZE, long{CURL_MAX_READ_SIZE});
  set(CURLOPT_CONNECTTIMEOUT, kConnectTimeoutSeconds);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, kStallTimeoutSeconds);
  set(CURLOPT_ERRORBUFFER, reason.data());
  set(CURLOPT_HEADERFUNCTION, OnHeader);
  set(CURLOPT_HEADERDATA, &transfer);
  set(CURLOPT_WRITEFUNCTION, OnBody);
  set(CURLOPT_WRITEDATA, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);
  set(CURLOPT_XFERINFOFUNCTION, OnTransferProgress);
  set(CURLOPT_XFERINFODATA, &options_);
  if (request.end_offset > 0) {
    set(CURLOPT_RANGE, fmt::format("{}-{}", request.offset, request.end_offset - 1).c_str());
  } else if (request.offset > 0) {
    set(CURLOPT_RANGE, fmt::format("{}-", request.offset).c_str());
  }
  if (!options_.ca_file.empty()) set(CURLOPT_CAINFO, options_.ca_file.c_str());
  if (!options_.ca_folder.empty()) set(CURLOPT_CAPATH, options_.ca_folder.c_str());
  if (with_token) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, options_.token.c_str());
  }

  const CURLcode result = curl_easy_perform(curl.get());
  if (transfer.failure) std::rethrow_exception(transfer.failure);
  options_.ThrowIfStopped();
  if (result != CURLE_OK && !transfer.has_enough) {
    Fail(ErrorCode::kUnavailable, "{}: the request to the Hub failed: {}", request.subject,
         reason[0] != '\0' ? reason.data() : curl_easy_strerror(result));
  }
  const char* redirect_url = nullptr;
  curl_easy_getinfo(curl.get(), CURLINFO_REDIRECT_URL, &redirect_url);
  return {transfer.Status(), transfer.headers, redirect_url != nullptr ? redirect_url : "",
          StatedWait(curl.get(), transfer.headers)};
}

void HubClient::FailWithStatus(const Request& request, long status) const {
  // Without a token the Hub answers 401 for a model that does not exist, too.
  if (status == 401 || status == 403 || status == 404) {
    Fail(ErrorCode::kNotFound, "{}: the Hub answered {}; check the name, and {}", request.subject,
         status,
         options_.token.empty()
             ? "set HF_TOKEN if the model is private or gated"
             : "that your token has access to the model; 'hf auth login' renews a stale one");
  }
  const bool may_pass = status == 408 || status >= 500;
  Fail(may_pass ? ErrorCode::kUnavailable : ErrorCode::kInvalidArgument, "{}: the Hub answered {}",
       request.subject, status);
}

}  // namespace hadal
