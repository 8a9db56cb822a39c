// `hadal chat`: a conversation in the terminal. Answers go to standard output, and everything else
// to standard error, so that it also works in a pipe.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <future>
#include <iostream>
#include <utility>

#include "cli/command.h"
#include "server/generation_runner.h"

namespace hadal {
namespace {

// A signal handler can reach nothing but a global.
std::atomic<bool> interrupted = false;

// Without control characters, a model's text cannot drive the terminal.
void Print(std::FILE* stream, std::string text) {
  std::erase_if(text, [](unsigned char c) { return c < ' ' && c != '\n' && c != '\t'; });
  if (stream == stderr && isatty(STDERR_FILENO) != 0) text = "\033[2m" + text + "\033[0m";
  std::fputs(text.c_str(), stream);
  std::fflush(stream);
}

class TerminalListener : public GenerationListener {
 public:
  std::future<Message> Result() { return result_.get_future(); }

  void OnAccepted(std::span<const Choice>) override {}

  void OnUpdate(const Choice& choice, const ChoiceUpdate& update) override {
    if (update.first) first_token_ = std::chrono::steady_clock::now();
    for (const PartDelta& delta : update.deltas) {
      if (delta.opens && delta.part > 0) Print(stderr, "\n\n");
      Print(choice.parts[delta.part].kind == PartKind::kContent ? stdout : stderr, delta.text);
    }
  }

  void OnDone(std::span<const Choice> choices) override {
    const Choice& choice = choices.front();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - first_token_;
    Print(stdout, "\n");
    Print(stderr, fmt::format("[{} tokens, {:.1f} tokens/s{}]\n", choice.tokens.size(),
                              (std::ssize(choice.tokens) - 1) / elapsed.count(),
                              choice.stop == StopReason::kLength ? ", cut off" : ""));
    Message message = {.role = Role::kAssistant};
    for (const Part& part : choice.parts) AppendPart(part, message);
    result_.set_value(std::move(message));
  }

  void OnError(const std::exception& error) override {
    const auto* known = dynamic_cast<const Error*>(&error);
    result_.set_exception(std::make_exception_ptr(
        known != nullptr ? *known : Error(ErrorCode::kInternal, error.what())));
  }

 private:
  std::promise<Message> result_;
  std::chrono::steady_clock::time_point first_token_;
};

GenerationRequest MakeRequest(const Conversation& conversation, const ServedModel& model,
                              const TerminalOptions& options) {
  SamplingParams sampling = model.defaults().sampling;
  sampling.temperature = options.temperature.value_or(sampling.temperature);
  const int max_tokens = options.max_tokens.value_or(model.engine().info().context_length);
  return {.prompts = {model.encoder().Encode(conversation)},
          .settings = {.sampling = sampling, .max_tokens = max_tokens},
          .overflow = Overflow::kClamp};
}

// Nothing if the user pressed Ctrl-C.
std::optional<Message> StreamReply(GenerationRunner& runner, GenerationRequest request) {
  auto listener = std::make_unique<TerminalListener>();
  std::future<Message> result = listener->Result();
  interrupted = false;
  std::signal(SIGINT, [](int) { interrupted = true; });
  const std::function<void()> cancel = runner.Start(std::move(request), std::move(listener));
  while (result.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
    if (interrupted) cancel();
  }
  std::signal(SIGINT, SIG_DFL);
  if (!interrupted) return result.get();
  Print(stderr, "\n[stopped]\n");
  return std::nullopt;
}

}  // namespace

void RunChat(const Command& command) {
  ServedModel model(FetchModel(command));
  GenerationRunner runner(model);
  Conversation start;
  model.ApplyThinking({}, start);
  if (!command.terminal.system.empty()) {
    start.messages.push_back({.role = Role::kSystem, .content = command.terminal.system});
  }

  const bool interactive = isatty(STDIN_FILENO) != 0;
  if (interactive) Print(stderr, "Ctrl-C stops a reply, /clear starts over, /exit leaves.\n");
  Conversation history = start;
  while (true) {
    if (interactive) std::fputs("> ", stderr);
    std::string line;
    if (!std::getline(std::cin, line)) return;
    if (line.ends_with('\r')) line.pop_back();
    if (line == "/exit") return;
    if (line == "/clear") history = start;
    if (line == "/clear" || line.empty()) continue;

    // A turn that fails or is stopped leaves the history as it was.
    Conversation conversation = history;
    conversation.messages.push_back({.role = Role::kUser, .content = line});
    try {
      if (std::optional<Message> reply =
              StreamReply(runner, MakeRequest(conversation, model, command.terminal))) {
        history = std::move(conversation);
        history.messages.push_back(std::move(*reply));
      }
    } catch (const Error& error) {
      if (!interactive || error.code() != ErrorCode::kContextOverflow) throw;
      Print(stderr, fmt::format("{} /clear starts over.\n", error.what()));
    }
  }
}

}  // namespace hadal
