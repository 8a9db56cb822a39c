#include "image/sources.h"

#include <curl/curl.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <semaphore>
#include <system_error>

#include "base/ascii.h"
#include "base/error.h"
#include "base/file.h"

namespace hadal {
namespace {

constexpr int kMostRedirects = 5;
// Each holds a thread that parses requests, and the rest of those must stay free.
constexpr int kMostFetches = 6;

class ParsedUrl {
 public:
  explicit ParsedUrl(const std::string& url) {
    if (url.find('\0') != std::string::npos ||
        curl_url_set(handle_.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) {
      Fail(ErrorCode::kInvalidArgument, "the URL is malformed");
    }
  }

  CURLU* handle() const { return handle_.get(); }

  // Empty if it has none.
  std::string Part(CURLUPart part, unsigned flags = 0) const {
    char* text = nullptr;
    if (curl_url_get(handle_.get(), part, &text, flags) != CURLUE_OK) return "";
    return std::unique_ptr<char, decltype(&curl_free)>(text, curl_free).get();
  }

 private:
  std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> handle_{curl_url(), curl_url_cleanup};
};

class FetchTurn {
 public:
  FetchTurn() {
    if (!Turns().try_acquire_for(std::chrono::milliseconds(200))) {
      Fail(ErrorCode::kOverloaded, "{} other images are being fetched; try again", kMostFetches);
    }
  }
  ~FetchTurn() { Turns().release(); }
  FetchTurn(const FetchTurn&) = delete;
  FetchTurn& operator=(const FetchTurn&) = delete;

 private:
  static std::counting_semaphore<>& Turns() {
    static std::counting_semaphore<> turns(kMostFetches);
    return turns;
  }
};

struct Response {
  int64_t max_bytes = 0;
  std::string body;
  long status = 0;
  std::string location;
};

size_t AddToResponse(char* data, size_t /*one*/, size_t size, Response* response) {
  if (std::ssize(response->body) + static_cast<int64_t>(size) > response->max_bytes) return 0;
  response->body.append(data, size);
  return size;
}

[[noreturn]] void RefuseSize(int64_t max_bytes) {
  Fail(ErrorCode::kInvalidArgument, "the image has more than {} bytes, which is the limit",
       max_bytes);
}

// It follows no redirect. libcurl gets the very URL that was checked, and not text to parse again.
Response Get(const ParsedUrl& url, const ImageSources::Limits& limits) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(limits.deadline -
                                                                 std::chrono::steady_clock::now());
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(curl_easy_init(),
                                                                   curl_easy_cleanup);
  Response response = {.max_bytes = limits.max_bytes};
  curl_easy_setopt(handle.get(), CURLOPT_CURLU, url.handle());
  curl_easy_setopt(handle.get(), CURLOPT_TIMEOUT_MS, std::max<long>(left.count(), 1));
  curl_easy_setopt(handle.get(), CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle.get(), CURLOPT_USERAGENT, "hadal");
  curl_easy_setopt(handle.get(), CURLOPT_MAXFILESIZE_LARGE, curl_off_t{limits.max_bytes});
  curl_easy_setopt(handle.get(), CURLOPT_WRITEFUNCTION, AddToResponse);
  curl_easy_setopt(handle.get(), CURLOPT_WRITEDATA, &response);
  const CURLcode code = curl_easy_perform(handle.get());
  if (code == CURLE_WRITE_ERROR || code == CURLE_FILESIZE_EXCEEDED) RefuseSize(limits.max_bytes);
  if (code != CURLE_OK) {
    Fail(ErrorCode::kInvalidArgument, "the image could not be fetched: {}",
         curl_easy_strerror(code));
  }
  const char* location = nullptr;
  curl_easy_getinfo(handle.get(), CURLINFO_RESPONSE_CODE, &response.status);
  curl_easy_getinfo(handle.get(), CURLINFO_REDIRECT_URL, &location);
  if (location != nullptr) response.location = location;
  return response;
}

}  // namespace

void ImageSources::AllowFolder(const std::string& folder) {
  std::error_code error;
  folder_ = folder.empty() ? "" : std::filesystem::canonical(folder, error);
  if (!folder.empty() && !std::filesystem::is_directory(folder_, error)) {
    Fail(ErrorCode::kInvalidArgument, "{} is not a folder", folder);
  }
}

void ImageSources::AllowDomain(const std::string& domain) {
  if (domain.empty() || domain.find_first_of("/*@?#, ") != std::string::npos) {
    Fail(ErrorCode::kInvalidArgument, "expected HOST or HOST:PORT, found '{}'", domain);
  }
  domains_.push_back(AsciiLower(domain));
}

std::string ImageSources::Read(const std::string& url, const Limits& limits) const {
  const std::string scheme = AsciiLower(url.substr(0, url.find(':')));
  if (scheme == "file" && !folder_.empty()) return ReadFile(url, limits.max_bytes);
  if ((scheme == "http" || scheme == "https") && !domains_.empty()) return Fetch(url, limits);
  Fail(ErrorCode::kUnsupported, "{}; send the image itself, as data:image/png;base64,...",
       scheme == "file"   ? "the server reads no file without --allowed-local-media-path"
       : domains_.empty() ? "the server fetches no URL without --allowed-media-domains"
                          : "the server fetches only http and https URLs");
}

// The file is found first and judged by where it really is, so no link leads outside, even one that
// changes meanwhile. All refusals read alike, and so tell nothing of other files.
std::string ImageSources::ReadFile(const std::string& url, int64_t max_bytes) const {
  const std::filesystem::path path =
      std::filesystem::path(ParsedUrl(url).Part(CURLUPART_PATH, CURLU_URLDECODE))
          .lexically_normal();
  const int found = open(path.c_str(), O_PATH | O_CLOEXEC);
  const std::unique_ptr<const int, void (*)(const int*)> closer(
      found >= 0 ? &found : nullptr, [](const int* descriptor) { close(*descriptor); });
  const std::filesystem::path alias = fmt::format("/proc/self/fd/{}", found);
  std::error_code error;
  const std::filesystem::path real = std::filesystem::read_symlink(alias, error);
  if (std::ranges::mismatch(folder_, real).in1 != folder_.end() ||
      !std::filesystem::is_regular_file(alias, error) || access(alias.c_str(), R_OK) != 0) {
    Fail(ErrorCode::kInvalidArgument, "there is no such file in --allowed-local-media-path");
  }
  const File file(alias, File::Mode::kRead);
  const int64_t size = file.Size();
  if (size > max_bytes) RefuseSize(max_bytes);
  return file.Read(0, size);
}

std::string ImageSources::Fetch(std::string url, const Limits& limits) const {
  const FetchTurn turn;
  for (int redirects = 0; redirects <= kMostRedirects; ++redirects) {
    const ParsedUrl parsed(url);
    const std::string scheme = parsed.Part(CURLUPART_SCHEME);
    const std::string host = AsciiLower(parsed.Part(CURLUPART_HOST));
    const std::string with_port = host + ":" + parsed.Part(CURLUPART_PORT, CURLU_DEFAULT_PORT);
    const auto allows = [&](const std::string& domain) {
      return domain == host || domain == with_port;
    };
    if ((scheme != "http" && scheme != "https") || std::ranges::none_of(domains_, allows)) {
      Fail(ErrorCode::kInvalidArgument, "the URL {} --allowed-media-domains",
           redirects == 0 ? "is outside" : "redirects to one outside");
    }
    Response response = Get(parsed, limits);
    if (response.status == 200) return std::move(response.body);
    if (response.location.empty()) {
      Fail(ErrorCode::kInvalidArgument, "the image's URL answered with HTTP {}", response.status);
    }
    url = response.location;
  }
  Fail(ErrorCode::kInvalidArgument, "the URL redirects more than {} times", kMostRedirects);
}

}  // namespace hadal
