#include "server/api_keys.h"

#include <algorithm>
#include <sstream>

#include "base/ascii.h"
#include "base/error.h"
#include "base/file.h"
#include "text/scan.h"
#include "text/utf8.h"

namespace hadal {
namespace {

// The time that it takes says nothing about where the two differ.
bool IsSameSecret(std::string_view given, std::string_view secret) {
  size_t difference = given.size() ^ secret.size();
  for (size_t i = 0; i < given.size(); ++i) difference |= given[i] ^ secret[i % secret.size()];
  return difference == 0;
}

std::string_view WithoutBlanks(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::string_view BearerToken(std::string_view authorization) {
  constexpr std::string_view kScheme = "bearer ";
  if (AsciiLower(authorization.substr(0, kScheme.size())) != kScheme) return "";
  return WithoutBlanks(authorization.substr(kScheme.size()));
}

bool IsControlCharacter(unsigned char byte) { return byte < 0x20 || byte == 0x7f; }

}  // namespace

ApiKeys::ApiKeys(std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) Add(key);
}

void ApiKeys::Add(std::string_view key, std::string_view name) {
  key = WithoutBlanks(key);  // HTTP drops them from a header.
  // Most likely an unset shell variable, which must not leave the server open.
  if (key.empty()) Fail(ErrorCode::kInvalidArgument, "the key is empty");
  if (std::ranges::any_of(key, IsControlCharacter)) {
    Fail(ErrorCode::kInvalidArgument, "the key has a control character, which HTTP cannot carry");
  }
  if (ValidUtf8Prefix(name) < name.size())
    Fail(ErrorCode::kInvalidArgument, "the name is not UTF-8");
  if (std::ranges::count(entries_, key, &Entry::key) > 0) return;
  Entry entry = {std::string(key), std::string(name)};
  if (name.empty()) entry.name = fmt::format("key{}", entries_.size() + 1);
  if (std::ranges::count(entries_, entry.name, &Entry::name) > 0) {
    Fail(ErrorCode::kInvalidArgument, "two keys have the name '{}'", entry.name);
  }
  entries_.push_back(std::move(entry));
}

void ApiKeys::AddFile(const std::filesystem::path& path) {
  std::istringstream lines(ReplaceAll(ReplaceAll(ReadTextFile(path), "\r\n", "\n"), "\r", "\n"));
  bool has_key = false;
  int number = 0;
  for (std::string text; std::getline(lines, text);) {
    ++number;
    const std::string_view line = WithoutBlanks(text);
    if (line.empty() || line.starts_with('#')) continue;
    const std::string_view key = line.substr(0, line.find_first_of(" \t"));
    const std::string_view comment = WithoutBlanks(line.substr(key.size()));
    try {
      if (!comment.empty() && !comment.starts_with('#')) {
        Fail(ErrorCode::kInvalidArgument, "expected KEY, or KEY # NAME");
      }
      Add(key, comment.empty() ? "" : WithoutBlanks(comment.substr(1)));
    } catch (const Error& error) {
      Fail(error.code(), "{}, line {}: {}", path.string(), number, error.what());
    }
    has_key = true;
  }
  if (!has_key) Fail(ErrorCode::kInvalidArgument, "{} holds no key", path.string());
}

std::vector<std::string> ApiKeys::Names() const {
  std::vector<std::string> names(entries_.size());
  std::ranges::transform(entries_, names.begin(), &Entry::name);
  return names;
}

std::optional<std::string> ApiKeys::Identify(std::string_view authorization,
                                             std::string_view x_api_key) const {
  if (entries_.empty()) return "";
  for (const std::string_view given : {BearerToken(authorization), x_api_key}) {
    for (const Entry& entry : entries_) {
      if (IsSameSecret(given, entry.key)) return entry.name;
    }
  }
  return std::nullopt;
}

}  // namespace hadal
