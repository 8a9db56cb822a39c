// The public API is one more adapter. It takes the server's flags and request fields, so that both
// check their input by the same code.
#include <functional>
#include <nlohmann/json.hpp>
#include <utility>

#include "hadal/hadal.h"
#include "library/offline_model.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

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

Reply ReplyOf(const PromptBatch::Result& result) {
  if (result.error) return {.error = result.error->what()};
  const Choice& choice = result.choices.front();
  return {
      .finish = choice.stop == StopReason::kLength ? Reply::Finish::kLength : Reply::Finish::kStop,
      .text = choice.Text(PartKind::kContent),
      .reasoning = choice.Text(PartKind::kReasoning),
      .prompt_tokens = choice.usage.prompt_tokens,
      .completion_tokens = choice.usage.completion_tokens};
}

}  // namespace

class Llm::State {
 public:
  explicit State(const Command& command) : model_(command) {}

  // add_prompt(i, body) puts prompt i in a request, which `read` takes.
  std::vector<Reply> Generate(size_t count, const GenerateOptions& options,
                              const std::function<void(size_t, Json&)>& add_prompt,
                              GenerationCall (*read)(const Field&, const ServedModel&)) {
    std::vector<Reply> replies(count);
    std::vector<Reply*> added;
    PromptBatch batch(model_);
    for (size_t i = 0; i < count; ++i) {
      try {
        Json body = RequestFields(options);
        add_prompt(i, body);
        batch.Add(read(Field(body), model_.served()).request);
        added.push_back(&replies[i]);
      } catch (const std::exception& error) {
        replies[i].error = error.what();
      }
    }
    for (size_t left = added.size(); left > 0;) {
      if (const std::optional<PromptBatch::Result> result = batch.Next(std::chrono::hours(1))) {
        *added[result->index] = ReplyOf(*result);
        --left;
      }
    }
    return replies;
  }

 private:
  OfflineModel model_;
};

Llm::Llm(const std::string& model, const std::vector<std::string>& flags)
    : state_(std::make_unique<State>(ReadServeFlags(model, flags))) {}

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
