#include "checkpoint/gguf/keys.h"

#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace hadal {
namespace {

template <typename T>
T ItemOf(std::string_view bytes, int64_t index) {
  T item;
  std::memcpy(&item, bytes.data() + index * sizeof(T), sizeof(T));
  return item;
}

// Not a number for the types that are no floats.
double FloatAt(const GgufValue& value, int64_t index) {
  if (value.type == GgufValueType::kF64) return ItemOf<double>(value.bytes, index);
  if (value.type != GgufValueType::kF32) return NAN;
  // Through its shortest spelling, which gives back the 0.95 that a config had.
  const std::string spelling = fmt::format("{}", ItemOf<float>(value.bytes, index));
  const auto parsed = nlohmann::json::parse(spelling, nullptr, /*allow_exceptions=*/false);
  return parsed.is_number() ? parsed.get<double>() : NAN;
}

std::optional<int64_t> WholeNumberAt(const GgufValue& value, int64_t index) {
  switch (value.type) {
    case GgufValueType::kU8:
    case GgufValueType::kBool:
      return ItemOf<uint8_t>(value.bytes, index);
    case GgufValueType::kI8:
      return ItemOf<int8_t>(value.bytes, index);
    case GgufValueType::kU16:
      return ItemOf<uint16_t>(value.bytes, index);
    case GgufValueType::kI16:
      return ItemOf<int16_t>(value.bytes, index);
    case GgufValueType::kU32:
      return ItemOf<uint32_t>(value.bytes, index);
    case GgufValueType::kI32:
      return ItemOf<int32_t>(value.bytes, index);
    case GgufValueType::kU64:
    case GgufValueType::kI64: {
      const auto number = ItemOf<int64_t>(value.bytes, index);
      if (number < 0 && value.type == GgufValueType::kU64) return std::nullopt;
      return number;
    }
    default:
      const double number = FloatAt(value, index);
      if (number != std::floor(number) || std::abs(number) > 0x1p53) return std::nullopt;
      return static_cast<int64_t>(number);
  }
}

}  // namespace

int ValueBytes(GgufValueType type) {
  switch (type) {
    case GgufValueType::kU8:
    case GgufValueType::kI8:
    case GgufValueType::kBool:
      return 1;
    case GgufValueType::kU16:
    case GgufValueType::kI16:
      return 2;
    case GgufValueType::kU32:
    case GgufValueType::kI32:
    case GgufValueType::kF32:
      return 4;
    case GgufValueType::kU64:
    case GgufValueType::kI64:
    case GgufValueType::kF64:
      return 8;
    default:
      return 0;
  }
}

int64_t GgufKeys::Count(std::string_view key) const { return Has(key) ? Require(key).count : 0; }

int64_t GgufKeys::Integer(std::string_view key, std::optional<int64_t> fallback) const {
  return fallback && !Has(key) ? *fallback : IntegerAt(key, RequireOne(key), 0);
}

double GgufKeys::Number(std::string_view key, std::optional<double> fallback) const {
  if (fallback && !Has(key)) return *fallback;
  const GgufValue& value = RequireOne(key);
  if (const std::optional<int64_t> whole = WholeNumberAt(value, 0)) return *whole;
  const double number = FloatAt(value, 0);
  if (!std::isfinite(number)) Reject(key, "expected a finite number");
  return number;
}

bool GgufKeys::Flag(std::string_view key, bool fallback) const {
  return Integer(key, fallback ? 1 : 0) != 0;
}

std::string GgufKeys::Text(std::string_view key, std::optional<std::string_view> fallback) const {
  if (fallback && !Has(key)) return std::string(*fallback);
  if (Require(key).is_array) Reject(key, "expected a string, found an array");
  std::string text(Texts(key).front());
  try {
    static_cast<void>(nlohmann::json(text).dump());
  } catch (const nlohmann::json::exception&) {
    Reject(key, "is not UTF-8");
  }
  return text;
}

std::vector<int64_t> GgufKeys::Integers(std::string_view key) const {
  if (!Has(key)) return {};
  const GgufValue& value = Require(key);
  std::vector<int64_t> numbers(value.count);
  for (int64_t i = 0; i < value.count; ++i) numbers[i] = IntegerAt(key, value, i);
  return numbers;
}

std::vector<std::string_view> GgufKeys::Texts(std::string_view key) const {
  if (Count(key) == 0) return {};
  const GgufValue& value = Require(key);
  if (value.type != GgufValueType::kString) Reject(key, "expected text, found a number");
  std::vector<std::string_view> texts(value.count);
  std::string_view rest = value.bytes;
  for (std::string_view& text : texts) {
    text = rest.substr(sizeof(uint64_t), ItemOf<uint64_t>(rest, 0));
    rest.remove_prefix(sizeof(uint64_t) + text.size());
  }
  return texts;
}

void GgufKeys::Reject(std::string_view key, std::string_view problem) const {
  Fail(ErrorCode::kInvalidArgument, "{}: {}: {}", file_, key, problem);
}

void GgufKeys::Refuse(std::string_view key, std::string_view problem) const {
  Fail(ErrorCode::kUnsupported, "{}: {}: {}", file_, key, problem);
}

const GgufValue& GgufKeys::Require(std::string_view key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) Reject(key, "this key is missing");
  return found->second;
}

const GgufValue& GgufKeys::RequireOne(std::string_view key) const {
  const GgufValue& value = Require(key);
  const size_t size = ValueBytes(value.type);
  if (size == 0 || value.count == 0) Reject(key, "expected a number");
  if (!value.bytes.starts_with(value.bytes.substr(size))) {
    Refuse(key, "its items differ, and Hadal supports only one value for all layers");
  }
  return value;
}

int64_t GgufKeys::IntegerAt(std::string_view key, const GgufValue& value, int64_t index) const {
  const std::optional<int64_t> number = WholeNumberAt(value, index);
  if (!number) Reject(key, "expected a whole number below 2^63");
  return *number;
}

}  // namespace hadal
