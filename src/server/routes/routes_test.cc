#include "server/routes/routes.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "base/testing/errors.h"
#include "server/testing/script.h"
#include "server/testing/toy.h"
#include "text/scan.h"

namespace hadal {
namespace {

constexpr const char* kChatWithTool = R"({"reasoning_effort": "low",
    "messages": [{"role": "user", "content": "Go"}],
    "tools": [{"type": "function", "function": {"name": "run"}}]})";
constexpr const char* kMessagesWithTool = R"({"thinking": {"type": "adaptive"},
    "messages": [{"role": "user", "content": "Go"}],
    "tools": [{"name": "run"}, {"type": "web_search_20250305", "name": "web_search"}]})";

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
  EXPECT_EQ(chat, PromptOf(ReadOwnResponse, R"({"reasoning": {"effort": "low"}, "instructions": "S",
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
  Script script(ReadOwnResponse, ParseForTest(R"({"input": "Go", "reasoning": {"effort": "low"},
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

TEST(RoutesTest, ResponsesGivesBuiltInToolsTheirOwnItems) {
  Script script(ReadOwnResponse, ParseForTest(R"({"input": "Go", "reasoning": {"effort": "low"},
    "tools": [{"type": "tool_search", "execution": "client"}, {"type": "apply_patch"}]})"));
  script.Say(ReplyWithCalls(Invoke("tool_search", "sky") + Invoke("apply_patch", "b")),
             FinishReason::kStop);
  Json output = script.Whole()["output"];
  EXPECT_EQ(output[2]["type"], "tool_search_call");
  EXPECT_EQ(output[2]["execution"], "client");
  EXPECT_EQ(output[2]["arguments"]["input"], "sky");
  EXPECT_EQ(output[3]["type"], "apply_patch_call");
  EXPECT_EQ(output[3]["operation"]["input"], "b");
}

TEST(RoutesTest, ResponsesStreamsASummaryAndScoresOnlyTheAnswer) {
  Script script(ReadOwnResponse, ParseForTest(R"({"input": "Go", "top_logprobs": 1,
    "reasoning": {"effort": "low", "summary": "auto"}, "tools": [{"type": "function", "name": "f"}]})"));
  script.Say(ReplyWithCalls(Invoke("f", "a")), FinishReason::kStop, 3);
  std::string summary;
  std::string scored;
  std::vector<Json> events = script.Events();
  for (Json& event : events) {
    if (event["type"] == "response.reasoning_summary_text.delta") summary += event["delta"];
    if (event["type"] != "response.output_text.delta") continue;
    for (Json& entry : event["logprobs"]) scored += entry["token"];
  }
  EXPECT_EQ(summary, "Hm.");
  EXPECT_EQ(TrimSpace(scored), "On it.");
  Json& output = events.back()["response"]["output"];
  EXPECT_EQ(output[0]["summary"][0]["text"], summary);
  EXPECT_TRUE(
      scored.starts_with(output[1]["content"][0]["logprobs"][0]["token"].get<std::string>()));
}

TEST(RoutesTest, MessageStartKnowsWhatWasCached) {
  for (const char* reply : {"", "Hm."}) {
    Script script(ReadMessage, ParseForTest(kMessagesWithTool));
    script.Say(reply, FinishReason::kStop);
    EXPECT_EQ(script.Events()[0]["message"]["usage"]["cache_read_input_tokens"],
              kScriptCachedTokens);
  }
}

TEST(RoutesTest, MessagesAnswersUnderTheNameThatWasAskedFor) {
  Json body = ParseForTest(kMessagesWithTool);
  EXPECT_EQ(Script(ReadMessage, body).Whole()["model"], "toy");
  body["model"] = "deepseek-v4-flash";
  EXPECT_EQ(Script(ReadMessage, body).Whole()["model"], "deepseek-v4-flash");
}

TEST(RoutesTest, NoProtocolShowsTheMarkupOfACallThatWasNotAllowed) {
  for (const Reader read : {ReadChatCompletion, ReadMessage, ReadOwnResponse}) {
    Script script(read, ParseForTest(R"({"reasoning_effort": "low", "input": "Go",
                                         "messages": [{"role": "user", "content": "Go"}]})"));
    script.Say(ReplyWithCalls(Invoke("run", "ls")), FinishReason::kStop);
    const std::string reply = Dump(script.Whole());
    EXPECT_TRUE(Contains(reply, R"("On it.")") && !Contains(reply, "DSML")) << reply;
  }
}

TEST(RoutesTest, EveryRouteTakesAPriority) {
  const Json body = ParseForTest(R"({"priority": -3, "input": "a", "prompt": "a", "text": "a",
                                     "messages": [{"role": "user", "content": "a"}]})");
  for (const Reader read : {ReadChatCompletion, ReadCompletion, ReadMessage, ReadGenerate}) {
    EXPECT_EQ(Script(read, body).request().settings.priority, -3);
  }
  const Json response = {{"priority", 2}, {"input", "a"}};
  EXPECT_EQ(Script(ReadOwnResponse, response).request().settings.priority, 2);
}

TEST(RoutesTest, StopTokensAndDetokenizedTextAreLimited) {
  Json body = {{"prompt", "a"}, {"stop_token_ids", {7, 5, 7}}};
  EXPECT_EQ(Script(ReadCompletion, body).request().settings.stop_token_ids, (std::vector{5, 7}));
  body["stop_token_ids"] = std::vector(1025, 5);
  EXPECT_TRUE(FailsWith("stop_token_ids: over 1024", [&] { Script(ReadCompletion, body); }));
  const Json ids = {{"tokens", std::vector(700'000, *Toy().tokenizer().eos_token())}};
  EXPECT_TRUE(FailsWith("over 16777216 bytes", [&] { Detokenize(Field(ids), Toy()); }));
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
