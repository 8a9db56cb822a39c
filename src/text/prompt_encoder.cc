#include "text/prompt_encoder.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "base/error.h"
#include "checkpoint/metadata.h"
#include "text/markers.h"
#include "text/prompt/call_writer.h"
#include "text/prompt/format_choice.h"
#include "text/prompt/prompt_text.h"
#include "text/prompt/turns.h"

namespace hadal {
namespace {

bool ForcesCall(const Conversation& conversation) {
  return conversation.tool_choice == ToolChoice::kRequired ||
         conversation.tool_choice == ToolChoice::kNamed;
}

bool ShowsTools(const Conversation& conversation) {
  return !conversation.tools.empty() && conversation.tool_choice != ToolChoice::kNone;
}

std::vector<Tool> CallableTools(const Conversation& conversation) {
  std::vector<Tool> tools;
  if (!ShowsTools(conversation)) return tools;
  std::ranges::copy_if(conversation.tools, std::back_inserter(tools), &Tool::callable);
  return tools;
}

// `tools` are those that may be called.
void CheckTools(const Conversation& conversation, std::span<const Tool> tools,
                const ChatFormatTraits& traits) {
  const bool used = std::ranges::any_of(conversation.messages, [](const Message& message) {
    return message.role == Role::kTool || !message.tool_calls.empty();
  });
  if (traits.calls == CallSyntax::kNone && (ShowsTools(conversation) || used)) {
    Fail(ErrorCode::kUnsupported, "this model's chat format ({}) has no tool calls", traits.name);
  }
  if (ForcesCall(conversation) && tools.empty()) {
    Fail(ErrorCode::kInvalidArgument, "tool_choice asks for a call, but there are no tools");
  }
  if (conversation.tool_choice == ToolChoice::kNamed &&
      std::ranges::count(tools, conversation.named_tool, &Tool::name) == 0) {
    Fail(ErrorCode::kInvalidArgument, "tool_choice names \"{}\", which is not among the tools",
         conversation.named_tool);
  }
}

void CheckTask(const Message& message, ChatFormat format) {
  if (message.task.empty()) return;
  if (!IsV4OrLater(format)) {
    Fail(ErrorCode::kUnsupported, "only V4's and V4.1's chat formats have tasks on messages");
  }
  constexpr std::array<std::string_view, 5> kUserTasks = {"action", "query", "authority", "domain",
                                                          "read_url"};
  if (message.role == Role::kUser && std::ranges::count(kUserTasks, message.task) > 0) return;
  if (message.role == Role::kAssistant && message.task == "title") return;
  Fail(ErrorCode::kInvalidArgument,
       "unknown task \"{:.40}\"; expected action, query, authority, domain or read_url on a user "
       "message, or title on an assistant message",
       message.task);
}

void CheckMessages(const Conversation& conversation, ChatFormat format) {
  for (const Message& message : conversation.messages) CheckTask(message, format);
  if (conversation.messages.empty()) {
    Fail(ErrorCode::kInvalidArgument, "a conversation needs at least one message");
  }
  const Message& last = conversation.messages.back();
  if (conversation.continue_final_message &&
      (last.role != Role::kAssistant || !last.tool_calls.empty())) {
    Fail(ErrorCode::kInvalidArgument,
         "only a final assistant message without tool calls can be continued");
  }
}

PromptPlan Plan(const Conversation& conversation, const ChatFormatTraits& traits,
                const FixedTexts& texts) {
  const std::span<const Message> messages = conversation.messages;
  const bool continues = conversation.continue_final_message;
  return {
      .format = traits.format,
      .conversation = conversation,
      .texts = texts,
      .history = messages.first(messages.size() - (continues ? 1 : 0)),
      .continued = continues ? &messages.back() : nullptr,
      .shows_tools = ShowsTools(conversation),
      .thinking = traits.thinking == ThinkingSupport::kAlways ||
                  (traits.thinking == ThinkingSupport::kSwitch && conversation.thinking),
  };
}

// A format that the vocabulary cannot spell would give nonsense with no error.
void CheckVocabulary(const Tokenizer& tokenizer, ChatFormat format) {
  const std::string_view needed = format == ChatFormat::kChatMl ? marker::kChatMlBegin
                                  : format == ChatFormat::kV2   ? marker::kBos
                                  : format == ChatFormat::kV41  ? marker::kSystem
                                                                : marker::kAssistant;
  if (!tokenizer.FindAddedToken(needed)) {
    Fail(ErrorCode::kUnsupported,
         "the {} chat format needs the token {}, which the tokenizer lacks; name another format "
         "with --chat-format",
         TraitsOf(format).name, needed);
  }
}

}  // namespace

PromptEncoder PromptEncoder::Load(const std::filesystem::path& model, const Tokenizer& tokenizer,
                                  const ChatOptions& options) {
  const ModelMetadata metadata(model);
  FormatChoice choice = ChooseChatFormat(metadata, options);
  if (!choice.format) return {tokenizer, std::nullopt, {}};
  if (!options.chat_format.empty() || !options.chat_template.empty()) {
    CheckVocabulary(tokenizer, *choice.format);
  }
  FixedTexts texts =
      LoadFixedTexts(*choice.format, metadata, choice.jinja, options.tool_instructions);
  texts.default_system = std::move(choice.default_system);
  return {tokenizer, choice.format, std::move(texts)};
}

PromptEncoder::PromptEncoder(const Tokenizer& tokenizer, std::optional<ChatFormat> format,
                             FixedTexts texts)
    : tokenizer_(&tokenizer), format_(format), texts_(std::move(texts)) {}

Prompt PromptEncoder::Encode(const Conversation& conversation) const {
  if (!format_) {
    Fail(ErrorCode::kUnsupported,
         "this checkpoint's chat format was not recognised; start Hadal with --chat-format, or "
         "send a plain completion");
  }
  const ChatFormatTraits& traits = TraitsOf(*format_);
  CheckVocabulary(*tokenizer_, *format_);
  CheckMessages(conversation, *format_);
  Prompt prompt = {.reply = {.tools = CallableTools(conversation)}};
  CheckTools(conversation, prompt.reply.tools, traits);
  const PromptPlan plan = Plan(conversation, traits, texts_);

  PromptText text;
  const bool labelled = format_ == ChatFormat::kV2 || format_ == ChatFormat::kChatMl;
  prompt.reply.start = labelled ? WriteLabelledTurns(plan, text) : WriteMarkedTurns(plan, text);
  (prompt.reply.tools.empty() ? prompt.reply.unwanted_calls : prompt.reply.calls) = traits.calls;
  if (ForcesCall(conversation)) {
    const bool named = conversation.tool_choice == ToolChoice::kNamed;
    const std::string name = named ? conversation.named_tool : "";
    prompt.reply.choice = conversation.tool_choice;
    prompt.reply.named_tool = name;
    PromptText opening;
    WriteForcedCall(traits.calls, name, opening);
    if (prompt.reply.start == ReplyStart::kReasoning) {
      prompt.tokens_after_thinking = opening.Tokenize(*tokenizer_);
    } else {
      prompt.reply.opening = opening.Tokenize(*tokenizer_);
      WriteForcedCall(traits.calls, name, text);
    }
  }
  prompt.tokens = text.Tokenize(*tokenizer_, conversation, prompt.images);
  return prompt;
}

ThinkingSupport PromptEncoder::thinking_support() const {
  return format_ ? TraitsOf(*format_).thinking : ThinkingSupport::kNever;
}

std::optional<int32_t> PromptEncoder::EndOfThinkingToken() const {
  if (thinking_support() == ThinkingSupport::kNever) return std::nullopt;
  return tokenizer_->FindAddedToken(marker::kThinkEnd);
}

std::string PromptEncoder::Describe() const {
  if (!format_) return "no chat format recognised: completions only, unless --chat-format is given";
  std::string line = fmt::format("chat format {}", TraitsOf(*format_).name);
  if (!texts_.tool_source.empty()) line += "; tool instructions: " + texts_.tool_source;
  if (!texts_.effort_source.empty()) line += "; effort texts: " + texts_.effort_source;
  return line;
}

std::vector<int32_t> EncodeFillInMiddle(const Tokenizer& tokenizer, std::string_view prefix,
                                        std::string_view suffix) {
  for (const std::string_view needed : {marker::kFimBegin, marker::kFimHole, marker::kFimEnd}) {
    if (!tokenizer.FindAddedToken(needed)) {
      Fail(ErrorCode::kUnsupported,
           "this model cannot complete before a suffix: its vocabulary has no {}", needed);
    }
  }
  PromptText text;
  if (tokenizer.FindAddedToken(marker::kBos)) text.Markup(marker::kBos);
  text.Markup(marker::kFimBegin).Text(prefix).Markup(marker::kFimHole);
  return text.Text(suffix).Markup(marker::kFimEnd).Tokenize(tokenizer);
}

}  // namespace hadal
