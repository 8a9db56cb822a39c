#include "checkpoint/hub/options.h"

#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <initializer_list>
#include <mutex>

#include "base/ascii.h"
#include "base/error.h"
#include "base/file.h"

namespace hadal {
namespace {

namespace fs = std::filesystem;

std::string Trim(std::string text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.erase(text.find_last_not_of(kSpace) + 1);
  text.erase(0, text.find_first_not_of(kSpace));
  return text;
}

// The first of these variables that is set and not empty, or else `fallback`.
std::string Variable(std::initializer_list<const char*> names, const std::string& fallback = {}) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

fs::path PathVariable(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string path = Variable(names, fallback);
  return path.starts_with("~/") ? Variable({"HOME"}, ".") + path.substr(1) : path;
}

bool IsTrue(std::string_view value) {
  const std::string text = AsciiLower(value);
  return text == "1" || text == "true" || text == "yes" || text == "on";
}

}  // namespace

void HubOptions::ThrowIfStopped() const {
  if (stop.stop_requested()) Fail(ErrorCode::kInternal, "the download was stopped");
}

void HubOptions::Sleep(std::chrono::milliseconds duration) const {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, duration, [] { return false; });
  ThrowIfStopped();
}

HubOptions HubOptions::FromEnvironment() {
  const fs::path caches = PathVariable({"XDG_CACHE_HOME"}, "~/.cache");
  const fs::path home = PathVariable({"HF_HOME"}, caches / "huggingface");
  HubOptions options;
  options.endpoint = Trim(Variable({"HF_ENDPOINT"}, options.endpoint));
  options.token = Trim(Variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}));
  const fs::path token_file = PathVariable({"HF_TOKEN_PATH"}, home / "token");
  if (options.token.empty() && access(token_file.c_str(), R_OK) == 0) {
    options.token = Trim(ReadTextFile(token_file));
  }
  if (IsTrue(Variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}))) options.token.clear();
  options.cache_folder = PathVariable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");
  options.offline = IsTrue(Variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  options.ca_file = Variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  options.ca_folder = Variable({"SSL_CERT_DIR"});
  return options;
}

}  // namespace hadal
