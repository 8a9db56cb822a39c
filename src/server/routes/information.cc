// The routes that generate nothing: the tokenizer, and what routers and benchmarks ask of a server.
#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/metadata.h"
#include "server/routes/image_reader.h"
#include "server/routes/openai.h"
#include "server/routes/request_fields.h"
#include "server/routes/routes.h"

namespace hadal {

Json Tokenize(const Field& body, const ServedModel& model) {
  GenerationRequest request;
  if (body["messages"]) {
    request.prompts.push_back(model.encoder().Encode(ReadChatConversation(body, model)));
  } else {
    ReadRawPrompts(body["prompt"], body["add_special_tokens"], model, request);
  }
  Json tokens = Json::array();
  Json counts = Json::array();
  for (const Prompt& prompt : request.prompts) {
    tokens.push_back(prompt.tokens);
    counts.push_back(prompt.tokens.size());
  }
  const bool batch = !body["messages"] && IsPromptBatch(body["prompt"]);
  return {{"count", batch ? counts : counts.front()},
          {"max_model_len", model.engine().info().context_length},
          {"tokens", std::move(batch ? tokens : tokens.front())}};
}

Json Detokenize(const Field& body, const ServedModel& model) {
  const std::vector<int32_t> tokens = body["tokens"].Required().TokenIds();
  const int vocab_size = model.engine().info().vocab_size;
  constexpr size_t kMaxTextBytes = size_t{16} << 20;
  size_t text_bytes = 0;
  for (const int32_t token : tokens) {
    if (token >= vocab_size) {
      body["tokens"].Reject(fmt::format("{} is outside the vocabulary of {}", token, vocab_size));
    }
    text_bytes += model.tokenizer().TokenBytes(token).size();
    if (text_bytes > kMaxTextBytes) {
      body["tokens"].Reject(fmt::format("their text is over {} bytes", kMaxTextBytes));
    }
  }
  const bool skip_special = body["skip_special_tokens"].Bool().value_or(false);
  const std::string text =
      model.tokenizer().Decode(tokens, skip_special ? SpecialTokens::kSkip : SpecialTokens::kKeep);
  // vLLM's name, and SGLang's.
  return {{"prompt", text}, {"text", text}};
}

// The part of a tokenizer's configuration that vLLM's route of this name gives to lm-eval.
Json TokenizerInfo(const ServedModel& model) {
  const Tokenizer& tokenizer = model.tokenizer();
  const auto spell = [&](std::optional<int32_t> token) {
    return token ? Json(tokenizer.Decode({&*token, 1})) : Json();
  };
  const std::span<const int32_t> ends = tokenizer.end_tokens();
  const std::optional<int32_t> eos =
      tokenizer.eos_token() || ends.empty() ? tokenizer.eos_token() : ends.front();
  Json info = {{"tokenizer_class", "PreTrainedTokenizerFast"},
               {"bos_token", spell(tokenizer.bos_token())},
               {"eos_token", spell(eos)},
               {"pad_token", spell(eos)},
               {"add_bos_token", !tokenizer.EncodeWithBos("").empty()},
               {"model_max_length", model.engine().info().context_length},
               {"chat_template", nullptr}};
  const nlohmann::json config = ModelMetadata(model.path()).JsonIfAny(kTokenizerConfigFile);
  if (config.contains("chat_template")) info["chat_template"] = config["chat_template"];
  return info;
}

Json DescribeModel(const ServedModel& model) {
  Json entry = {{"id", model.name()},
                {"object", "model"},
                {"created", model.loaded_at()},
                {"owned_by", "hadal"},
                {"max_model_len", model.engine().info().context_length}};
  if (SeesImages(model)) entry["input_modalities"] = Json::array({"text", "image"});
  return entry;
}

Json ListModels(const ServedModel& model) {
  return {{"object", "list"}, {"data", Json::array({DescribeModel(model)})}};
}

Json FlushCache(ServedModel& model) {
  model.engine().FlushCache();
  return {{"success", true}};
}

Json Version(const ServedModel& /*model*/) { return {{"version", HADAL_VERSION}}; }

Json ModelInfo(const ServedModel& model) {
  return {{"model_path", model.path().string()},
          {"tokenizer_path", model.path().string()},
          {"served_model_name", model.name()},
          {"model_type", model.engine().info().model_type},
          {"is_generation", true}};
}

Json ServerInfo(const ServedModel& model) {
  const EngineInfo& info = model.engine().info();
  const EngineStats stats = model.engine().Stats();
  Json state = Json::object();
  // SGLang counts the token that every step yields along with the accepted drafts.
  if (stats.drafts > 0) {
    state["avg_spec_accept_length"] = 1 + static_cast<double>(stats.accepted_tokens) / stats.drafts;
  }
  Json reply = ModelInfo(model);
  reply.update({{"version", HADAL_VERSION},
                {"device", info.device},
                {"context_length", info.context_length},
                {"max_total_num_tokens", info.num_pages * info.page_tokens},
                {"max_running_requests", info.max_running_requests},
                {"page_size", info.page_tokens},
                {"speculative_num_steps", info.max_draft_tokens},
                {"tp_size", info.tp_size},
                {"dp_size", info.dp_size},
                {"disaggregation_mode", NameOf(info.disaggregation_mode)},
                {"simulations", info.simulations},
                {"internal_states", Json::array({state})}});
  return reply;
}

Json LoadList(const ServedModel& model) {
  const EngineStats stats = model.engine().Stats();
  const Json rank = {{"dp_rank", 0},
                     {"num_reqs", stats.num_running + stats.num_waiting},
                     {"num_running_reqs", stats.num_running},
                     {"num_waiting_reqs", stats.num_waiting},
                     {"num_tokens", stats.used_pages * model.engine().info().page_tokens}};
  return Json::array({rank});
}

Json Loads(const ServedModel& model) { return {{"loads", LoadList(model)}}; }

}  // namespace hadal
