// Prompts against those of DeepSeek's own encoders and templates.
#include <gtest/gtest.h>

#include <map>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/testing/shared_data.h"
#include "text/prompt_encoder.h"
#include "text/scan.h"
#include "text/testing/vocabularies.h"
#include "text/testing/whole_reply.h"

namespace hadal {
namespace {

using enum ChatFormat;
using Json = nlohmann::ordered_json;
using ReferencePrompts = SharedDataTest;

const std::filesystem::path kChatData = kSharedFolder / "data/chat";

std::string TextOf(const Json& object, const char* name) {
  return object.contains(name) && object[name].is_string() ? object[name].get<std::string>() : "";
}

// The vectors put tools and the response schema on the request or on a message.
void ReadToolsAndSchema(const Json& holder, Conversation& chat) {
  for (const Json& tool : holder.value("tools", Json::array())) {
    chat.tools.push_back({TextOf(tool["function"], "name"), tool["function"].dump()});
  }
  if (holder.contains("response_format")) chat.response_schema = holder["response_format"].dump();
}

Conversation ReadConversation(const Json& request) {
  const std::map<std::string, Role> roles = {
      {"system", Role::kSystem},  {"user", Role::kUser},
      {"developer", Role::kUser}, {"assistant", Role::kAssistant},
      {"tool", Role::kTool},      {"latest_reminder", Role::kLatestReminder}};
  Conversation chat = {
      .thinking = TextOf(request, "thinking_mode") == "thinking" ||
                  TextOf(request.value("thinking", Json::object()), "type") == "enabled",
      .effort = ParseEffort(TextOf(request, "reasoning_effort")).value_or(Effort::kLow)};
  ReadToolsAndSchema(request, chat);
  for (const Json& source : request["messages"]) {
    ReadToolsAndSchema(source, chat);
    Message message = {.role = roles.at(TextOf(source, "role")),
                       .content = TextOf(source, "content"),
                       .reasoning = TextOf(source, "reasoning_content"),
                       .tool_call_id = TextOf(source, "tool_call_id"),
                       .task = TextOf(source, "task"),
                       .lists_tools = source["role"] == "developer"};
    for (const Json& call : source.value("tool_calls", Json::array())) {
      message.tool_calls.push_back({TextOf(call, "id"), TextOf(call["function"], "name"),
                                    TextOf(call["function"], "arguments")});
    }
    chat.messages.push_back(std::move(message));
  }
  return chat;
}

Conversation ReadOfficialCase(const char* generation, int number) {
  const Json input = Json::parse(
      ReadTextFile(kChatData / fmt::format("encoding/{}/test_input_{}.json", generation, number)));
  return ReadConversation(input.is_array() ? Json{{"messages", input}} : input);
}

std::string OfficialPrompt(const char* generation, int number) {
  return ReadTextFile(kChatData /
                      fmt::format("encoding/{}/test_output_{}.txt", generation, number));
}

TEST_F(ReferencePrompts, PublishedTemplatesAreRecognised) {
  for (const auto& [name, format] : std::map<std::string, ChatFormat>{
           {"v2", kV2}, {"v3", kV3}, {"v3-0324", kV3}, {"r1", kR1}, {"v3.1", kV31}}) {
    EXPECT_EQ(ClassifyTemplate(ReadTextFile(kChatData / "templates" / (name + ".jinja"))), format);
  }
}

// The miniatures carry the published encoders' constants.
TEST_F(ReferencePrompts, MatchDeepSeeksEncodersTokenForToken) {
  const Tokenizer& tokenizer = RealTokenizer("v4");
  for (const auto& [generation, miniature] : {std::pair{"v3.2", "v32-fp8"}, {"v4", "v4-dspark"}}) {
    const auto encoder = PromptEncoder::Load(kSharedFolder / "minis" / miniature, tokenizer);
    for (const Json& row : ReadJsonLines(kChatData / "encoding" / generation / "generated.jsonl")) {
      const std::vector<int32_t> tokens = encoder.Encode(ReadConversation(row)).tokens;
      EXPECT_EQ(tokenizer.Decode(tokens), TextOf(row, "prompt"));
      EXPECT_EQ(tokens, tokenizer.Encode(TextOf(row, "prompt")));
    }
  }
}

// These end in a finished turn, after which Hadal adds its cue.
TEST_F(ReferencePrompts, MatchTheOfficialV4Cases) {
  const Tokenizer& tokenizer = RealTokenizer("v4");
  const auto encoder = PromptEncoder::Load(kSharedFolder / "minis/v4-dspark", tokenizer);
  for (const int number : {1, 2, 3, 4}) {
    Conversation chat = ReadOfficialCase("v4", number);
    chat.thinking = number != 4;
    const std::string wanted = OfficialPrompt("v4", number);
    EXPECT_EQ(tokenizer.Decode(encoder.Encode(chat).tokens),
              wanted + "<｜Assistant｜>" + (chat.thinking ? "<think>" : "</think>"));
  }
}

TEST_F(ReferencePrompts, MatchTheOfficialV41Cases) {
  const Tokenizer tokenizer = Tokenizer::Load(kSharedFolder / "minis/v41-flash");
  const auto encoder = PromptEncoder::Load(kSharedFolder / "minis/v41-flash", tokenizer);
  for (const auto& [number, effort] : {std::pair{1, Effort::kHigh}, {2, Effort::kLow}}) {
    Conversation chat = ReadOfficialCase("v4.1", number);
    chat.thinking = true;
    chat.effort = effort;
    EXPECT_EQ(encoder.Encode(chat).tokens,
              tokenizer.Encode(OfficialPrompt("v4.1", number) + "<｜Assistant｜><think>"));
  }
}

TEST_F(ReferencePrompts, MiniaturesGetTheirPromptsAndGiveTheirReplies) {
  for (const std::string name :
       {"v2-bf16", "v3-fp8", "r1-mxfp4", "v32-fp8", "v4-mtp", "v4-dspark", "v41-flash"}) {
    const auto minis = kSharedFolder / "minis";
    const Tokenizer tokenizer = Tokenizer::Load(minis / name);
    ChatOptions options;
    if (name == "v3-fp8") options.tool_instructions = kChatData / "prompts/tools_v3.1.txt";
    const auto encoder = PromptEncoder::Load(minis / name, tokenizer, options);
    const Json expected = Json::parse(ReadTextFile(minis / "expected" / (name + ".json")));
    ASSERT_FALSE(expected["chats"].empty());
    for (const Json& chat : expected["chats"]) {
      Conversation conversation = ReadConversation(chat["request"]);
      if (!chat["request"].contains("reasoning_effort")) conversation.effort = Effort::kHigh;
      const Prompt prompt = encoder.Encode(conversation);
      EXPECT_EQ(tokenizer.Decode(prompt.tokens), TextOf(chat, "prompt")) << name;
      EXPECT_EQ(prompt.tokens.size(), chat["prompt_tokens"].get<size_t>()) << name;
      const WholeReply reply =
          ParseWholeReply(tokenizer, prompt.reply, tokenizer.Encode(TextOf(chat, "output")));
      Json calls = Json::array();
      for (const ToolCall& call : reply.calls) {
        calls.push_back(Json::array({call.name, Json::parse(call.arguments)}));
      }
      EXPECT_EQ(reply.content, TextOf(chat, "content")) << name;
      EXPECT_EQ(TrimSpace(reply.reasoning), TextOf(chat, "reasoning")) << name;
      EXPECT_EQ(calls.dump(), chat["calls"].dump()) << name;
    }
  }
}

}  // namespace
}  // namespace hadal
