#include "cli/chat/chat_model.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "bench/served/api_client.h"
#include "cli/local_call.h"
#include "server/generation_runner.h"

namespace hadal {
namespace {

constexpr std::string_view kChatPath = "/v1/chat/completions";
constexpr std::chrono::milliseconds kStopCheckInterval{50};

// Carries a reply from the runner's threads to the terminal's. It outlives a cancelled reply.
struct ChatMailbox {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<std::pair<PartKind, std::string>> texts;
  std::optional<ChatEnding> ending;
  std::optional<Error> error;
};

class MailboxListener : public GenerationListener {
 public:
  explicit MailboxListener(std::shared_ptr<ChatMailbox> mailbox) : mailbox_(std::move(mailbox)) {}

  void OnAccepted(std::span<const Choice> /*choices*/) override {}

  void OnUpdate(const Choice& choice, const ChoiceUpdate& update) override {
    const std::lock_guard lock(mailbox_->mutex);
    for (const PartDelta& delta : update.deltas) {
      mailbox_->texts.emplace_back(choice.parts[delta.part].kind, delta.text);
    }
    mailbox_->changed.notify_one();
  }

  void OnDone(std::span<const Choice> choices) override {
    const std::lock_guard lock(mailbox_->mutex);
    mailbox_->ending = {choices.front().usage.completion_tokens, choices.front().IsCutOff()};
    mailbox_->changed.notify_one();
  }

  void OnError(const std::exception& error) override {
    const auto* known = dynamic_cast<const Error*>(&error);
    const std::lock_guard lock(mailbox_->mutex);
    mailbox_->error.emplace(known != nullptr ? known->code() : ErrorCode::kInternal, error.what());
    mailbox_->changed.notify_one();
  }

 private:
  std::shared_ptr<ChatMailbox> mailbox_;
};

class LocalChatModel : public ChatModel {
 public:
  explicit LocalChatModel(const Command& command) : model_(FetchModel(command)), runner_(model_) {}

  ChatEnding Reply(const Json& request, const ChatReader& reader) override {
    GenerationRequest generation = ReadLocalCall(kChatPath, request, model_).request;
    generation.overflow = Overflow::kClamp;
    const auto mailbox = std::make_shared<ChatMailbox>();
    const std::function<void()> cancel =
        runner_.Start(std::move(generation), std::make_unique<MailboxListener>(mailbox));
    while (!reader.is_stopped()) {
      std::unique_lock lock(mailbox->mutex);
      mailbox->changed.wait_for(lock, kStopCheckInterval, [&] {
        return !mailbox->texts.empty() || mailbox->ending || mailbox->error;
      });
      if (mailbox->error) throw Error(*mailbox->error);
      const auto texts = std::exchange(mailbox->texts, {});
      const std::optional<ChatEnding> ending = mailbox->ending;
      lock.unlock();
      for (const auto& [kind, text] : texts) reader.on_text(kind, text);
      if (ending) return *ending;
    }
    cancel();
    return {};
  }

 private:
  ServedModel model_;
  GenerationRunner runner_;
};

class RemoteChatModel : public ChatModel {
 public:
  explicit RemoteChatModel(const Command& command)
      : client_(command.source.name, command.remote.api_key),
        name_(client_.FindModel(command.remote.model_name).id) {
    Log(LogLevel::kInfo, "talking to {}", name_);
  }

  ChatEnding Reply(const Json& request, const ChatReader& reader) override {
    nlohmann::json body = nlohmann::json::parse(Dump(request));
    body.update(
        {{"model", name_}, {"stream", true}, {"stream_options", {{"include_usage", true}}}});
    ChatEnding ending;
    const auto read_event = [&](const nlohmann::json& event) {
      const Json ordered = event;
      const Field fields(ordered);
      if (const auto count = fields["usage"]["completion_tokens"].Int(0))
        ending.num_tokens = *count;
      for (const Field& choice : fields["choices"].Items()) {
        const Field delta = choice["delta"];
        reader.on_text(PartKind::kReasoning,
                       delta["reasoning_content"].Or(delta["reasoning"]).String());
        reader.on_text(PartKind::kContent, delta["content"].String());
        if (const Field reason = choice["finish_reason"])
          ending.is_cut_off = reason.String() != "stop";
      }
      return !reader.is_stopped();
    };
    client_.Stream(kChatPath, body, {.on_event = read_event, .is_cancelled = reader.is_stopped});
    return ending;
  }

 private:
  ApiClient client_;
  std::string name_;
};

}  // namespace

std::unique_ptr<ChatModel> OpenChatModel(const Command& command) {
  if (IsHttpUrl(command.source.name)) return std::make_unique<RemoteChatModel>(command);
  return std::make_unique<LocalChatModel>(command);
}

}  // namespace hadal
