// Reads one block of tool calls from marked text, and gives each call's arguments as JSON.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat_format.h"
#include "text/conversation.h"

namespace hadal {

struct CallEvent {
  enum class Kind { kName, kArguments, kEnd };
  Kind kind;
  std::string text;  // Plain UTF-8.
};

class CallReader {
 public:
  enum class Status {
    kNeedsMore,
    kOutsideBlock,  // What is left of the text is not part of a block of calls.
  };

  // `tools` must outlive the reader.
  static std::unique_ptr<CallReader> Create(CallSyntax syntax, std::span<const Tool> tools);
  // The marked texts that a block may start with, whether or not it is well formed.
  static std::vector<std::string> Openers(CallSyntax syntax);

  virtual ~CallReader() = default;

  // Consumes as much of `text` as it can settle, and appends to events().
  Status Read(std::string_view& text);

  std::vector<CallEvent>& events() { return events_; }
  // The block began with exactly the tag that the format prescribes.
  bool well_opened() const { return well_opened_; }

 protected:
  enum class Step { kAdvanced, kNeedsMore, kOutsideBlock };

  // Longer than any real tag or name. It bounds how much is held back and scanned again.
  static constexpr size_t kMaxTagBytes = 512;
  // Models sometimes wrap the real parameters in one of this name.
  static constexpr std::string_view kWrapperName = "arguments";

  explicit CallReader(std::span<const Tool> tools) : tools_(tools) {}

  // `text` is not empty.
  virtual Step ReadStep(std::string_view& text) = 0;

  // Called for each tag outside a call; only the first counts.
  void NoteTag(bool is_block_opening);
  void BeginCall(std::string_view name);
  void AddArguments(std::string json);
  void EndCall();
  // The current call's tool is declared, and has no parameter called kWrapperName.
  bool MayUnwrap() const;

 private:
  std::span<const Tool> tools_;
  std::vector<CallEvent> events_;
  std::string name_;
  bool seen_tag_ = false;
  bool well_opened_ = false;
};

std::unique_ptr<CallReader> CreateDsmlReader(CallSyntax syntax, std::span<const Tool> tools);
std::unique_ptr<CallReader> CreateJsonCallReader(CallSyntax syntax, std::span<const Tool> tools);

}  // namespace hadal
