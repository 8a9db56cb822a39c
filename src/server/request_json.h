// JSON from a client: parsed within limits, and read through views whose errors name the field.
#pragma once

#include <cstdint>
#include <limits>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace hadal {

// Keys keep their order, because tool definitions reach the prompt as the client wrote them.
using Json = nlohmann::ordered_json;

inline constexpr int kMaxJsonValues = 4 << 20;

// Takes linear time. Half a surrogate pair, which JavaScript leaves when it cuts a string, becomes
// U+FFFD. Throws kInvalidArgument with a message that starts with `source`.
Json ParseClientJson(std::string_view text, std::string_view source);

// The same replacement alone, for JSON that a client sent inside a string.
std::string ReplaceLoneSurrogates(std::string text);

// Compact, and valid UTF-8 whatever the strings hold.
std::string Dump(const Json& json);

class FieldError : public Error {
 public:
  FieldError(ErrorCode code, const std::string& path, std::string_view problem);
  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// Borrows one value of a request. Null and absent are the same, and the members and items of an
// absent value are absent. Reading a value as the wrong type throws FieldError.
class Field {
 public:
  static constexpr int kMaxInt = std::numeric_limits<int>::max();

  explicit Field(const Json& root) : Field(&root, "") {}

  explicit operator bool() const { return value_ != nullptr; }
  bool IsString() const;
  bool IsArray() const;
  bool IsObject() const;
  // Absent, false, or an empty string, list or object.
  bool IsBlank() const;

  Field operator[](std::string_view key) const;
  Field Or(const Field& fallback) const { return *this ? *this : fallback; }
  Field Required() const;
  Field Front() const;
  std::vector<Field> Items() const;
  std::vector<std::pair<std::string, Field>> Members() const;

  // These three are empty if the value is absent.
  std::string String() const;
  std::string Keyword() const;  // In lower case.
  std::vector<int32_t> TokenIds() const;

  std::optional<bool> Bool() const;
  std::optional<int> Int(int min, int max = kMaxInt) const;
  std::optional<uint64_t> Bits() const;  // Any 64-bit integer, signed or not.
  std::optional<double> Number(double min, double max) const;

  const Json& json() const { return *value_; }

  [[noreturn]] void Reject(std::string_view problem) const;
  [[noreturn]] void Expected(std::string_view expectation) const;
  [[noreturn]] void Unsupported(std::string_view explanation) const;

 private:
  Field(const Json* value, std::string path);

  const Json* value_;
  std::string path_;
};

}  // namespace hadal
