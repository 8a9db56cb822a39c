// The adapters, with a script in place of the model's output: the toy cannot call tools.
#include "server/routes/routes.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "server/choice_builder.h"
#include "server/testing/toy.h"

namespace hadal {
namespace {

using Reader = GenerationCall (*)(const Field&, const ServedModel&);

constexpr const char* kChatWithTool = R"({"reasoning_effort": "low",
    "messages": [{"role": "user", "content": "Go"}],
    "tools": [{"type": "function", "function": {"name": "run"}}]})";
constexpr const char* kMessagesWithTool = R"({"thinking": {"type": "adaptive"},
    "messages": [{"role": "user", "content": "Go"}],
    "tools": [{"name": "run"}, {"type": "web_search_20250305", "name": "web_search"}]})";

std::string Invoke(std::string_view name, std::string_view input) {
  return fmt::format(
      "<｜DSML｜invoke name=\"{}\">\n<｜DSML｜parameter name=\"input\" string=\"true\">{}"
      "</｜DSML｜parameter>\n</｜DSML｜invoke>\n",
      name, input);
}

std::string ReplyWithCalls(std::string_view invokes) {
  return fmt::format("Hm.</think>On it.\n\n<｜DSML｜tool_calls>\n{}</｜DSML｜tool_calls>", invokes);
}

// Plays the engine for one request.
class Script {
 public:
  Script(Reader read, const Json& body)
      : call_(read(Field(body), Toy())), builder_(call_.request, context_, choice_) {
    stream_ = call_.writer->Open({&choice_, 1});
  }

  // With kStop, an end token follows the text.
  ChoiceBuilder::Next Say(std::string_view text, FinishReason finish, size_t tokens_per_step = 1) {
    std::vector<int32_t> tokens = Toy().tokenizer().Encode(text);
    if (finish == FinishReason::kStop) tokens.push_back(*Toy().tokenizer().eos_token());
    auto next = ChoiceBuilder::Next::kContinue;
    for (size_t at = 0; next == ChoiceBuilder::Next::kContinue; at += tokens_per_step) {
      const size_t end = std::min(at + tokens_per_step, tokens.size());
      RequestEvent event = {.tokens = {tokens.begin() + at, tokens.begin() + end}};
      if (end == tokens.size()) event.finish_reason = finish;
      ChoiceUpdate update;
      next = builder_.Consume(std::move(event), update);
      stream_ += call_.writer->Update(choice_, update);
    }
    return next;
  }

  std::string NextPrompt() const { return Toy().tokenizer().Decode(builder_.NextRequest().prompt); }
  Json Whole() { return call_.writer->Whole({&choice_, 1}); }
  std::vector<Json> Events() { return ParseEvents(stream_ + call_.writer->Close({&choice_, 1})); }

 private:
  ChoiceBuilder::Context context_ = {&Toy().tokenizer(), Toy().encoder().EndOfThinkingToken(),
                                     kToyContext};
  GenerationCall call_;
  Choice choice_;
  ChoiceBuilder builder_;
  std::string stream_;
};

std::string PromptOf(Reader read, std::string_view body) {
  return Script(read, ParseForTest(body)).NextPrompt();
}

// The events' types, with repeats left out.
std::string Outline(const std::vector<Json>& events) {
  std::string outline;
  for (const Json& event : events) {
    std::string type = event.contains("delta") && event["delta"].contains("type")
                           ? event["delta"]["type"].get<std::string>()
                           : event["type"].get<std::string>();
    if (type.starts_with("response.")) type.erase(0, type.find('.') + 1);
    if (!outline.ends_with(type + " ")) outline += type + " ";
  }
  return outline;
}

TEST(RoutesTest, TheThreeProtocolsWriteOnePromptForAToolLoop) {
  const std::string chat = PromptOf(ReadChatCompletion, R"({"reasoning_effort": "low",
    "tools": [{"type": "function", "function": {"name": "f", "description": "d",
                                                "parameters": {"z": 1, "a": 2}}}],
    "messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "U"},
      {"role": "assistant", "content": "A", "reasoning": "R",
       "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{\"x\": 1}"}}]},
      {"role": "tool", "tool_call_id": "1", "content": "T"}]})");
  EXPECT_NE(chat.find(R"({"z": 1, "a": 2})"), std::string::npos);
  EXPECT_NE(chat.find("<think>R</think>A"), std::string::npos);
  EXPECT_EQ(chat, PromptOf(ReadMessage, R"({"output_config": {"effort": "low"},
    "system": [{"type": "text", "text": "x-anthropic-billing-header: 7"},
               {"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "f", "description": "d", "input_schema": {"z": 1, "a": 2}}],
    "messages": [{"role": "user", "content": "U"},
      {"role": "assistant", "content": [{"type": "thinking", "thinking": "R", "signature": ""},
        {"type": "text", "text": "A"},
        {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}]},
      {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1",
                                    "content": [{"type": "text", "text": "T"}]}]}]})"));
  EXPECT_EQ(chat, PromptOf(ReadResponse, R"({"reasoning": {"effort": "low"}, "instructions": "S",
    "tools": [{"type": "function", "name": "f", "description": "d", "parameters": {"z": 1, "a": 2}},
              {"type": "web_search"}],
    "input": [{"role": "user", "content": [{"type": "input_text", "text": "U"}]},
      {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "R"}]},
      {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]},
      {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{\"x\": 1}"},
      {"type": "function_call_output", "call_id": "1", "output": "T"}]})"));
}

TEST(RoutesTest, ChatStreamsTheSameCallsHoweverTokensAreGrouped) {
  for (const size_t tokens_per_step : {1, 3, 1000}) {
    Script script(ReadChatCompletion, ParseForTest(kChatWithTool));
    script.Say(ReplyWithCalls(Invoke("run", "make 2>&1") + Invoke("run", "ls")),
               FinishReason::kStop, tokens_per_step);
    std::vector<std::string> arguments;
    for (Json& event : script.Events()) {
      if (!event.is_object()) continue;
      for (Json& call : event["choices"][0]["delta"]["tool_calls"]) {
        if (call.contains("id")) arguments.emplace_back();
        arguments.at(call["index"]) += call["function"]["arguments"].get<std::string>();
      }
    }
    ASSERT_EQ(arguments.size(), 2);
    EXPECT_EQ(ParseForTest(arguments[0])["input"], "make 2>&1");
    Json choice = script.Whole()["choices"][0];
    EXPECT_EQ(choice["message"]["tool_calls"][1]["function"]["arguments"], arguments[1]);
    EXPECT_EQ(choice["finish_reason"], "tool_calls");
  }
}

TEST(RoutesTest, ACallThatIsCutOffIsReportedAsLength) {
  const std::string reply = ReplyWithCalls(Invoke("run", "half of it"));
  const std::string cut = reply.substr(0, reply.find(" of it"));
  Script chat(ReadChatCompletion, ParseForTest(kChatWithTool));
  chat.Say(cut, FinishReason::kLength);
  EXPECT_EQ(chat.Whole()["choices"][0]["finish_reason"], "length");
  Script messages(ReadMessage, ParseForTest(kMessagesWithTool));
  messages.Say(cut, FinishReason::kLength);
  EXPECT_EQ(messages.Whole()["stop_reason"], "max_tokens");
}

TEST(RoutesTest, AForcedCallIsOpenedAfterTheModelHasThought) {
  Json body = ParseForTest(kChatWithTool);
  body["tool_choice"] = ParseForTest(R"({"type": "function", "function": {"name": "run"}})");
  Script script(ReadChatCompletion, body);
  ASSERT_EQ(script.Say("Hm.</think>I would rather not.", FinishReason::kStop, 1000),
            ChoiceBuilder::Next::kRestart);
  const std::string prompt = script.NextPrompt();
  const std::string written = prompt.substr(prompt.rfind("Hm."));
  const std::string reply = "Hm.</think>\n\n<｜DSML｜tool_calls>\n" + Invoke("run", "ls");
  ASSERT_TRUE(reply.starts_with(written)) << written;
  script.Say(reply.substr(written.size()) + "</｜DSML｜tool_calls>", FinishReason::kStop);
  Json choice = script.Whole()["choices"][0];
  EXPECT_EQ(choice["message"]["content"], "");
  EXPECT_EQ(choice["message"]["tool_calls"][0]["function"]["name"], "run");
  EXPECT_EQ(choice["finish_reason"], "tool_calls");
}

TEST(RoutesTest, MessagesStreamsSignedThinkingTextAndToolUseAsBlocks) {
  Script script(ReadMessage, ParseForTest(kMessagesWithTool));
  script.Say(ReplyWithCalls(Invoke("run", "ls")), FinishReason::kStop);
  EXPECT_EQ(Outline(script.Events()),
            "message_start content_block_start thinking_delta signature_delta content_block_stop "
            "content_block_start text_delta content_block_stop "
            "content_block_start input_json_delta content_block_stop message_delta message_stop ");
  Json message = script.Whole();
  EXPECT_EQ(message["content"][2]["input"]["input"], "ls");
  EXPECT_EQ(message["stop_reason"], "tool_use");
}

TEST(RoutesTest, ResponsesGivesCallsBackInTheFormOfTheirTools) {
  Script script(ReadResponse, ParseForTest(R"({"input": "Go", "reasoning": {"effort": "low"},
    "tools": [{"type": "custom", "name": "apply_patch"},
      {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]}]})"));
  script.Say(ReplyWithCalls(Invoke("apply_patch", "+\"a\"\n") + Invoke("files__read", "b")),
             FinishReason::kStop);
  std::vector<Json> events = script.Events();
  EXPECT_EQ(
      Outline(events),
      "created in_progress output_item.added content_part.added reasoning_text.delta "
      "reasoning_text.done content_part.done output_item.done output_item.added "
      "content_part.added output_text.delta output_text.done content_part.done "
      "output_item.done output_item.added custom_tool_call_input.delta "
      "custom_tool_call_input.done output_item.done output_item.added "
      "function_call_arguments.delta function_call_arguments.done output_item.done completed ");
  EXPECT_EQ(events.back()["sequence_number"], events.size() - 1);
  Json& output = events.back()["response"]["output"];
  EXPECT_EQ(output[2]["input"], "+\"a\"\n");
  EXPECT_EQ(output[3]["name"], "read");
  EXPECT_EQ(output[3]["namespace"], "files");
}

TEST(RoutesTest, ADeveloperMessageWithToolsIsAUserTurnThatListsThem) {
  const std::string prompt = PromptOf(ReadChatCompletion, R"({"messages": [
      {"role": "developer", "content": "Find", "tools": [{"function": {"name": "search"}}]}]})");
  EXPECT_NE(prompt.find("search", prompt.find("<｜User｜>Find")), std::string::npos);
}

TEST(RoutesTest, ASuffixSelectsFillInTheMiddle) {
  EXPECT_TRUE(PromptOf(ReadCompletion, R"({"prompt": "a", "suffix": "b"})")
                  .ends_with("<｜fim▁begin｜>a<｜fim▁hole｜>b<｜fim▁end｜>"));
}

TEST(RequestJsonTest, KeepsOrderAndTheLastOfRepeatedKeys) {
  EXPECT_EQ(Dump(ParseForTest(R"({"b": 1, "a": [{}, []], "b": "\ud83e\udda9 \\ud83e \udda9"})")),
            R"({"b":"🦩 \\ud83e �","a":[{},[]]})");
}

}  // namespace
}  // namespace hadal
