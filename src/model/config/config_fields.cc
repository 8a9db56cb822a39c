#include "model/config/config_fields.h"

#include <climits>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/ascii.h"

namespace hadal {

using nlohmann::json;

ConfigFields::ConfigFields(const json& object, std::string path)
    : object_(object), path_(std::move(path)) {}

std::vector<std::string> ConfigFields::Keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_.items()) keys.push_back(item.key());
  return keys;
}

ConfigFields ConfigFields::Object(std::string_view key) const {
  static const json kEmpty = json::object();
  const json* value = Find(key);
  if (value != nullptr && !value->is_object()) RejectValue(key, "an object", *value);
  return {value != nullptr ? *value : kEmpty, fmt::format("{}{}.", path_, key)};
}

int ConfigFields::Int(std::string_view key, Bounds<int> bounds, std::optional<int> fallback) const {
  return fallback && !Has(key) ? *fallback : ToInt(key, Require(key), bounds);
}

double ConfigFields::Number(std::string_view key, Bounds<double> bounds,
                            std::optional<double> fallback) const {
  if (fallback && !Has(key)) return *fallback;
  const json& value = Require(key);
  if (!value.is_number() || value.get<double>() < bounds.min || value.get<double>() > bounds.max) {
    RejectValue(key, fmt::format("a number from {:g} to {:g}", bounds.min, bounds.max), value);
  }
  return value.get<double>();
}

bool ConfigFields::Flag(std::string_view key, bool fallback) const {
  const json* value = Find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) RejectValue(key, "true or false", *value);
  return value->get<bool>();
}

std::string ConfigFields::Word(std::string_view key,
                               std::optional<std::string_view> fallback) const {
  return AsciiLower(fallback && !Has(key) ? std::string(*fallback) : ToString(key, Require(key)));
}

std::vector<int> ConfigFields::Ints(std::string_view key, Bounds<int> bounds) const {
  std::vector<int> values;
  for (const json* item : Items(key)) values.push_back(ToInt(key, *item, bounds));
  return values;
}

std::vector<std::string> ConfigFields::Strings(std::string_view key) const {
  std::vector<std::string> values;
  for (const json* item : Items(key)) values.push_back(ToString(key, *item));
  return values;
}

void ConfigFields::Expect(std::string_view key, int supported) const {
  if (const int value = Int(key, {0, INT_MAX}, supported); value != supported) {
    Refuse(key, fmt::format("{} is not supported; Hadal supports only {}", value, supported));
  }
}

void ConfigFields::ExpectFlag(std::string_view key, bool supported) const {
  if (Flag(key, supported) != supported) {
    Refuse(key, fmt::format("{} is not supported for this architecture", !supported));
  }
}

void ConfigFields::Reject(std::string_view key, std::string_view problem) const {
  Fail(ErrorCode::kInvalidArgument, "{}{}: {}", path_, key, problem);
}

void ConfigFields::Refuse(std::string_view key, std::string_view problem) const {
  Fail(ErrorCode::kUnsupported, "{}{}: {}", path_, key, problem);
}

const json* ConfigFields::Find(std::string_view key) const {
  const auto found = object_.find(std::string(key));
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

const json& ConfigFields::Require(std::string_view key) const {
  const json* value = Find(key);
  if (value == nullptr) Reject(key, "this field is missing");
  return *value;
}

std::vector<const json*> ConfigFields::Items(std::string_view key) const {
  const json* value = Find(key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {value};
  std::vector<const json*> items;
  for (const json& item : *value) items.push_back(&item);
  return items;
}

int ConfigFields::ToInt(std::string_view key, const json& value, Bounds<int> bounds) const {
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number != std::floor(number) || number < bounds.min || number > bounds.max) {
    RejectValue(key, fmt::format("an integer from {} to {}", bounds.min, bounds.max), value);
  }
  return static_cast<int>(number);
}

std::string ConfigFields::ToString(std::string_view key, const json& value) const {
  if (!value.is_string()) RejectValue(key, "a string", value);
  return value.get<std::string>();
}

void ConfigFields::RejectValue(std::string_view key, std::string_view expected,
                               const json& found) const {
  const std::string text = found.dump(-1, ' ', /*ensure_ascii=*/true);
  Reject(key, fmt::format("expected {}, found {:.60}", expected, text));
}

}  // namespace hadal
