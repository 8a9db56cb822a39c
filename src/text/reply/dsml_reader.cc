// Calls from V3.2 on: an invoke tag for each call, around a parameter tag for each argument.
#include <fmt/core.h>

#include <optional>
#include <utility>

#include "text/json_text.h"
#include "text/markers.h"
#include "text/reply/call_reader.h"
#include "text/reply/marked_text.h"
#include "text/scan.h"

namespace hadal {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

struct Tag {
  bool closing = false;
  bool self_closing = false;
  bool has_mark = false;
  std::string_view name;
  std::string_view attributes;
  size_t size = 0;  // Of the whole tag.

  std::string_view Attribute(std::string_view wanted) const {
    for (std::string_view rest = attributes; !rest.empty();) {
      const std::string_view key = TrimSpace(Take(rest, rest.find('=')));
      Take(rest, rest.find('"'));
      ConsumePrefix(rest, "\"");
      const std::string_view value = Take(rest, rest.find('"'));
      ConsumePrefix(rest, "\"");
      if (key == wanted) return value;
    }
    return {};
  }
};

// `text` starts with "<". Nothing if it does not reach the tag's end.
std::optional<Tag> ParseTag(std::string_view text) {
  size_t end = 0;
  for (bool quoted = false; end < text.size() && (quoted || text[end] != '>'); ++end) {
    quoted ^= text[end] == '"';
  }
  if (end == text.size()) return std::nullopt;
  std::string_view inside = text.substr(1, end - 1);
  Tag tag{.self_closing = inside.ends_with('/'), .size = end + 1};
  tag.closing = ConsumePrefix(inside, "/");
  tag.has_mark = ConsumePrefix(inside, mark::kDsml);
  SkipAny(inside, kAsciiSpace);
  tag.name = Take(inside, inside.find_first_of(kAsciiSpace));
  tag.attributes = inside;
  return tag;
}

// Whether `text`, which starts with "<", is or could grow into a tag of the block. The outer tag
// is also known without its mark.
bool MayBeTag(std::string_view text) {
  text.remove_prefix(1);
  ConsumePrefix(text, "/");
  for (const std::string_view start :
       std::initializer_list<std::string_view>{mark::kDsml, "tool_calls>", "function_calls>"}) {
    if (text.starts_with(start) || start.starts_with(text)) return true;
  }
  return false;
}

class DsmlReader final : public CallReader {
 public:
  DsmlReader(CallSyntax syntax, std::span<const Tool> tools)
      : CallReader(tools),
        block_name_(marker::DsmlBlockName(syntax)),
        value_end_(std::string("</")
                       .append(mark::kDsml)
                       .append(marker::DsmlGap(syntax))
                       .append("parameter>")) {}

 private:
  struct Parameter {
    std::string name;
    bool is_string = false;
    bool streamed = false;  // Otherwise the value is collected, and written once it is whole.
    std::string value;
  };

  Step ReadStep(std::string_view& text) override {
    if (parameter_) return ReadValue(text);
    if (kAsciiSpace.find(text.front()) != kNotFound) {
      SkipAny(text, kAsciiSpace);
      return Step::kAdvanced;
    }
    if (text.front() == '<' && MayBeTag(text)) {
      const std::optional<Tag> tag = ParseTag(text.substr(0, kMaxTagBytes));
      if (!tag && text.size() < kMaxTagBytes) return Step::kNeedsMore;
      if (tag && Accept(*tag)) {
        text.remove_prefix(tag->size);
        return Step::kAdvanced;
      }
    }
    if (!in_call_) return Step::kOutsideBlock;
    text.remove_prefix(1);  // Stray text between parameters has no place in the arguments.
    return Step::kAdvanced;
  }

  bool Accept(const Tag& tag) {
    NoteTag(tag.has_mark && !tag.closing && tag.name == block_name_);
    if (tag.name == "parameter") {
      if (in_call_ && !tag.closing) BeginParameter(tag);
      return in_call_ || tag.has_mark;
    }
    // Any other tag also closes a call whose own closing tag is missing.
    if (in_call_) CloseCall();
    if (tag.name != "invoke" || tag.closing) return true;
    const std::string_view name = TrimSpace(tag.Attribute("name"));
    if (name.empty()) return false;
    BeginCall(name);
    in_call_ = true;
    num_parameters_ = 0;
    if (tag.self_closing) CloseCall();
    return true;
  }

  void BeginParameter(const Tag& tag) {
    if (wrapper_) WriteParameter(*std::exchange(wrapper_, std::nullopt));
    parameter_ = {.name = Unmark(tag.Attribute("name")),
                  .is_string = tag.Attribute("string") == "true"};
    parameter_->streamed = parameter_->is_string && !MayBeWrapper(*parameter_);
    if (parameter_->streamed) AddArguments(NextKey(*parameter_) + '"');
    if (tag.self_closing) EndParameter();
  }

  Step ReadValue(std::string_view& text) {
    // The value goes on up to the closing tag, or up to what could be the start of it.
    size_t end = text.find(value_end_);
    if (const size_t last = text.rfind('<'); end == kNotFound && last != kNotFound) {
      if (value_end_.starts_with(text.substr(last))) end = last;
    }
    const std::string piece = Unmark(Take(text, end));
    if (parameter_->streamed) {
      AddArguments(EscapeJson(piece));
    } else {
      parameter_->value += piece;
    }
    if (!ConsumePrefix(text, value_end_)) return Step::kNeedsMore;
    EndParameter();
    return Step::kAdvanced;
  }

  void EndParameter() {
    if (parameter_->streamed) {
      AddArguments("\"");
    } else if (MayBeWrapper(*parameter_)) {
      wrapper_ = std::move(parameter_);
    } else {
      WriteParameter(*parameter_);
    }
    parameter_.reset();
  }

  bool MayBeWrapper(const Parameter& parameter) const {
    return num_parameters_ == 0 && parameter.name == kWrapperName && MayUnwrap();
  }

  std::string NextKey(const Parameter& parameter) {
    return fmt::format("{}\"{}\": ", num_parameters_++ == 0 ? "{" : ", ",
                       EscapeJson(parameter.name));
  }

  // A value that claims to be JSON and is not becomes a string.
  void WriteParameter(const Parameter& parameter) {
    const auto json = parameter.is_string ? std::nullopt : ToPromptJson(parameter.value);
    AddArguments(NextKey(parameter) + (json ? *json : '"' + EscapeJson(parameter.value) + '"'));
  }

  void CloseCall() {
    const std::optional<Parameter> wrapper = std::exchange(wrapper_, std::nullopt);
    const auto wrapped = wrapper ? ToPromptJson(wrapper->value) : std::nullopt;
    if (wrapped && wrapped->starts_with('{')) {
      AddArguments(*wrapped);
    } else {
      if (wrapper) WriteParameter(*wrapper);
      AddArguments(num_parameters_ == 0 ? "{}" : "}");
    }
    EndCall();
    in_call_ = false;
  }

  std::string_view block_name_;
  std::string value_end_;
  bool in_call_ = false;
  int num_parameters_ = 0;              // Of this call, written so far.
  std::optional<Parameter> parameter_;  // The one whose value is being read.
  std::optional<Parameter> wrapper_;    // Unwrapped if no other parameter follows it.
};

}  // namespace

std::unique_ptr<CallReader> CreateDsmlReader(CallSyntax syntax, std::span<const Tool> tools) {
  return std::make_unique<DsmlReader>(syntax, tools);
}

}  // namespace hadal
