#include "text/json_text.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <utility>

namespace hadal {
namespace {

using nlohmann::json;

// Writes each parsing event back as prompt JSON, and notes the members of a top-level object.
class Respeller final : public nlohmann::json_sax<json> {
 public:
  bool Parse(std::string_view input) {
    // The library would take a NUL for the end of the input.
    return input.find('\0') == std::string_view::npos && json::sax_parse(input, this);
  }

  std::string& text() { return text_; }
  std::vector<JsonMember>& members() { return members_; }

  bool null() override { return Scalar("null"); }
  bool boolean(bool value) override { return Scalar(value ? "true" : "false"); }
  bool number_integer(number_integer_t value) override { return Scalar(std::to_string(value)); }
  bool number_unsigned(number_unsigned_t value) override { return Scalar(std::to_string(value)); }

  bool number_float(number_float_t value, const string_t& spelling) override {
    // An integer too large for 64 bits arrives here, and keeps its digits.
    if (spelling.find_first_of(".eE") == std::string::npos) return Scalar(spelling);
    const std::string shortest = fmt::format("{}", value);
    return Scalar(shortest.find_first_of(".e") == std::string::npos ? shortest + ".0" : shortest);
  }

  bool string(string_t& value) override {
    Scalar(Quoted(value));
    if (AtMember()) {
      members_.back().value = std::move(value);
      members_.back().is_string = true;
    }
    return true;
  }

  bool key(string_t& name) override {
    Begin(Quoted(name) + ": ");
    if (depth_ == 1) {
      members_.push_back({.key = std::move(name)});
      member_start_ = text_.size();
    }
    return true;
  }

  bool start_object(size_t /*size*/) override { return Open("{"); }
  bool end_object() override { return Close("}"); }
  bool start_array(size_t /*size*/) override { return Open("["); }
  bool end_array() override { return Close("]"); }

  bool binary(binary_t& /*value*/) override { return false; }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const json::exception& /*error*/) override {
    return false;
  }

 private:
  static std::string Quoted(std::string_view value) { return '"' + EscapeJson(value) + '"'; }

  bool AtMember() const { return depth_ == 1 && !members_.empty(); }

  void Begin(std::string_view spelling) {
    if (std::exchange(after_value_, false)) text_ += ", ";
    text_ += spelling;
  }

  bool EndValue() {
    after_value_ = true;
    if (AtMember()) members_.back().value = text_.substr(member_start_);
    return true;
  }

  bool Scalar(std::string_view spelling) {
    Begin(spelling);
    return EndValue();
  }

  bool Open(std::string_view bracket) {
    Begin(bracket);
    ++depth_;
    return true;
  }

  bool Close(std::string_view bracket) {
    text_ += bracket;
    --depth_;
    return EndValue();
  }

  std::string text_;
  std::vector<JsonMember> members_;
  size_t member_start_ = 0;
  size_t depth_ = 0;
  bool after_value_ = false;
};

}  // namespace

std::optional<std::string> ToPromptJson(std::string_view text) {
  Respeller respeller;
  if (!respeller.Parse(text)) return std::nullopt;
  return std::move(respeller.text());
}

std::optional<std::vector<JsonMember>> SplitJsonObject(std::string_view text) {
  Respeller respeller;
  if (!respeller.Parse(text) || !respeller.text().starts_with('{')) return std::nullopt;
  return std::move(respeller.members());
}

std::optional<std::string> FindJsonMember(std::string_view text, std::string_view key) {
  auto members = SplitJsonObject(text);
  if (!members) return std::nullopt;
  for (JsonMember& member : *members) {
    if (member.key == key) return std::move(member.value);
  }
  return std::nullopt;
}

std::string EscapeJson(std::string_view text) {
  constexpr std::string_view kCharacters = "\"\\\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\bfnrt";
  std::string escaped;
  escaped.reserve(text.size());
  for (const char c : text) {
    if (const size_t index = kCharacters.find(c); index != std::string_view::npos) {
      escaped += {'\\', kLetters[index]};
    } else if (static_cast<uint8_t>(c) < 0x20) {
      escaped += fmt::format("\\u{:04x}", static_cast<int>(c));
    } else {
      escaped += c;
    }
  }
  return escaped;
}

}  // namespace hadal
