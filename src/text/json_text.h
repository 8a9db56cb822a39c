// JSON as DeepSeek's prompts spell it, which is how Python's json.dumps does: ", " and ": " as
// separators, keys in their given order and non-ASCII text unescaped. These functions go from text
// to text in linear time, at any depth of nesting.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hadal {

// Nothing if `text` is not JSON.
std::optional<std::string> ToPromptJson(std::string_view text);

struct JsonMember {
  std::string key;
  std::string value;  // A string's own characters, or the prompt JSON of anything else.
  bool is_string = false;
};

// Nothing if `text` is not a JSON object.
std::optional<std::vector<JsonMember>> SplitJsonObject(std::string_view text);

// The value of the first member called `key`, if `text` is an object that has one.
std::optional<std::string> FindJsonMember(std::string_view text, std::string_view key);

// `text` as it stands between the quotes of a JSON string.
std::string EscapeJson(std::string_view text);

}  // namespace hadal
