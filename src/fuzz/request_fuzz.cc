// Parts: a byte each for the route and the chat format; the body; the model's output. The request
// is read and checked as the server does it, and then answered with that output.
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "engine/validate.h"
#include "fuzz/input.h"
#include "server/choice_builder.h"
#include "server/routes/routes.h"

namespace hadal {
namespace {

GenerationCall ReadKeylessResponse(const Field& body, const ServedModel& model) {
  return ReadResponse(body, model, {});
}

constexpr std::array kGenerators = {ReadChatCompletion, ReadCompletion, ReadKeylessResponse,
                                    ReadMessage, ReadGenerate};
constexpr std::array kQueries = {CountMessageTokens, Tokenize, Detokenize};
constexpr int kContextLength = 2048;
constexpr size_t kMaxAnsweredChoices = 3;

const ServedModel& ModelWith(ChatFormat format) {
  static std::map<ChatFormat, ServedModel> models;
  // The engine never runs, so it is as small as it can be.
  const ServedModelOptions options = {.engine = {.model_path = "examples/toy-v4",
                                                 .backend = {.device = Device::kReference},
                                                 .load_format = LoadFormat::kDummy,
                                                 .num_layers = 1,
                                                 .context_length = kContextLength,
                                                 .max_total_tokens = 2 * kContextLength,
                                                 .max_running_requests = 1,
                                                 .chunked_prefill_size = 16,
                                                 .speculative_num_steps = 0,
                                                 .host_cache_bytes = 0},
                                      .chat = {.chat_format = std::string(TraitsOf(format).name)}};
  return models.try_emplace(format, options).first->second;
}

// What the engine would report if it drew `token`.
RequestEvent NextEvent(const Request& request, int32_t token, bool first) {
  const auto score = [&](int num_top) {
    return TokenScore{-1, std::vector<TokenLogprob>(num_top, {token, -1})};
  };
  RequestEvent event;
  if (first && request.prompt_logprobs) {
    event.prompt_scores.assign(request.prompt.size() - 1, score(*request.prompt_logprobs));
  }
  if (request.max_tokens == 0) {
    event.finish_reason = FinishReason::kLength;
    return event;
  }
  event.tokens = {token};
  if (request.logprobs) event.scores = {score(*request.logprobs)};
  if (std::ranges::count(request.stop_token_ids, token) > 0) {
    event.finish_reason = FinishReason::kStop;
  }
  return event;
}

void Generate(const GenerationCall& call, const ServedModel& model, ChoiceBuilder& builder,
              const Choice& choice, std::span<const int32_t> output) {
  const EngineInfo& info = model.engine().info();
  Request request = ValidateRequest(builder.NextRequest(), info);
  for (size_t i = 0; !choice.stop; ++i) {
    const bool last = i >= output.size();
    RequestEvent event = NextEvent(request, last ? info.eos_token_ids[0] : output[i], i == 0);
    if (last && !event.finish_reason) event.finish_reason = FinishReason::kLength;
    ChoiceUpdate update;
    if (builder.Consume(std::move(event), update) == ChoiceBuilder::Next::kRestart) {
      request = ValidateRequest(builder.NextRequest(), info);
    }
    if (call.stream) call.writer->Update(choice, update);
  }
}

void Answer(const GenerationCall& call, const ServedModel& model, std::string_view output) {
  const GenerationRequest& request = call.request;
  const ChoiceBuilder::Context context = {.tokenizer = &model.tokenizer(),
                                          .end_of_thinking = model.encoder().EndOfThinkingToken(),
                                          .context_length = kContextLength};
  std::vector<Choice> choices(request.prompts.size() * request.samples_per_prompt);
  HADAL_CHECK(!choices.empty());
  if (choices.size() > kMaxAnsweredChoices) return;
  std::vector<ChoiceBuilder> builders;
  for (int i = 0; i < std::ssize(choices); ++i) {
    choices[i] = {.index = i, .prompt_index = i / request.samples_per_prompt};
    ValidateRequest(builders.emplace_back(request, context, choices[i]).NextRequest(),
                    model.engine().info());
  }
  if (call.stream) call.writer->Open(choices);
  for (const Choice& choice : choices) {
    Generate(call, model, builders[choice.index], choice, model.tokenizer().Encode(output));
  }
  const std::string end =
      call.stream ? call.writer->Close(choices) : Dump(call.writer->Whole(choices));
  HADAL_CHECK(!end.empty());
}

}  // namespace

void Fuzz(FuzzInput input) {
  FuzzInput choices(input.Part());
  const size_t route = choices.Choose(kGenerators.size() + kQueries.size());
  const ServedModel& model =
      ModelWith(static_cast<ChatFormat>(choices.Choose(int(ChatFormat::kChatMl) + 1)));
  const Json body = ParseClientJson(input.Part(), "the body");
  if (route < kGenerators.size()) {
    Answer(kGenerators[route](Field(body), model), model, input.Rest());
  } else {
    Dump(kQueries[route - kGenerators.size()](Field(body), model));
  }
}

}  // namespace hadal
