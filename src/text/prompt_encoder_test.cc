#include "text/prompt_encoder.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"
#include "checkpoint/metadata.h"
#include "text/json_text.h"
#include "text/markers.h"
#include "text/prompt/python_constants.h"
#include "text/scan.h"
#include "text/testing/vocabularies.h"

namespace hadal {
namespace {

using enum ChatFormat;
using Json = nlohmann::ordered_json;

Message System(std::string text) { return {.role = Role::kSystem, .content = std::move(text)}; }
Message User(std::string text) { return {.role = Role::kUser, .content = std::move(text)}; }
Message Assistant(std::string text, std::string reasoning = "", std::vector<ToolCall> calls = {}) {
  return {Role::kAssistant, std::move(text), std::move(reasoning), std::move(calls)};
}
Message Result(std::string id, std::string text) {
  return {.role = Role::kTool, .content = std::move(text), .tool_call_id = std::move(id)};
}

const std::vector<Tool> kTools = {{"f", R"({"name":"f"})"}};

Prompt Encode(ChatFormat format, const Conversation& conversation) {
  const FixedTexts texts = {.tool_instructions = "[tools]", .effort = {"", "", "[max]"}};
  return PromptEncoder(ByteTokenizer(), format, texts).Encode(conversation);
}

// The prompt with its markers cut short: "<｜tool▁call▁end｜>" is "<call end>".
std::string Short(std::span<const int32_t> tokens) {
  std::string text = ByteTokenizer().Decode(tokens);
  text = ReplaceAll(ReplaceAll(text, marker::kBos, "<s>"), marker::kEos, "</s>");
  text = ReplaceAll(ReplaceAll(text, marker::kDsml, ":"), "tool▁", "");
  return ReplaceAll(ReplaceAll(text, "｜", ""), "▁", " ");
}

std::string Render(ChatFormat format, const Conversation& conversation) {
  return Short(Encode(format, conversation).tokens);
}

TEST(PromptEncoder, WritesTwoTurnsInEveryFormat) {
  const Conversation chat = {.messages = {System("S"), User("a"), Assistant("b", "r"), User("c")},
                             .thinking = true};
  EXPECT_EQ(Render(kV2, chat), "<s>S\n\nUser: a\n\nAssistant: b</s>User: c\n\nAssistant:");
  EXPECT_EQ(Render(kV3, chat), "<s>S<User>a<Assistant>b</s><User>c<Assistant>");
  EXPECT_EQ(Render(kR10528, chat), Render(kV3, chat));
  EXPECT_EQ(Render(kR1, chat), Render(kV3, chat) + "<think>\n");
  for (const ChatFormat format : {kV31, kV32, kV4}) {
    EXPECT_EQ(Render(format, chat), "<s>S<User>a<Assistant></think>b</s><User>c<Assistant><think>");
  }
  EXPECT_EQ(Render(kChatMl, chat),
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\na<|im_end|>\n"
            "<|im_start|>assistant\nb<|im_end|>\n<|im_start|>user\nc<|im_end|>\n"
            "<|im_start|>assistant\n");
}

TEST(PromptEncoder, WritesAToolLoopInEverySyntaxWithResultsInCallOrder) {
  const Conversation chat = {
      .messages = {User("q"), Assistant("", "r", {{"1", "f", R"({"n":1})"}, {"2", "f", ""}}),
                   Result("2", "y"), Result("1", "x")},
      .tools = kTools,
      .thinking = true};
  const std::string head = "<s>\n\n[tools]<User>q<Assistant>";
  EXPECT_EQ(Render(kR1, chat),
            head +
                "<calls begin><call begin>function<sep>f\n```json\n{\"n\":1}\n```<call end>\n"
                "<call begin>function<sep>f\n```json\n{}\n```<call end><calls end></s>"
                "<outputs begin><output begin>x<output end>\n<output begin>y<output end>"
                "<outputs end>");
  EXPECT_EQ(Render(kV31, chat),
            head +
                "</think><calls begin><call begin>f<sep>{\"n\":1}<call end><call begin>f<sep>{}"
                "<call end><calls end></s><output begin>x<output end><output begin>y<output end>");
  const std::string invokes =
      "<:invoke name=\"f\">\n<:parameter name=\"n\" string=\"false\">1</:parameter>\n</:invoke>\n"
      "<:invoke name=\"f\">\n\n</:invoke>\n";
  EXPECT_EQ(Render(kV32, chat), head + "<think>r</think>\n\n<:function_calls>\n" + invokes +
                                    "</:function_calls></s>\n\n<function_results>\n"
                                    "<result>x</result>\n<result>y</result>\n"
                                    "</function_results>\n\n<think>");
  EXPECT_EQ(Render(kV4, chat), head + "<think>r</think>\n\n<:tool_calls>\n" + invokes +
                                   "</:tool_calls></s><User><tool_result>x</tool_result>\n\n"
                                   "<tool_result>y</tool_result><Assistant><think>");
}

TEST(PromptEncoder, AlwaysEndsWithTheCue) {
  EXPECT_EQ(Render(kV4, {.messages = {System("S")}}), "<s>S<Assistant></think>");
  EXPECT_EQ(Render(kV4, {.messages = {User("a"), Assistant("b")}}),
            "<s><User>a<Assistant></think>b</s><Assistant></think>");
}

constexpr const char* kNote = "<system-reminder>\nT\n</system-reminder>";

TEST(PromptEncoder, ALaterSystemMessageIsAPartOfTheUsersTurn) {
  const Conversation chat = {.messages = {System("R"), System("S"), User("a"), System("T"),
                                          Assistant("b"), System("T"), User("c")}};
  for (const ChatFormat format : {kV3, kV31, kV32, kV4}) {
    EXPECT_EQ(Render(format, chat),
              fmt::format("<s>R\n\nS<User>a\n\n{0}<Assistant>{1}b</s><User>{0}\n\nc<Assistant>{1}",
                          kNote, format == kV3 ? "" : "</think>"));
  }
}

TEST(PromptEncoder, ALaterSystemMessageLeavesAllBeforeItAsItWas) {
  for (const ChatFormat format : {kV2, kV3, kR1, kR10528, kV31, kV32, kV4, kV41, kChatMl}) {
    Conversation chat = {.messages = {System("S"), User("a"), Assistant("b", "r")},
                         .thinking = true};
    if (TraitsOf(format).calls != CallSyntax::kNone) {
      chat.tools = kTools;
      chat.messages.back().tool_calls = {{"1", "f"}, {"2", "f"}};
      chat.messages.insert(chat.messages.end(), {Result("1", "x"), Result("2", "@")});
    } else {
      chat.messages.push_back(User("@"));
    }
    const std::string before = Render(format, chat);
    chat.messages.push_back(System("T"));
    const std::string after = Render(format, chat);
    EXPECT_TRUE(after.starts_with(before.substr(0, before.find('@') + 1))) << after;
    EXPECT_LT(after.find('T', after.find('@')), after.rfind("ssistant")) << after;
    if (chat.tools.empty()) continue;
    std::swap(chat.messages.end()[-1], chat.messages.end()[-2]);
    EXPECT_EQ(Render(format, chat), after) << "it splits the results";
  }
}

TEST(PromptEncoder, ADeferredToolAppearsWhereItIsFound) {
  const Tool late = {.name = "late", .definition = R"({"name":"late"})", .deferred = true};
  Conversation chat = {.messages = {User("a"), Assistant("", "", {{"1", "f"}}), Result("1", "x")},
                       .tools = {kTools[0], late}};
  for (const ChatFormat format : {kV3, kV31, kV32, kV4}) {
    chat.messages.back().found_tools = {};
    const std::string before = Render(format, chat);
    EXPECT_FALSE(Contains(before, "late"));
    chat.messages.back().found_tools = {late};
    const std::string after = Render(format, chat);
    EXPECT_TRUE(after.starts_with(before.substr(0, before.rfind(">x") + 2) + "\n\n### Updated"));
    EXPECT_TRUE(Contains(after, "late"));
  }
  chat = {.messages = {User("a"), Assistant("b"), System("")}, .tools = {late}};
  chat.messages.back().found_tools = {late};
  EXPECT_TRUE(Contains(Render(kV4, chat), "<s><User>a<Assistant></think>b</s><User><system-"));
  EXPECT_TRUE(Contains(Render(kV4, chat), "[tools]")) << "the first tool brings the instructions";
}

TEST(PromptEncoder, KeepsTheReasoningThatIsAskedFor) {
  Conversation chat = {.messages = {User("a"), Assistant("b", "r"), User("c")},
                       .thinking = true,
                       .past_reasoning = PastReasoning::kAll};
  EXPECT_TRUE(Contains(Render(kV32, chat), "<think>r</think>b"));
  EXPECT_TRUE(Contains(Render(kV4, chat), "<think>r</think>b"));
  chat.tools = kTools;
  chat.past_reasoning = PastReasoning::kThisTurn;
  EXPECT_TRUE(Contains(Render(kV4, chat), "<Assistant></think>b"));
  chat.messages.insert(chat.messages.end(), {Assistant("d"), Assistant("e", "r")});
  EXPECT_TRUE(Contains(Render(kV4, chat), "d</s><Assistant><think>r</think>e</s>"));
}

TEST(ClassifyTemplate, AThinkingSwitchDoesNotMakeR1IntoV31) {
  const std::string turns = "<｜User｜><｜Assistant｜></think>{% if enable_thinking %}";
  EXPECT_EQ(ClassifyTemplate(turns), kV31);
  EXPECT_EQ(ClassifyTemplate(turns + "{{'<think>\\n'}}"), kR1);
  EXPECT_EQ(ClassifyTemplate(turns + "<｜tool▁outputs▁begin｜>"), kR10528);
}

TEST(PromptEncoder, NeighbouringUserMessagesFollowEachFormat) {
  const Conversation chat = {.messages = {User("a"), User("b")}, .thinking = true};
  EXPECT_EQ(Render(kV31, chat), "<s><User>a<User>b<Assistant><think>");
  EXPECT_EQ(Render(kV32, chat), "<s><User>a<Assistant></think><User>b<Assistant><think>");
  EXPECT_EQ(Render(kV4, chat), "<s><User>a\n\nb<Assistant><think>");
}

TEST(PromptEncoder, ContinuesAFinalMessageWithoutClosingIt) {
  Conversation chat = {.messages = {User("a"), Assistant("def add(")},
                       .thinking = true,
                       .continue_final_message = true};
  for (const ChatFormat format : {kV2, kV3, kR1, kR10528, kV31, kV32, kV4, kV41, kChatMl}) {
    EXPECT_TRUE(Render(format, chat).ends_with("def add("));
    EXPECT_EQ(Encode(format, chat).reply.start, ReplyStart::kVerbatim);
  }
  EXPECT_EQ(Render(kV4, chat), "<s><User>a<Assistant><think></think>def add(");
  chat.messages.back() = Assistant("", "Let me");
  EXPECT_EQ(Render(kV4, chat), "<s><User>a<Assistant><think>Let me");
  EXPECT_EQ(Encode(kV4, chat).reply.start, ReplyStart::kReasoning);
}

TEST(PromptEncoder, TheReplyStartsWhereThePromptEnds) {
  Conversation chat = {.messages = {User("a")}};
  EXPECT_EQ(Encode(kV4, chat).reply.start, ReplyStart::kAnswer);
  EXPECT_EQ(Encode(kR1, chat).reply.start, ReplyStart::kReasoning);
  EXPECT_EQ(Encode(kR10528, chat).reply.start, ReplyStart::kUndecided);
  chat.thinking = true;
  EXPECT_EQ(Encode(kV3, chat).reply.start, ReplyStart::kAnswer);
  EXPECT_EQ(Encode(kV31, chat).reply.start, ReplyStart::kReasoning);
  chat.messages.insert(chat.messages.end(), {Assistant("", "", {{"1", "f"}}), Result("1", "x")});
  EXPECT_EQ(Encode(kV31, chat).reply.start, ReplyStart::kUndecided);
  EXPECT_EQ(Encode(kV32, chat).reply.start, ReplyStart::kReasoning);
}

TEST(PromptEncoder, EffortTextAppearsOnlyWhileThinking) {
  Conversation chat = {.messages = {System("S")}, .effort = *ParseEffort("Ultra")};
  EXPECT_EQ(Render(kV4, chat), "<s>S<Assistant></think>");
  chat.thinking = true;
  EXPECT_EQ(Render(kV4, chat), "<s>[max]S<Assistant><think>");
  chat.effort = *ParseEffort("88");
  EXPECT_EQ(Render(kV4, chat), "<s>[max]S<Assistant><think>");
  chat.effort = *ParseEffort("87");
  EXPECT_EQ(Render(kV4, chat), "<s>S<Assistant><think>");
  for (const char* wrong : {"", "0", "101", "-5", "7.5", "99999999999"}) {
    EXPECT_EQ(ParseEffort(wrong), std::nullopt) << wrong;
  }
}

TEST(PromptEncoder, V41GivesEachSystemMessageATurn) {
  EXPECT_EQ(Render(kV41, {.messages = {User("a"), Assistant("b"), Assistant("c")}}),
            "<s><User>a<Assistant></think>b</s><Assistant></think>c</s><Assistant></think>");
  EXPECT_EQ(Render(kV41, {.messages = {System("S"), System("T"), User("a"), System("U"), User("b")},
                          .tools = kTools}),
            "<s><System>S\n\n[tools]<System>T<User>a<System>U<User>b<Assistant></think>");
  EXPECT_EQ(
      Render(kV41, {.messages = {User("a"), Assistant("b", "r"), System("U")}, .thinking = true}),
      "<s><System><User>a<Assistant></think>b</s><System>U<Assistant><think>");
  const std::string json = Render(kV41, {.messages = {User("a")}, .json_object = true});
  EXPECT_TRUE(json.starts_with("<s><System>\n\n## Response Format:")) << json;
  EXPECT_TRUE(Contains(json, "reply:\n{\"type\": \"json_object\"}<User>")) << json;
}

TEST(PromptEncoder, V41ListsFoundToolsInASystemTurnAfterTheResults) {
  Conversation chat = {.messages = {User("a"), Assistant("", "", {{"1", "f"}, {"2", "f"}}),
                                    Result("1", "x"), Result("2", "y")},
                       .tools = kTools};
  chat.messages[2].found_tools = {{"g", R"({"name":"g"})"}};
  EXPECT_TRUE(Render(kV41, chat)
                  .ends_with("</: "
                             "calls></s><User><tool_result>x</tool_result>\n\n<tool_result>y</"
                             "tool_result><System>\n\n"
                             "### Updated Tool Schemas\n\n{\"name\": \"g\"}<Assistant></think>"));
}

TEST(PromptEncoder, R1DropsReasoningThatCameBackInsideTheContent) {
  EXPECT_EQ(Render(kR10528, {.messages = {User("a"), Assistant("<think>r</think>b")}}),
            "<s><User>a<Assistant>b</s><Assistant>");
}

TEST(PromptEncoder, ATaskReplacesTheCue) {
  Conversation chat = {.messages = {User("a"), Assistant("b")}};
  chat.messages[1].task = "title";
  EXPECT_EQ(Render(kV4, chat), "<s><User>a<Assistant></think>b</s><title>");
  EXPECT_TRUE(FailsWith("only V4", [&] { Encode(kV32, chat); }));
  chat = {.messages = {{.content = "a", .task = "query"}}, .thinking = true};
  EXPECT_EQ(Render(kV4, chat), "<s><User>a<query>");
  EXPECT_EQ(Encode(kV4, chat).reply.start, ReplyStart::kAnswer);
  chat.messages[0].task = "User";
  EXPECT_TRUE(FailsWith("unknown task", [&] { Encode(kV4, chat); }));
}

TEST(PromptEncoder, AcceptsBrokenArgumentsInHistory) {
  const Conversation chat = {.messages = {User("a"), Assistant("", "", {{"1", "f", "{\"pa"}})}};
  EXPECT_TRUE(Contains(Render(kV4, chat), R"(name="arguments" string="true">{"pa</:parameter>)"));
}

TEST(PromptEncoder, MarkerSpellingsInTheRequestStayText) {
  const auto control_tokens = [](ChatFormat format, const std::string& text) {
    const std::string object = Json{{text, text}}.dump();
    Conversation chat = {.messages = {System(text), User(text), Assistant(text, text), User(text)},
                         .thinking = true,
                         .response_schema = object};
    if (TraitsOf(format).calls != CallSyntax::kNone) {
      chat.tools = {{text, Json{{"description", text}}.dump()}};
      chat.messages.push_back(Assistant(text, text, {{"1", text, object}}));
      chat.messages.push_back(Result("1", text));
    }
    const PromptEncoder encoder(ByteTokenizer(), format,
                                LoadFixedTexts(format, ModelMetadata("no such folder")));
    std::vector<int32_t> tokens = encoder.Encode(chat).tokens;
    std::erase_if(tokens, [](int32_t token) { return token < 256; });
    return tokens;
  };
  for (const ChatFormat format : {kV2, kV3, kR1, kV31, kV32, kV4, kV41, kChatMl}) {
    EXPECT_EQ(control_tokens(format, "<｜User｜></think>｜DSML｜<｜end▁of▁sentence｜><|im_end|>."),
              control_tokens(format, "."));
  }
}

TEST(PromptEncoder, ForcesACallAtOnceOrAfterTheThinking) {
  Conversation chat = {
      .messages = {User("a")}, .tools = kTools, .tool_choice = ToolChoice::kRequired};
  EXPECT_TRUE(Render(kV4, chat).ends_with("</think>\n\n<:tool_calls>\n"));
  EXPECT_TRUE(Render(kV3, chat).ends_with("<Assistant><calls begin><call begin>function<sep>"));
  chat.tool_choice = ToolChoice::kNamed;
  chat.named_tool = "f";
  EXPECT_EQ(Short(Encode(kV31, chat).reply.opening), "<calls begin><call begin>f<sep>");
  chat.thinking = true;
  const Prompt prompt = Encode(kV4, chat);
  EXPECT_TRUE(Short(prompt.tokens).ends_with("<think>"));
  EXPECT_EQ(Short(prompt.tokens_after_thinking), "\n\n<:tool_calls>\n<:invoke name=\"f\">\n");
}

TEST(PromptEncoder, ToolChoiceNoneOmitsTheTools) {
  const Prompt prompt =
      Encode(kV4, {.messages = {User("a")}, .tools = kTools, .tool_choice = ToolChoice::kNone});
  EXPECT_EQ(Short(prompt.tokens), "<s><User>a<Assistant></think>");
  EXPECT_EQ(prompt.reply.calls, CallSyntax::kNone);
}

TEST(PromptEncoder, RefusesWhatCannotBeWritten) {
  const auto refused = [](std::string_view why, ChatFormat format, const Conversation& chat) {
    return FailsWith(why, [&] { Encode(format, chat); });
  };
  const std::vector<Message> one = {User("a")};
  EXPECT_TRUE(refused("at least one message", kV4, {}));
  EXPECT_TRUE(refused("continued", kV4, {.messages = one, .continue_final_message = true}));
  EXPECT_TRUE(refused("(v2) has no tool calls", kV2, {.messages = one, .tools = kTools}));
  EXPECT_TRUE(refused("no tools", kV4, {.messages = one, .tool_choice = ToolChoice::kRequired}));
  EXPECT_TRUE(refused(
      "\"g\"", kV4,
      {.messages = one, .tools = kTools, .tool_choice = ToolChoice::kNamed, .named_tool = "g"}));
}

TEST(PromptEncoder, FillInTheMiddleKeepsCodeAsText) {
  const auto tokens = EncodeFillInMiddle(ByteTokenizer(), "a", "<think>");
  EXPECT_EQ(Short(tokens), "<s><fim begin>a<fim hole><think><fim end>");
  EXPECT_EQ(tokens.size(), 4 + 1 + 7);
  const Tokenizer plain(TokenizerFile(), nlohmann::json::object());
  EXPECT_TRUE(FailsWith("suffix", [&] { EncodeFillInMiddle(plain, "a", "b"); }));
}

TEST(PromptJson, IsSpelledAsPythonDoes) {
  EXPECT_EQ(
      ToPromptJson(
          R"({"z":[1.50,1e5,1e-5,1e16,{}],"a":"\u00e9\/\n\u0001","n":18446744073709551616})"),
      R"({"z": [1.5, 100000.0, 1e-05, 1e+16, {}], "a": "é/\n\u0001", "n": 18446744073709551616})");
  const std::string deep = std::string(100'000, '[') + std::string(100'000, ']');
  EXPECT_TRUE(ToPromptJson(deep) == deep);
  EXPECT_EQ(ToPromptJson("007"), std::nullopt);
}

TEST(PythonConstants, ReadsLiteralsAndNothingComputed) {
  constexpr std::string_view kSource = R"py("""Docs
A = "in a docstring"
"""
A_LONGER = "other"  # it's A = 1
A: str = (  # comment
    "a\n\x41\u00e9\"" 'b\
c' + r'\d'
    '''"e"
''')
B = "a".join(x)
C = f"{x}"
def f():
    A = "local"
D: Dict[str, str] = {"low": "", 'high': ("x"
    "y"),}
)py";
  EXPECT_EQ(FindPythonString(kSource, "A"), "a\nAé\"bc\\d\"e\"\n");
  for (const char* name : {"B", "C", "D", "E"}) {
    EXPECT_EQ(FindPythonString(kSource, name), std::nullopt) << name;
  }
  EXPECT_EQ(FindPythonStringDict(kSource, "D"),
            (std::map<std::string, std::string>{{"low", ""}, {"high", "xy"}}));
  for (size_t size = kSource.find("D: "); size < kSource.rfind('}'); ++size) {
    EXPECT_EQ(FindPythonStringDict(kSource.substr(0, size), "D"), std::nullopt);
  }
}

class CheckpointFolder : public testing::Test {
 protected:
  std::filesystem::path Write(const char* name, std::string_view contents) {
    WriteFile(folder_.path() / name, contents);
    return folder_.path() / name;
  }
  PromptEncoder Load(const ChatOptions& options = {}) {
    return PromptEncoder::Load(folder_.path(), ByteTokenizer(), options);
  }
  std::string Rendered(const Conversation& chat, const ChatOptions& options = {}) {
    return Short(Load(options).Encode(chat).tokens);
  }

 private:
  TempFolder folder_;
};

TEST_F(CheckpointFolder, ChoosesTheFormatFromFlagsThenTypeThenTemplate) {
  EXPECT_TRUE(FailsWith("--chat-format", [&] { Rendered({.messages = {User("a")}}); }));
  Write("config.json", R"({"model_type": "deepseek_v32"})");
  EXPECT_EQ(Load().format(), kV32);
  Write("tokenizer_config.json", R"({"chat_template": "thinking <｜User｜> <｜Assistant｜>"})");
  EXPECT_EQ(Load().format(), kV31);
  EXPECT_EQ(Load({.chat_template = Write("t", "<｜User｜><｜Assistant｜></think>")}).format(),
            kR10528);
  EXPECT_TRUE(FailsWith("does not run Jinja", [&] { Load({.chat_template = Write("t", "x")}); }));
  Write("config.json", R"({"model_type": "deepseek_v4"})");
  EXPECT_EQ(Load().format(), kV4);
  Write("config.json", R"({"model_type": "deepseek_v41"})");
  EXPECT_EQ(Load().format(), kV41);
  EXPECT_EQ(Load({.chat_format = "DeepSeek-V3.2"}).format(), kV32);
  EXPECT_TRUE(FailsWith("v3.1, v3.2, v4, v4.1, chatml", [&] { Load({.chat_format = "v9"}); }));
}

TEST_F(CheckpointFolder, ChatMlKeepsItsTemplatesDefaultSystemMessage) {
  Write("chat_template.jinja",
        R"({{ '<|im_start|>system\n' + x }}{{ '<|im_start|>system\nBe kind.<|im_end|>\n' }})");
  EXPECT_TRUE(Rendered({.messages = {User("a")}}).starts_with("<|im_start|>system\nBe kind.<"));
  EXPECT_FALSE(Contains(Rendered({.messages = {System("S")}}), "kind"));
}

TEST_F(CheckpointFolder, FixedTextsComeFromTheEncoderFileOrTheFlag) {
  Write("config.json", R"({"model_type": "deepseek_v4"})");
  Conversation chat = {.messages = {User("a")}, .tools = kTools, .thinking = true};
  EXPECT_TRUE(Contains(Load().Describe(), "Hadal's own wording"));
  EXPECT_TRUE(Contains(Rendered(chat), "\n{\"name\": \"f\"}\n"));
  EXPECT_TRUE(Rendered({.messages = {User("a")}, .thinking = true, .effort = Effort::kMax})
                  .starts_with("<s>Reasoning Effort: "));

  Write("encoding/encoding_dsv4.py",
        "\xEF\xBB\xBFTOOLS_TEMPLATE = '''{{{dsml_token}}}\r\n{tool_schemas}'''\r\n"
        "REASONING_EFFORT_MAX = 'M'\r\n");
  EXPECT_TRUE(Rendered(chat).starts_with("<s>\n\n{:}\n{\"name\": \"f\"}<User>"));
  chat.effort = Effort::kMax;
  EXPECT_TRUE(Rendered(chat).starts_with("<s>M\n"));
  EXPECT_TRUE(Contains(Load().Describe(), "REASONING_EFFORT_MAX"));

  EXPECT_TRUE(Rendered(chat, {.tool_instructions = Write("t", "T {{TOOLS}}")})
                  .starts_with("<s>M\n\nT {\"name\": \"f\"}<User>"));
  EXPECT_TRUE(FailsWith("{{TOOLS}}", [&] { Load({.tool_instructions = Write("t", "T")}); }));
}

TEST_F(CheckpointFolder, V41IsToldItsEffortAsANumber) {
  Write("config.json", R"({"model_type": "deepseek_v41"})");
  Conversation chat = {.messages = {User("a")}, .thinking = true};
  EXPECT_TRUE(Rendered(chat).starts_with("<s><System>Reasoning Effort: 75 (range 1-100, "));
  Write("encoding/encoding.py", "REASONING_EFFORT_TEMPLATE = ('E' '{budget}.')");
  for (const auto& [name, number] : {std::pair{"low", 50}, {"xhigh", 75}, {"max", 100}, {"7", 7}}) {
    chat.effort = *ParseEffort(name);
    EXPECT_EQ(Rendered(chat), fmt::format("<s><System>E{}.<User>a<Assistant><think>", number));
  }
}

}  // namespace
}  // namespace hadal
