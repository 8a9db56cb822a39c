#include "server/testing/script.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/testing/toy.h"

namespace hadal {

GenerationCall ReadOwnResponse(const Field& body, const ServedModel& model) {
  return ReadResponse(body, model, {});
}

std::string Invoke(std::string_view name, std::string_view input) {
  return fmt::format(
      "<｜DSML｜invoke name=\"{}\">\n<｜DSML｜parameter name=\"input\" string=\"true\">{}"
      "</｜DSML｜parameter>\n</｜DSML｜invoke>\n",
      name, input);
}

std::string ReplyWithCalls(std::string_view invokes) {
  return fmt::format("Hm.</think>On it.\n\n<｜DSML｜tool_calls>\n{}</｜DSML｜tool_calls>", invokes);
}

Script::Script(Reader read, const Json& body)
    : context_{&Toy().tokenizer(), Toy().encoder().EndOfThinkingToken(), kToyContext},
      call_(read(Field(body), Toy())),
      builder_(call_.request, context_, choice_),
      stream_(call_.writer->Open({&choice_, 1})) {}

ChoiceBuilder::Next Script::Say(std::string_view text, FinishReason finish,
                                size_t tokens_per_step) {
  std::vector<int32_t> tokens = Toy().tokenizer().Encode(text);
  if (finish == FinishReason::kStop) tokens.push_back(*Toy().tokenizer().eos_token());
  auto next = ChoiceBuilder::Next::kContinue;
  for (size_t at = 0; next == ChoiceBuilder::Next::kContinue; at += tokens_per_step) {
    const size_t end = std::min(at + tokens_per_step, tokens.size());
    RequestEvent event = {.tokens = {tokens.begin() + at, tokens.begin() + end},
                          .cached_tokens = kScriptCachedTokens};
    if (end == tokens.size()) event.finish_reason = finish;
    ChoiceUpdate update;
    next = builder_.Consume(std::move(event), update);
    stream_ += call_.writer->Update(choice_, update);
  }
  return next;
}

std::string Script::NextPrompt() const {
  return Toy().tokenizer().Decode(builder_.NextRequest().prompt);
}

Json Script::Whole() { return call_.writer->Whole({&choice_, 1}); }

std::vector<Json> Script::Events() {
  return ParseEvents(stream_ + call_.writer->Close({&choice_, 1}));
}

std::string PromptOf(Reader read, std::string_view body) {
  return Script(read, ParseForTest(body)).NextPrompt();
}

}  // namespace hadal
