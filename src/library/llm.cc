// The public API is one more adapter. It takes the server's flags and request fields, so that both
// check their input by the same code.
#include <algorithm>
#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <nlohmann/json.hpp>
#include <utility>

#include "cli/command.h"
#include "hadal/hadal.h"
#include "server/generation_runner.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

// Keeps a batch of any size within the engine's queue.
class Admission {
 public:
  explicit Admission(int places) : free_(places) {}

  void Enter() {
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [this] { return free_ > 0; });
    --free_;
  }

  void Leave() {
    const std::scoped_lock lock(mutex_);
    ++free_;
    freed_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  int free_;
};

class ReplyListener : public GenerationListener {
 public:
  explicit ReplyListener(Admission& admission) : admission_(admission) {}

  std::future<Reply> Result() { return result_.get_future(); }

  void OnAccepted(std::span<const Choice>) override {}
  void OnUpdate(const Choice&, const ChoiceUpdate&) override {}

  void OnDone(std::span<const Choice> choices) override {
    const Choice& choice = choices.front();
    End({.finish =
             choice.stop == StopReason::kLength ? Reply::Finish::kLength : Reply::Finish::kStop,
         .text = choice.Text(PartKind::kContent),
         .reasoning = choice.Text(PartKind::kReasoning),
         .prompt_tokens = choice.usage.prompt_tokens,
         .completion_tokens = choice.usage.completion_tokens});
  }

  void OnError(const std::exception& error) override { End({.error = error.what()}); }

 private:
  void End(Reply reply) {
    admission_.Leave();
    result_.set_value(std::move(reply));
  }

  Admission& admission_;
  std::promise<Reply> result_;
};

ServedModelOptions ReadFlags(const std::string& model, std::vector<std::string> flags) {
  flags.insert(flags.begin(), {"serve", "--model-path", model});
  const std::optional<Command> command = ParseCommandLine(flags);
  if (!command) Fail(ErrorCode::kInvalidArgument, "the flags ask for help, not for a model");
  // Further ranks would be started as copies of the caller's program.
  if (command->model.engine.parallel.tp_size > 1) {
    Fail(ErrorCode::kUnsupported, "the library runs on one device; for --tp, use hadal serve");
  }
  SetLogLevel(command->log_level);
  return FetchModel(*command);
}

Json RequestFields(const GenerateOptions& options) {
  Json fields = {{"stop", options.stop}};
  if (options.max_tokens) fields["max_tokens"] = *options.max_tokens;
  if (options.temperature) fields["temperature"] = *options.temperature;
  if (options.top_p) fields["top_p"] = *options.top_p;
  if (options.seed) fields["seed"] = *options.seed;
  if (options.thinking) fields["thinking"]["type"] = *options.thinking ? "enabled" : "disabled";
  if (!options.json_schema.empty()) {
    fields["guided_json"] = ParseClientJson(options.json_schema, "json_schema");
  }
  return fields;
}

}  // namespace

class Llm::State {
 public:
  explicit State(const ServedModelOptions& options)
      : admission_(std::max(options.engine.max_queued_requests, 1)),
        model_(options),
        runner_(model_) {}

  // add_prompt(i, body) puts prompt i in a request, which `read` takes.
  std::vector<Reply> Generate(size_t count, const GenerateOptions& options,
                              const std::function<void(size_t, Json&)>& add_prompt,
                              GenerationCall (*read)(const Field&, const ServedModel&)) {
    std::vector<std::future<Reply>> results;
    for (size_t i = 0; i < count; ++i) {
      auto listener = std::make_unique<ReplyListener>(admission_);
      results.push_back(listener->Result());
      admission_.Enter();
      GenerationRequest request;
      try {
        Json body = RequestFields(options);
        add_prompt(i, body);
        request = read(Field(body), model_).request;
      } catch (const std::exception& error) {
        listener->OnError(error);
        continue;
      }
      runner_.Start(std::move(request), std::move(listener));
    }
    std::vector<Reply> replies;
    replies.reserve(count);
    for (std::future<Reply>& result : results) replies.push_back(result.get());
    return replies;
  }

 private:
  Admission admission_;
  ServedModel model_;
  GenerationRunner runner_;
};

Llm::Llm(const std::string& model, const std::vector<std::string>& flags)
    : state_(std::make_unique<State>(ReadFlags(model, flags))) {}

Llm::~Llm() = default;

std::vector<Reply> Llm::Chat(const std::vector<std::vector<ChatMessage>>& conversations,
                             const GenerateOptions& options) {
  const auto add_messages = [&](size_t i, Json& body) {
    for (const ChatMessage& message : conversations[i]) {
      body["messages"].push_back({{"role", message.role}, {"content", message.content}});
    }
  };
  return state_->Generate(conversations.size(), options, add_messages, ReadChatCompletion);
}

std::vector<Reply> Llm::Complete(const std::vector<std::string>& prompts,
                                 const GenerateOptions& options) {
  const auto add_prompt = [&](size_t i, Json& body) { body["prompt"] = prompts[i]; };
  return state_->Generate(prompts.size(), options, add_prompt, ReadCompletion);
}

}  // namespace hadal
