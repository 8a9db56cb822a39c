// The calls of V3 and R1, whose arguments are JSON in a code fence, and of V3.1, which has no
// fence.
#include <fmt/core.h>

#include <algorithm>

#include "text/json_text.h"
#include "text/reply/call_reader.h"
#include "text/reply/marked_text.h"
#include "text/scan.h"

namespace hadal {
namespace {

// What may stand before the arguments' opening brace, and after their closing one.
constexpr std::string_view kFenceOpening = " \t\r\n`json";
constexpr std::string_view kFenceClosing = " \t\r\n`";

class JsonCallReader final : public CallReader {
 public:
  JsonCallReader(CallSyntax syntax, std::span<const Tool> tools)
      : CallReader(tools), fenced_(syntax == CallSyntax::kFencedJson) {}

 private:
  Step ReadStep(std::string_view& text) override {
    if (in_call_) return ReadArguments(text);
    SkipAny(text, kAsciiSpace);
    if (text.starts_with(mark::kCallBegin)) return ReadName(text);
    if (ConsumePrefix(text, mark::kCallsBegin)) {
      NoteTag(true);
      return Step::kAdvanced;
    }
    const bool in_block = text.empty() || ConsumePrefix(text, mark::kCallsEnd);
    return in_block ? Step::kAdvanced : Step::kOutsideBlock;
  }

  Step ReadName(std::string_view& text) {
    NoteTag(false);
    const Step unfinished = text.size() < kMaxTagBytes ? Step::kNeedsMore : Step::kOutsideBlock;
    const std::string_view head = text.substr(0, kMaxTagBytes);
    std::string_view rest = head.substr(mark::kCallBegin.size());
    std::string_view name = Take(rest, rest.find(mark::kCallSeparator));
    if (!ConsumePrefix(rest, mark::kCallSeparator)) return unfinished;
    if (fenced_ && TrimSpace(name) == "function") {
      name = Take(rest, rest.find_first_of(std::string("\n`{").append(mark::kCallEnd)));
      if (rest.empty()) return unfinished;
    }
    name = TrimSpace(name);
    if (name.empty() || std::ranges::any_of(name, IsMark)) return Step::kOutsideBlock;
    BeginCall(name);
    text.remove_prefix(head.size() - rest.size());
    in_call_ = true;
    streaming_ = false;
    held_.clear();
    return Step::kAdvanced;
  }

  Step ReadArguments(std::string_view& text) {
    if (!streaming_ && held_.empty()) SkipAny(text, kFenceOpening);
    // Either of the last two also ends a call whose own end is missing.
    const std::string ends =
        std::string(mark::kCallEnd).append(mark::kCallBegin).append(mark::kCallsEnd);
    held_ += Unmark(Take(text, text.find_first_of(ends)));
    streaming_ = streaming_ || !MayBeWrapped();
    const size_t settled = held_.find_last_not_of(kFenceClosing) + 1;
    if (text.empty()) {
      if (streaming_) Release(held_.size() - settled > kMaxTagBytes ? held_.size() : settled);
      return Step::kNeedsMore;
    }
    ConsumePrefix(text, mark::kCallEnd);
    held_.resize(settled);
    AddArguments(streaming_ ? held_ : Unwrapped());
    EndCall();
    in_call_ = false;
    return Step::kAdvanced;
  }

  void Release(size_t size) {
    AddArguments(held_.substr(0, size));
    held_.erase(0, size);
  }

  // Whether the arguments so far begin, or could yet begin, with {"arguments".
  bool MayBeWrapped() const {
    std::string_view rest = held_;
    if (rest.empty()) return true;
    if (!ConsumePrefix(rest, "{")) return false;
    SkipAny(rest, kAsciiSpace);
    const std::string key = fmt::format("\"{}\"", kWrapperName);
    return rest.starts_with(key) ? MayUnwrap() : key.starts_with(rest);
  }

  std::string Unwrapped() const {
    if (held_.empty()) return "{}";
    const auto members = SplitJsonObject(held_);
    if (!members || members->size() != 1) return held_;
    const auto inner = ToPromptJson(members->front().value);
    return inner && inner->starts_with('{') ? *inner : held_;
  }

  bool fenced_;
  bool in_call_ = false;
  bool streaming_ = false;  // The arguments are known to need no unwrapping.
  std::string held_;        // Arguments not yet released.
};

}  // namespace

std::unique_ptr<CallReader> CreateJsonCallReader(CallSyntax syntax, std::span<const Tool> tools) {
  return std::make_unique<JsonCallReader>(syntax, tools);
}

}  // namespace hadal
