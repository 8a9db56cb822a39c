#include "server/request_json.h"

#include <charconv>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "base/json.h"

namespace hadal {
namespace {

// The library's own builder has no limits, and searches an ordered object for every key it adds.
class JsonBuilder : public nlohmann::json_sax<Json> {
 public:
  explicit JsonBuilder(std::string_view source) : source_(source) {}

  Json TakeResult() { return std::move(values_.front()); }

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_unsigned(uint64_t value) override { return Add(value); }
  bool number_float(double value, const std::string&) override { return Add(value); }
  bool string(std::string& value) override { return Add(std::move(value)); }
  bool binary(binary_t&) override { return false; }
  bool key(std::string& name) override { return Add(std::move(name)); }
  bool start_array(size_t) override { return Open(); }
  bool start_object(size_t) override { return Open(); }
  bool end_array() override { return Add(Close()); }

  bool end_object() override {
    Json::array_t keys_and_values = Close();
    Json::object_t object;
    object.reserve(keys_and_values.size() / 2);
    std::map<std::string_view, Json*> members;
    for (size_t i = 0; i < keys_and_values.size(); i += 2) {
      const auto& name = keys_and_values[i].get_ref<const std::string&>();
      Json*& member = members[name];
      if (member == nullptr) member = &object.emplace_back(name, nullptr).second;
      *member = std::move(keys_and_values[i + 1]);
    }
    return Add(std::move(object));
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    // The message starts with the library's error id, and ends by quoting input of any length.
    std::string_view message = error.what();
    message = message.substr(0, message.find("; last read")).substr(message.find("] ") + 2, 200);
    Fail(ErrorCode::kInvalidArgument, "{} is not valid JSON: {}", source_, message);
  }

 private:
  bool Add(Json value) {
    if (++num_values_ > kMaxJsonValues) {
      Fail(ErrorCode::kInvalidArgument, "{} has more than {} values", source_, kMaxJsonValues);
    }
    values_.push_back(std::move(value));
    return true;
  }

  bool Open() {
    if (starts_.size() == kMaxJsonDepth) {
      Fail(ErrorCode::kInvalidArgument, "{} nests deeper than {} levels", source_, kMaxJsonDepth);
    }
    starts_.push_back(values_.size());
    return true;
  }

  Json::array_t Close() {
    Json::array_t contents(std::make_move_iterator(values_.begin() + starts_.back()),
                           std::make_move_iterator(values_.end()));
    values_.resize(starts_.back());
    starts_.pop_back();
    return contents;
  }

  std::string_view source_;
  Json::array_t values_;        // The contents of all open containers, outermost first.
  std::vector<size_t> starts_;  // Where each open container begins in values_.
  int num_values_ = 0;
};

constexpr size_t kEscapeSize = 6;  // \uXXXX
constexpr unsigned kHighSurrogates = 0xD800;
constexpr unsigned kLowSurrogates = 0xDC00;

bool IsEscapeIn(std::string_view text, size_t at, unsigned surrogates) {
  if (at + kEscapeSize > text.size() || text.substr(at, 2) != "\\u") return false;
  unsigned unit = 0;
  std::from_chars(text.data() + at + 2, text.data() + at + kEscapeSize, unit, 16);
  return (unit & 0xFC00) == surrogates;
}

// Some languages have no integers, and write 16 as 16.0.
bool IsIntegerIn(const Json& value, double min, double max) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number >= min && number <= max && number == std::floor(number);
}

std::string Describe(const Json* value) {
  constexpr size_t kLongestQuote = 60;
  if (value == nullptr) return "nothing";
  if (value->is_object()) return "an object";
  if (value->is_array()) return value->empty() ? "an empty list" : "a list";
  std::string text = Dump(*value);
  return text.size() <= kLongestQuote ? text : "a long string";
}

}  // namespace

std::string ReplaceLoneSurrogates(std::string text) {
  for (size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 2)) {
    const bool high = IsEscapeIn(text, at, kHighSurrogates);
    if (high && IsEscapeIn(text, at + kEscapeSize, kLowSurrogates)) {
      at += kEscapeSize;
    } else if (high || IsEscapeIn(text, at, kLowSurrogates)) {
      text.replace(at, kEscapeSize, "\\uFFFD");
    }
  }
  return text;
}

Json ParseClientJson(std::string_view text, std::string_view source) {
  JsonBuilder builder(source);
  Json::sax_parse(ReplaceLoneSurrogates(std::string(text)), &builder);
  return builder.TakeResult();
}

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

FieldError::FieldError(ErrorCode code, const std::string& path, std::string_view problem)
    : Error(code, fmt::format("{}: {}", path.empty() ? "the body" : path, problem)), path_(path) {}

Field::Field(const Json* value, std::string path)
    : value_(value != nullptr && value->is_null() ? nullptr : value), path_(std::move(path)) {}

bool Field::IsString() const { return *this && value_->is_string(); }
bool Field::IsArray() const { return *this && value_->is_array(); }
bool Field::IsObject() const { return *this && value_->is_object(); }

bool Field::IsBlank() const {
  return !*this || value_->empty() || json() == false || (IsString() && String().empty());
}

Field Field::operator[](std::string_view key) const {
  std::string path = path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key);
  if (!*this) return {nullptr, std::move(path)};
  if (!IsObject()) Expected("an object");
  const auto found = value_->find(std::string(key));
  return {found == value_->end() ? nullptr : &*found, std::move(path)};
}

Field Field::Required() const {
  if (!*this) Reject("this field is required");
  return *this;
}

Field Field::Front() const {
  return {IsArray() && !value_->empty() ? &value_->front() : nullptr, path_ + "[0]"};
}

std::vector<Field> Field::Items() const {
  std::vector<Field> items;
  if (!*this) return items;
  if (!IsArray()) Expected("a list");
  for (const Json& item : json()) {
    items.push_back({&item, fmt::format("{}[{}]", path_, items.size())});
  }
  return items;
}

std::vector<std::pair<std::string, Field>> Field::Members() const {
  std::vector<std::pair<std::string, Field>> members;
  if (!*this) return members;
  if (!IsObject()) Expected("an object");
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    members.emplace_back(key, Field(&value, fmt::format("{}.{}", path_, key.substr(0, 60))));
  }
  return members;
}

std::string Field::String() const {
  if (!*this) return "";
  if (!IsString()) Expected("a string");
  return value_->get<std::string>();
}

std::string Field::Keyword() const { return AsciiLower(String()); }

std::vector<int32_t> Field::TokenIds() const {
  std::vector<int32_t> ids;
  if (!*this) return ids;
  if (!IsArray()) Expected("a list of token ids");
  for (const Json& item : json()) {
    if (!IsIntegerIn(item, 0, kMaxInt)) {
      Field(&item, fmt::format("{}[{}]", path_, ids.size())).Expected("a token id");
    }
    ids.push_back(item.get<int32_t>());
  }
  return ids;
}

std::optional<bool> Field::Bool() const {
  if (!*this) return std::nullopt;
  if (!value_->is_boolean()) Expected("true or false");
  return value_->get<bool>();
}

std::optional<int> Field::Int(int min, int max) const {
  if (!*this) return std::nullopt;
  if (!IsIntegerIn(json(), min, max)) Expected(fmt::format("an integer from {} to {}", min, max));
  return value_->get<int>();
}

std::optional<uint64_t> Field::Bits() const {
  if (!*this) return std::nullopt;
  if (value_->is_number_integer()) return value_->get<uint64_t>();
  if (!IsIntegerIn(json(), -0x1p53, 0x1p53)) Expected("a 64-bit integer");
  return value_->get<int64_t>();
}

std::optional<double> Field::Number(double min, double max) const {
  if (!*this) return std::nullopt;
  if (!value_->is_number() || value_->get<double>() < min || value_->get<double>() > max) {
    Expected(fmt::format("a number from {} to {}", min, max));
  }
  return value_->get<double>();
}

void Field::Reject(std::string_view problem) const {
  throw FieldError(ErrorCode::kInvalidArgument, path_, problem);
}

void Field::Expected(std::string_view expectation) const {
  Reject(fmt::format("expected {}, found {}", expectation, Describe(value_)));
}

void Field::Unsupported(std::string_view explanation) const {
  throw FieldError(ErrorCode::kUnsupported, path_, explanation);
}

}  // namespace hadal
