// Writes conversations in the format that a checkpoint was trained on. A PromptEncoder never
// changes once it is loaded, so any number of threads may share one. It borrows the tokenizer.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat_format.h"
#include "text/conversation.h"
#include "text/fixed_texts.h"
#include "text/output_parser.h"
#include "text/tokenizer.h"

namespace hadal {

// Each field is the flag of the same name, and is empty when the flag was not given.
struct ChatOptions {
  std::string chat_format;
  std::filesystem::path chat_template;
  std::filesystem::path tool_instructions;
};

struct Prompt {
  std::vector<int32_t> tokens;
  ReplySyntax reply;  // For the OutputParser.
  // Set when a call is forced and the model thinks first. Generate up to EndOfThinkingToken(),
  // append these to the sequence, push them into the parser as if sampled, and go on generating.
  // Without thinking, the opening of a forced call is already part of `tokens` and `reply`.
  std::vector<int32_t> tokens_after_thinking;
  std::vector<ImageSpan> images;
};

class PromptEncoder {
 public:
  // Chooses the format from the options and the checkpoint. An unrecognised format is not an
  // error here, since completions can still be served; Encode then throws and names the flag.
  static PromptEncoder Load(const std::filesystem::path& model, const Tokenizer& tokenizer,
                            const ChatOptions& options = {});

  PromptEncoder(const Tokenizer& tokenizer, std::optional<ChatFormat> format, FixedTexts texts);

  // Spellings of control tokens inside the conversation stay text. Throws kInvalidArgument or
  // kUnsupported for a conversation that the format cannot express.
  Prompt Encode(const Conversation& conversation) const;

  std::optional<ChatFormat> format() const { return format_; }
  ThinkingSupport thinking_support() const;
  // </think>, if the format has thinking and the vocabulary has the token.
  std::optional<int32_t> EndOfThinkingToken() const;
  // One line for the start-up log: the format, and where its tool and effort texts came from.
  std::string Describe() const;

 private:
  const Tokenizer* tokenizer_;
  std::optional<ChatFormat> format_;
  FixedTexts texts_;
};

// A fill-in-the-middle prompt, whose output is the text between `prefix` and `suffix`.
// Throws kUnsupported if the vocabulary has no tokens for it.
std::vector<int32_t> EncodeFillInMiddle(const Tokenizer& tokenizer, std::string_view prefix,
                                        std::string_view suffix);

}  // namespace hadal
