// Typed access to one object of a config file. A null counts as an absent field, and every error
// names the field. It borrows the JSON.
#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace hadal {

template <typename T>
struct Bounds {
  T min;
  T max;
};

// A spelling, in lower case, and what it means.
template <typename T>
using Choice = std::pair<std::string_view, T>;

class ConfigFields {
 public:
  // `path` leads each message, as in "config.json: ".
  ConfigFields(const nlohmann::json& object, std::string path);

  bool Has(std::string_view key) const { return Find(key) != nullptr; }
  std::vector<std::string> Keys() const;
  // Empty if it is absent.
  ConfigFields Object(std::string_view key) const;

  // Without a fallback, the field is required.
  int Int(std::string_view key, Bounds<int> bounds, std::optional<int> fallback = {}) const;
  double Number(std::string_view key, Bounds<double> bounds,
                std::optional<double> fallback = {}) const;
  bool Flag(std::string_view key, bool fallback) const;
  // In lower case.
  std::string Word(std::string_view key, std::optional<std::string_view> fallback = {}) const;

  // Empty if it is absent; a lone value counts as a list of one.
  std::vector<int> Ints(std::string_view key, Bounds<int> bounds) const;
  std::vector<std::string> Strings(std::string_view key) const;

  template <typename Choices>
  auto OneOf(std::string_view key, const Choices& choices,
             std::optional<std::string_view> fallback = {}) const {
    return Choose(key, Word(key, fallback), choices);
  }
  // For a `word` that was taken from the field `key`.
  template <typename Choices>
  auto Choose(std::string_view key, std::string_view word, const Choices& choices) const {
    std::string known;
    for (const auto& [spelling, meaning] : choices) {
      if (spelling == word) return meaning;
      known += fmt::format("{}{}", known.empty() ? "" : ", ", spelling);
    }
    Refuse(key, fmt::format("'{:.60}' is not supported; Hadal supports {}", word, known));
  }

  // Refuses a field that is present with any other value.
  void Expect(std::string_view key, int supported) const;
  void ExpectFlag(std::string_view key, bool supported) const;

  [[noreturn]] void Reject(std::string_view key, std::string_view problem) const;  // Malformed.
  [[noreturn]] void Refuse(std::string_view key, std::string_view problem) const;  // Unsupported.

 private:
  const nlohmann::json* Find(std::string_view key) const;
  const nlohmann::json& Require(std::string_view key) const;
  std::vector<const nlohmann::json*> Items(std::string_view key) const;
  int ToInt(std::string_view key, const nlohmann::json& value, Bounds<int> bounds) const;
  std::string ToString(std::string_view key, const nlohmann::json& value) const;
  [[noreturn]] void RejectValue(std::string_view key, std::string_view expected,
                                const nlohmann::json& found) const;

  const nlohmann::json& object_;
  std::string path_;
};

}  // namespace hadal
