// The keys of a GGUF file. Values are read from the file's bytes when they are asked for, so a
// vocabulary costs nothing until then. Every error names the file and the key.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace hadal {

// Numbered as in the file.
enum class GgufValueType : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64,
};

// Of a number or a flag; 0 for the other types.
int ValueBytes(GgufValueType type);

struct GgufValue {
  GgufValueType type = GgufValueType::kU8;  // Of an array's items.
  bool is_array = false;
  int64_t count = 1;
  std::string_view bytes;  // They hold `count` whole items.
};

class GgufKeys {
 public:
  using Map = std::map<std::string_view, GgufValue>;

  GgufKeys() = default;
  GgufKeys(std::string file, Map values) : file_(std::move(file)), values_(std::move(values)) {}

  const Map& all() const { return values_; }
  bool Has(std::string_view key) const { return values_.contains(key); }
  // The items of an array; 1 for another value, and 0 for none.
  int64_t Count(std::string_view key) const;

  // Without a fallback, the key is required. Any type of number will do if it fits.
  int64_t Integer(std::string_view key, std::optional<int64_t> fallback = {}) const;
  double Number(std::string_view key, std::optional<double> fallback = {}) const;
  bool Flag(std::string_view key, bool fallback) const;
  // It must be UTF-8.
  std::string Text(std::string_view key, std::optional<std::string_view> fallback = {}) const;

  // Empty if it is absent; a lone value counts as a list of one.
  std::vector<int64_t> Integers(std::string_view key) const;
  std::vector<std::string_view> Texts(std::string_view key) const;

  [[noreturn]] void Reject(std::string_view key, std::string_view problem) const;  // Malformed.
  [[noreturn]] void Refuse(std::string_view key, std::string_view problem) const;  // Unsupported.

 private:
  const GgufValue& Require(std::string_view key) const;
  // An array, such as one with an item for each layer, counts as a value if its items are equal.
  const GgufValue& RequireOne(std::string_view key) const;
  int64_t IntegerAt(std::string_view key, const GgufValue& value, int64_t index) const;

  std::string file_;
  Map values_;
};

}  // namespace hadal
