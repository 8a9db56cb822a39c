// What each protocol's items and blocks become in the prompt.
#include <gtest/gtest.h>

#include <initializer_list>
#include <nlohmann/json.hpp>

#include "base/testing/errors.h"
#include "server/testing/script.h"
#include "server/testing/toy.h"
#include "text/scan.h"

namespace hadal {
namespace {

testing::AssertionResult HasInOrder(const std::string& prompt,
                                    std::initializer_list<std::string_view> pieces) {
  size_t at = 0;
  for (const std::string_view piece : pieces) {
    at = prompt.find(piece, at);
    if (at == std::string::npos) return testing::AssertionFailure() << piece << " in " << prompt;
    at += piece.size();
  }
  return testing::AssertionSuccess();
}

std::string BeforeTheCue(const std::string& prompt) {
  return prompt.substr(0, prompt.rfind("<｜Assistant｜>"));
}

std::string CallableNames(const Script& script) {
  std::string names;
  for (const Tool& tool : script.request().prompts[0].reply.tools) names += tool.name + " ";
  return names;
}

TEST(HistoryTest, ALaterSystemMessageExtendsThePromptInEveryProtocol) {
  for (const Reader read : {ReadChatCompletion, ReadMessage, ReadOwnResponse}) {
    for (const char* role : {"system", "developer"}) {
      Json turns = ParseForTest(R"([{"role": "system", "content": "S"},
        {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"}])");
      const auto prompt = [&] {
        return Script(read, {{"messages", turns}, {"input", turns}}).NextPrompt();
      };
      const std::string before = BeforeTheCue(prompt());
      turns.push_back({{"role", role}, {"content", "Plan."}});
      EXPECT_EQ(BeforeTheCue(prompt()),
                before + "\n\n<system-reminder>\nPlan.\n</system-reminder>");
    }
  }
}

TEST(HistoryTest, MessagesShowsADeferredToolOnceAtItsFirstReference) {
  Json body = ParseForTest(R"({"tools": [{"name": "find"}],
                               "messages": [{"role": "user", "content": "Go"}]})");
  const std::string before = Script(ReadMessage, body).NextPrompt();
  body["tools"].insert(body["tools"].begin(),
                       ParseForTest(R"({"name": "edit", "description": "EDITS",
                                        "defer_loading": true})"));
  for (int i = 0; i < 2; ++i) {
    body["messages"].push_back(ParseForTest(R"({"role": "assistant",
      "content": [{"type": "tool_use", "id": "1", "name": "find", "input": {}}]})"));
    body["messages"].push_back(ParseForTest(R"({"role": "user", "content": [{"type": "tool_result",
      "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "edit"}]}]})"));
  }
  const std::string after = Script(ReadMessage, body).NextPrompt();
  EXPECT_TRUE(after.starts_with(before));
  EXPECT_TRUE(HasInOrder(after, {"<tool_result>", "EDITS", "<tool_result>", "edit is available"}));
  EXPECT_EQ(after.find("EDITS"), after.rfind("EDITS"));

  body["tools"].push_back({{"type", "tool_search_tool_regex"}, {"name", "search"}});
  EXPECT_TRUE(HasInOrder(Script(ReadMessage, body).NextPrompt(), {"EDITS", "<｜User｜>Go"}));
}

TEST(HistoryTest, MessagesChangesToolsAndClearsNotesOnTheWay) {
  const Script script(ReadMessage, ParseForTest(R"({
    "tools": [{"name": "old", "input_examples": [{"x": 1}]}, {"type": "bash_20250124", "name": "bash"}],
    "messages": [{"role": "user", "content": "a"},
      {"role": "system", "content": "STALE", "clear_at": "next_user_message"},
      {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"},
      {"role": "system", "output_config": {"effort": "low"}, "content": [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "new"}}}]}]})"));
  EXPECT_TRUE(HasInOrder(script.NextPrompt(), {"Example input", "bash shell", "<｜User｜>c",
                                               "old is no longer", "\"new\"", "<think>"}));
  EXPECT_FALSE(Contains(script.NextPrompt(), "STALE"));
  EXPECT_EQ(CallableNames(script), "bash new ");
}

TEST(HistoryTest, MessagesKeepsWhatCanBeReadOfEveryBlock) {
  const std::string prompt = PromptOf(ReadMessage, R"({"system": "S", "messages": [
    {"role": "user", "content": "FORGOTTEN"},
    {"role": "assistant", "content": [{"type": "compaction", "content": "SUMMARY"},
      {"type": "redacted_thinking", "data": "OPAQUE"},
      {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "sky"}},
      {"type": "web_search_tool_result", "tool_use_id": "1", "content": [
        {"type": "web_search_result", "title": "HIT", "encrypted_content": "OPAQUE"}]},
      {"type": "text", "text": "Blue."}, {"type": "tool_use", "id": "2", "name": "f", "input": {}}]},
    {"role": "user", "content": [
      {"type": "tool_result", "tool_use_id": "2", "is_error": true, "content": "no"},
      {"type": "search_result", "title": "T", "source": "SRC", "content": [{"type": "text", "text": "X"}]},
      {"type": "document", "source": {"type": "content", "content": "INNER"}},
      {"type": "document", "source": {"type": "base64", "data": "OPAQUE"}},
      {"type": "hologram", "caption": "NEW"}]}]})");
  EXPECT_TRUE(
      HasInOrder(prompt, {"S<｜User｜>SUMMARY", "sky", "<tool_result>", "HIT", "Blue.", "Error: no",
                          "T\n\nSRC\n\nX", "INNER", "[Unsupported Document]", "NEW"}));
  EXPECT_FALSE(Contains(prompt, "FORGOTTEN") || Contains(prompt, "OPAQUE"));
}

TEST(HistoryTest, ChatKeepsWhatCanBeReadOfEveryPart) {
  const std::string prompt = PromptOf(ReadChatCompletion, R"({
    "chat_template_kwargs": {"thinking_mode": "thinking", "drop_thinking": false}, "messages": [
    {"role": "user", "content": [{"type": "file", "file": {}}, {"type": "input_audio"}]},
    {"role": "assistant", "refusal": "No.", "content": [{"type": "thinking", "thinking": "R"}],
     "function_call": {"name": "f", "arguments": "{\"city\": \"\\ud83e\"}"}},
    {"role": "function", "name": "f", "content": "OUT"},
    {"role": "system", "tools": [{"function": {"name": "late"}}]}]})");
  EXPECT_TRUE(HasInOrder(prompt, {"[Unsupported Document]\n\n[Unsupported Audio]", "R</think>No.",
                                  "name=\"city\"", "<tool_result>OUT", "late"}));
}

TEST(HistoryTest, ResponsesShowsToolsWhereTheyAreFound) {
  Json body = ParseForTest(R"({"input": [{"role": "user", "content": "Go"}], "tools": [
    {"type": "tool_search", "execution": "client"},
    {"type": "function", "name": "hidden", "defer_loading": true}]})");
  const std::string before = Script(ReadOwnResponse, body).NextPrompt();
  for (const Json& item : ParseForTest(R"([
    {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "sky"}},
    {"type": "tool_search_output", "call_id": "1", "tools": [{"type": "namespace", "name": "sky",
      "description": "ABOUT", "tools": [{"type": "function", "name": "look"}]}]},
    {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "extra"}]},
    {"type": "configuration_update", "reasoning": {"effort": "low"},
     "tools": {"remove": [{"type": "tool_search"}]}}])")) {
    body["input"].push_back(item);
  }
  const Script script(ReadOwnResponse, body);
  EXPECT_FALSE(Contains(script.NextPrompt(), "hidden"));
  EXPECT_TRUE(script.NextPrompt().starts_with(BeforeTheCue(before)));
  EXPECT_TRUE(
      HasInOrder(script.NextPrompt(), {"name=\"query\"", "<tool_result>", "sky__look", "ABOUT",
                                       "</tool_result>", "extra", "no longer", "<think>"}));
  EXPECT_EQ(CallableNames(script), "hidden sky__look extra ");
}

TEST(HistoryTest, ResponsesKeepsWhatCanBeReadOfEveryItem) {
  const std::string prompt = PromptOf(ReadOwnResponse, R"({"input": [
    {"role": "user", "content": [{"type": "input_file", "file_id": "1"}]},
    {"type": "compaction", "encrypted_content": "OPAQUE"},
    {"type": "mcp_call", "id": "1", "name": "ask", "arguments": "{}", "output": "REMOTE"},
    {"type": "shell_call", "call_id": "2", "action": {"commands": ["ls"]}},
    {"type": "shell_call_output", "call_id": "2", "output": [{"stdout": "FILES"}]},
    {"type": "multi_agent_call", "call_id": "3", "arguments": "{\"task\": \"SPAWN\"}"},
    {"type": "current_time_reminder", "current_time": "NOON"},
    {"type": "agent_message", "author": "scout", "recipient": "lead", "content": "FOUND"}]})");
  EXPECT_TRUE(
      HasInOrder(prompt, {"[Unsupported Document]", "[Unsupported Summary]", "\"ask\"", "REMOTE",
                          "\"shell\"", "[\"ls\"]", "FILES", "SPAWN", "NOON", "scout", "FOUND"}));
  EXPECT_FALSE(Contains(prompt, "OPAQUE"));
}

TEST(HistoryTest, AToolsResultMayBeAnyValue) {
  for (const std::string value :
       {"null", "5", "false", "[1,[2]]", R"({"text":"a","score":1})", R"([{"type":7}])"}) {
    const std::pair<Reader, std::string> requests[] = {
        {ReadChatCompletion, R"({"messages": [{"role": "tool", "content": )" + value + "}]}"},
        {ReadMessage,
         R"({"messages": [{"role": "user", "content": [{"type": "tool_result", "content": )" +
             value + "}]}]}"},
        {ReadOwnResponse,
         R"({"input": [{"type": "function_call_output", "output": )" + value + "}]}"}};
    for (const auto& [read, body] : requests) {
      EXPECT_TRUE(
          HasInOrder(PromptOf(read, body),
                     {"<tool_result>" + (value == "null" ? "" : value) + "</tool_result>"}));
    }
  }
}

TEST(HistoryTest, TheSkillsOfALocalShellAreDescribed) {
  const std::string prompt = PromptOf(ReadOwnResponse, R"({"input": "a", "tools": [{"type": "shell",
    "environment": {"type": "local", "skills": [{"name": "PDF", "path": "/skills/pdf"}]}}]})");
  EXPECT_TRUE(HasInOrder(prompt, {"shell", "PDF", "/skills/pdf"}));
}

TEST(HistoryTest, AllowedToolsNarrowTheCallsAndNotThePrompt) {
  Json body = ParseForTest(R"({"messages": [{"role": "user", "content": "Go"}],
    "tools": [{"function": {"name": "f"}}, {"function": {"name": "g"}}]})");
  const std::string prompt = Script(ReadChatCompletion, body).NextPrompt();
  body["tool_choice"] = ParseForTest(R"({"type": "allowed_tools",
    "allowed_tools": {"mode": "auto", "tools": [{"type": "function", "function": {"name": "g"}}]}})");
  const Script script(ReadChatCompletion, body);
  EXPECT_EQ(script.NextPrompt(), prompt);
  EXPECT_EQ(CallableNames(script), "g ");
}

TEST(HistoryTest, AnOverflowIsRefusedInAnthropicsWordsOrTruncatedOnRequest) {
  Json turns = {{{"role", "system"}, {"content", "RULES"}}};
  for (int i = 0; i < 400; ++i) {
    turns.push_back(
        {{"role", i % 2 == 0 ? "assistant" : "user"}, {"content", fmt::format("Turn {}.", i)}});
  }
  EXPECT_TRUE(
      FailsWith("tokens > 2048 maximum", [&] { Script(ReadMessage, {{"messages", turns}}); }));
  const Script script(ReadOwnResponse,
                      {{"input", turns}, {"truncation", "auto"}, {"max_output_tokens", 48}});
  EXPECT_TRUE(HasInOrder(script.NextPrompt(), {"RULES", "Turn 399."}));
  const size_t size = script.request().prompts[0].tokens.size();
  EXPECT_TRUE(size > 1950 && size <= 2000) << size;
}

TEST(HistoryTest, WhatWouldChangeTheReplyAndCannotIsRefusedByName) {
  const std::tuple<Reader, const char*, const char*> cases[] = {
      {ReadChatCompletion, "prompt_logprobs", "0"},
      {ReadChatCompletion, "modalities", R"(["text", "audio"])"},
      {ReadChatCompletion, "tools", R"([{"type": "custom", "custom": {"name": "f"}}])"},
      {ReadChatCompletion, "truncate_prompt_tokens", "5"},
      {ReadMessage, "thread", R"({"type": "continue"})"},
      {ReadMessage, "tool_choice", R"({"type": "tool", "name": "web_search"})"},
      {ReadOwnResponse, "multi_agent", R"({"enabled": true})"},
      {ReadOwnResponse, "moderation", R"({"model": "m"})"},
      {ReadOwnResponse, "input",
       R"([{"role": "user", "content": "a"}, {"type": "compaction_trigger"}])"},
      {ReadOwnResponse, "tool_choice", R"({"type": "file_search"})"}};
  for (const auto& [read, name, value] : cases) {
    Json body = ParseForTest(R"({"input": "a", "messages": [{"role": "user", "content": "a"}]})");
    body[name] = ParseForTest(value);
    EXPECT_TRUE(FailsWith(name, [&body, read = read] { Script(read, body); }));
  }
}

}  // namespace
}  // namespace hadal
