#include "checkpoint/testing/mock_hub.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <cstdlib>

#include "base/log.h"

namespace hadal {
namespace {

std::string RequestedFile(const std::string& request) {
  const size_t start = request.find('/', request.find("/resolve/") + 9) + 1;
  return request.substr(start, request.find(' ', start) - start);
}

bool IsLargeFile(const std::string& name) {
  return name.ends_with(".safetensors") || name.ends_with(".gguf");
}

}  // namespace

std::string HttpReplyText(int status, std::string_view headers, std::string_view body) {
  return fmt::format("HTTP/1.1 {} X\r\nContent-Length: {}\r\n{}\r\n{}", status, body.size(),
                     headers, body);
}

MockHubTest::MockHubTest() {
  SetLogLevel(LogLevel::kError);
  setenv("no_proxy", "127.0.0.1", 1);
  std::string header = R"({"w": {"dtype": "U8", "shape": [1000], "data_offsets": [0, 1000]}})";
  header.resize(72, ' ');
  files[kShard] = std::string("\x48\0\0\0\0\0\0\0", 8) + header;
  for (int i = 1000; i < 1250; ++i) files[kShard] += std::to_string(i);
}

std::string MockHubTest::HashOf(const std::string& name) const {
  const bool is_large = IsLargeFile(name);
  std::string text = files.at(name);
  if (!is_large) text = fmt::format("blob {}", text.size()) + '\0' + text;
  std::vector<unsigned char> digest(is_large ? 32 : 20);
  EVP_Digest(text.data(), text.size(), digest.data(), nullptr, is_large ? EVP_sha256() : EVP_sha1(),
             nullptr);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

std::vector<std::filesystem::path> MockHubTest::PartialFiles() const {
  std::vector<std::filesystem::path> found;
  for (const auto& entry : std::filesystem::directory_iterator(ModelCache() / "blobs")) {
    if (entry.path().extension() == ".part") found.push_back(entry.path());
  }
  return found;
}

std::string MockHubTest::AnswerAsHub(const std::string& request) {
  if (intercept) {
    if (const std::optional<std::string> reply = intercept(request)) return *reply;
  }
  if (request.starts_with("GET /api/models/owner/name/revision/")) {
    std::string siblings;
    for (const auto& file : files) {
      siblings += fmt::format(R"(,{{"rfilename": "{}"}})", file.first);
    }
    return HttpReplyText(
        200, "", fmt::format(R"({{"sha": "{}", "siblings": [{}]}})", commit, siblings.substr(1)));
  }
  if (request.find(" /cached/") != std::string::npos) return AnswerAsStorage(request);
  const std::string name = RequestedFile(request);
  if (!files.contains(name)) return HttpReplyText(404);
  if (!IsLargeFile(name)) {
    return HttpReplyText(307, fmt::format("Location: /cached/resolve/0/{}\r\n", name));
  }
  return HttpReplyText(
      302,
      fmt::format("Location: {}/resolve/0/{}\r\nX-Linked-ETag: \"{}\"\r\nX-Linked-Size: {}\r\n",
                  storage.url(), name, HashOf(name), announced_bytes.value_or(files[name].size())));
}

std::string MockHubTest::AnswerAsStorage(const std::string& request) const {
  const std::string name = RequestedFile(request);
  std::string contents = files.at(name);
  if (in_transit && name == kShard) in_transit(contents);
  int status = 200;
  if (const size_t range = request.find("Range: bytes=");
      range != std::string::npos && honours_ranges) {
    char* end = nullptr;
    const size_t first = std::strtoul(request.c_str() + range + 13, &end, 10);
    if (end[1] != '\r') contents.resize(std::strtoul(end + 1, nullptr, 10) + 1);
    contents.erase(0, first);
    status = 206;
  }
  const std::string reply =
      HttpReplyText(status, fmt::format("ETag: W/\"{}\"\r\n", HashOf(name)), contents);
  return reply.substr(0, reply.find("\r\n\r\n") + 4 + bytes_per_connection);
}

}  // namespace hadal
