#include "base/json.h"

#include <nlohmann/json.hpp>
#include <string>

#include "base/error.h"
#include "base/file.h"

namespace hadal {
namespace {

// The length of the non-finite number that `text` opens with, or 0.
size_t NonFiniteLength(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word.size();
  }
  return 0;
}

// Checks the nesting, and returns the text with each non-finite number in quotes.
std::string ToStrictJson(std::string_view text, std::string_view source) {
  std::string strict;
  size_t copied = 0;
  int depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\' ? 1 : 0;
    } else if (c == '[' || c == '{') {
      if (++depth > kMaxJsonDepth) {
        Fail(ErrorCode::kInvalidArgument, "{}: JSON is nested more than {} levels deep", source,
             kMaxJsonDepth);
      }
    } else if (c == ']' || c == '}') {
      --depth;
    } else if (const size_t length = NonFiniteLength(text.substr(at)); length > 0) {
      strict.append(text.substr(copied, at - copied));
      strict += fmt::format("\"{}\"", text.substr(at, length));
      copied = at + length;
      at = copied - 1;
    }
  }
  strict.append(text.substr(copied));
  return strict;
}

}  // namespace

nlohmann::json ParseJson(std::string_view text, std::string_view source) {
  try {
    return nlohmann::json::parse(ToStrictJson(text, source));
  } catch (const nlohmann::json::exception& error) {
    // The library's message opens with its own tag in brackets, and may quote a whole string.
    constexpr size_t kMaxReasonBytes = 300;
    const std::string_view reason = error.what();
    Fail(ErrorCode::kInvalidArgument, "{}: is not valid JSON: {}", source,
         reason.substr(reason.find("] ") + 2, kMaxReasonBytes));
  }
}

nlohmann::json ReadJsonFile(const std::filesystem::path& path) {
  nlohmann::json value = ParseJson(ReadTextFile(path), path.string());
  if (!value.is_object()) {
    Fail(ErrorCode::kInvalidArgument, "{}: expected a JSON object, found {}", path.string(),
         value.type_name());
  }
  return value;
}

}  // namespace hadal
