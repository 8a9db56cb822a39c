// `hadal chat`: a conversation in the terminal. Answers go to standard output, and everything else
// to standard error, so that it also works in a pipe.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/ascii.h"
#include "base/file.h"
#include "cli/chat/chat_model.h"
#include "cli/chat/line_editor.h"
#include "cli/command.h"
#include "cli/spelling.h"

namespace hadal {
namespace {

constexpr const char* kChatHelp =
    "/clear         starts over\n"
    "/think on|off  sets whether the model thinks before it answers\n"
    "/help          shows this\n"
    "/exit          leaves, as Ctrl-D does\n"
    "Enter sends, and Alt-Enter begins another line. Pasted lines are one message.\n"
    "Up, Down and Ctrl-R find earlier messages. Ctrl-C stops a reply or drops the line.\n";

// A signal handler can reach nothing but a global.
std::atomic<bool> chat_interrupted = false;

void CatchInterrupts() {
  struct sigaction action{};  // Without SA_RESTART, so that it also ends a wait for a key.
  action.sa_handler = [](int) { chat_interrupted = true; };
  sigaction(SIGINT, &action, nullptr);
}

// Without control characters, a model's text cannot drive the terminal.
void PrintSafely(std::FILE* stream, std::string_view text) {
  std::string safe;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte >= 0x80 && byte < 0xa0 && safe.ends_with('\xc2')) {
      safe.pop_back();  // U+0080 to U+009F.
    } else if ((byte >= ' ' && byte != 0x7f) || c == '\n' || c == '\t') {
      safe += c;
    }
  }
  if (stream == stderr && isatty(STDERR_FILENO) != 0) safe = "\033[2m" + safe + "\033[0m";
  std::fputs(safe.c_str(), stream);
  std::fflush(stream);
}

Json FirstChatRequest(const Command& command) {
  const TerminalOptions& options = command.terminal;
  Json request = {{"messages", Json::array()}};
  if (!options.system.empty()) {
    request["messages"].push_back({{"role", "system"}, {"content", options.system}});
  }
  if (options.temperature) request["temperature"] = *options.temperature;
  if (options.top_p) request["top_p"] = *options.top_p;
  if (options.max_tokens) request["max_tokens"] = *options.max_tokens;
  // A server at a URL has not seen these flags.
  const ThinkingChoice& thinking = command.model.default_thinking;
  if (thinking.enabled) request["chat_template_kwargs"]["thinking"] = *thinking.enabled;
  if (thinking.effort) request["reasoning_effort"] = thinking.effort->value;
  for (const char* name : {"low", "high", "max"}) {
    if (thinking.effort && thinking.effort == ParseEffort(name)) request["reasoning_effort"] = name;
  }
  return request;
}

class TerminalChat {
 public:
  explicit TerminalChat(const Command& command)
      : model_(OpenChatModel(command)),
        request_(FirstChatRequest(command)),
        first_messages_(request_["messages"]) {}

  // A command or a message. False once the user leaves. Throws Error.
  bool Take(const std::string& line) {
    const std::string word = AsciiLower(line.substr(0, line.find_last_not_of(' ') + 1));
    if (word == "/exit" || word == "/quit") return false;
    if (word == "/clear") {
      request_["messages"] = first_messages_;
    } else if (word == "/think on" || word == "/think off") {
      request_["chat_template_kwargs"]["thinking"] = word == "/think on";
    } else if (word == "/help" || word == "/?") {
      PrintSafely(stderr, kChatHelp);
    } else if (word.starts_with('/') &&
               word.find_first_not_of("abcdefghijklmnopqrstuvwxyz", 1) == std::string::npos) {
      const std::string suggestion = SuggestName(word, {"/clear", "/think on", "/help", "/exit"});
      PrintSafely(stderr, fmt::format("{} is not a command{}\n", word,
                                      suggestion.empty() ? "; /help lists them" : suggestion));
    } else if (!word.empty()) {
      Send(line);
    }
    return true;
  }

  // A turn that fails or is stopped leaves the conversation as it was.
  void Send(const std::string& text) {
    using Clock = std::chrono::steady_clock;
    Json request = request_;
    request["messages"].push_back({{"role", "user"}, {"content", text}});
    std::string reasoning;
    std::string content;
    std::optional<Clock::time_point> first_text;
    const auto show = [&](PartKind kind, const std::string& piece) {
      if (piece.empty()) return;
      if (!first_text) first_text = Clock::now();
      const bool is_answer = kind == PartKind::kContent;
      if (is_answer && content.empty() && !reasoning.empty()) PrintSafely(stderr, "\n\n");
      (is_answer ? content : reasoning) += piece;
      PrintSafely(is_answer ? stdout : stderr, piece);
    };
    chat_interrupted = false;
    const ChatEnding ending =
        model_->Reply(request, {show, [] { return chat_interrupted.load(); }});
    if (chat_interrupted) return PrintSafely(stderr, "\n[stopped]\n");

    PrintSafely(stdout, "\n");
    if (ending.num_tokens && first_text) {
      const std::chrono::duration<double> elapsed = Clock::now() - *first_text;
      PrintSafely(stderr, fmt::format("[{} tokens, {:.1f} tokens/s{}]\n", *ending.num_tokens,
                                      static_cast<double>(*ending.num_tokens - 1) / elapsed.count(),
                                      ending.is_cut_off ? ", cut off" : ""));
    }
    Json reply = {{"role", "assistant"}, {"content", content}};
    if (!reasoning.empty()) reply["reasoning_content"] = reasoning;
    request["messages"].push_back(std::move(reply));
    request_ = std::move(request);
  }

 private:
  std::unique_ptr<ChatModel> model_;
  Json request_;
  Json first_messages_;
};

void ChatAtTerminal(TerminalChat& chat) {
  LineEditor editor(ChatHistoryFile());
  CatchInterrupts();
  PrintSafely(stderr, "/help lists the commands and keys, and Ctrl-D leaves.\n");
  while (const std::optional<std::string> line = editor.Read()) {
    try {
      if (!chat.Take(*line)) return;
    } catch (const Error& error) {
      const bool is_full = error.code() == ErrorCode::kContextOverflow;
      PrintSafely(stderr,
                  fmt::format("\n{}{}\n", error.what(), is_full ? " /clear starts over." : ""));
    }
  }
}

// Without its end, and without a byte order mark. Nothing at the end of input.
std::optional<std::string> ReadPipedLine() {
  std::string line;
  if (!std::getline(std::cin, line)) return std::nullopt;
  if (line.ends_with('\r')) line.pop_back();
  if (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
  return line;
}

}  // namespace

void RunChat(const Command& command) {
  TerminalChat chat(command);
  if (isatty(STDIN_FILENO) != 0) return ChatAtTerminal(chat);
  std::string message;
  while (const std::optional<std::string> line = ReadPipedLine()) {
    if (command.terminal.each_line) {
      if (!chat.Take(*line)) return;
    } else if (std::ssize(message.append(*line).append("\n")) > kMaxTextFileBytes) {
      Fail(ErrorCode::kInvalidArgument, "the input has more than {} bytes", kMaxTextFileBytes);
    }
  }
  message.erase(message.find_last_not_of('\n') + 1);
  chat.Take(message);
}

}  // namespace hadal
