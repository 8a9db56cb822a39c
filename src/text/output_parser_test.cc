#include "text/output_parser.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "text/json_text.h"
#include "text/markers.h"
#include "text/prompt/call_writer.h"
#include "text/scan.h"
#include "text/testing/vocabularies.h"
#include "text/utf8.h"

namespace hadal {
namespace {

using enum CallSyntax;
using Kind = OutputDelta::Kind;
using Strings = std::vector<std::string>;

struct Reply {
  std::string reasoning;
  std::string content;
  Strings calls;  // Each is a name followed by its arguments.
  bool made_calls = false;
  std::string stop;

  bool operator==(const Reply&) const = default;
};

void PrintTo(const Reply& reply, std::ostream* out) {
  *out << testing::PrintToString(
      std::tie(reply.reasoning, reply.content, reply.calls, reply.made_calls, reply.stop));
}

ReplySyntax Syntax(ReplyStart start, CallSyntax calls = kNone) {
  return {.start = start,
          .calls = calls,
          .tools = {{"f", R"({"parameters":{"properties":{"a":{"type":["string","null"]}}}})"},
                    {"g", R"({"parameters":{"properties":{"arguments":{}}}})"}}};
}

ReplySyntax Thinking(CallSyntax calls = kNone) { return Syntax(ReplyStart::kReasoning, calls); }
ReplySyntax Answering(CallSyntax calls = kNone) { return Syntax(ReplyStart::kAnswer, calls); }

void Collect(const std::vector<OutputDelta>& deltas, Reply& reply) {
  for (const auto& [kind, text, index] : deltas) {
    EXPECT_FALSE(text.empty());
    EXPECT_EQ(ValidUtf8Prefix(text), text.size());
    if (kind == Kind::kReasoning) reply.reasoning += text;
    if (kind == Kind::kContent) reply.content += text;
    if (kind == Kind::kCallName) reply.calls.emplace_back();
    if (kind == Kind::kCallName || kind == Kind::kCallArguments) {
      ASSERT_EQ(index + 1, reply.calls.size());
      reply.calls.back() += text;
    }
  }
}

// Pushes up to `max_step` tokens at a time.
Reply ParseTokens(OutputParser parser, std::span<const int32_t> tokens, size_t max_step) {
  std::mt19937 random(tokens.size());
  Reply reply;
  while (!tokens.empty() && !parser.stopped()) {
    std::vector<OutputDelta> deltas;
    const size_t step = std::min<size_t>(tokens.size(), 1 + random() % max_step);
    tokens = tokens.subspan(parser.Push(tokens.first(step), deltas));
    Collect(deltas, reply);
  }
  std::vector<OutputDelta> deltas;
  parser.Finish(deltas);
  Collect(deltas, reply);
  reply.made_calls = parser.made_calls();
  reply.stop = parser.matched_stop().value_or("");
  return reply;
}

// Also checks that the reply is the same however the text is tokenized and the tokens are grouped,
// and when the vocabulary has no control tokens at all.
Reply Parse(const ReplySyntax& syntax, const std::string& text, const ParserOptions& options = {}) {
  static const Tokenizer without_control_tokens(TokenizerFile({{"\n", "\n"}, {">", "\n"}}),
                                                nlohmann::json::object());
  const auto parse = [&](const Tokenizer& tokenizer, size_t max_step) {
    return ParseTokens({tokenizer, syntax, options}, tokenizer.Encode(text), max_step);
  };
  Reply reply = parse(ByteTokenizer(), 1);
  EXPECT_EQ(parse(MergingTokenizer(), 6), reply) << text;
  EXPECT_EQ(parse(MergingTokenizer(), 1 << 30), reply) << text;
  EXPECT_EQ(parse(without_control_tokens, 3), reply) << text;
  return reply;
}

std::string Calls(CallSyntax syntax, const std::vector<ToolCall>& calls) {
  PromptText text;
  WriteCalls(syntax, calls, text);
  return text.Spelling();
}

// Writes the DSML token for each "@".
std::string Dsml(std::string_view text) { return ReplaceAll(text, "@", marker::kDsml); }

const std::string kInvoke =
    Dsml("<@invoke name=\"f\">\n<@parameter name=\"a\" string=\"true\">x</@parameter>\n</@invoke>");
const std::string kBlock = Dsml("<@tool_calls>\n") + kInvoke + Dsml("\n</@tool_calls>");
const Strings kOneCall = {R"(f{"a": "x"})"};

std::string ArgumentsOf(std::string_view tool, std::string_view parameters) {
  const Reply reply =
      Parse(Answering(kDsmlV4),
            Dsml(fmt::format("<@tool_calls>\n<@invoke name=\"{}\">\n{}\n</@invoke>\n</@tool_calls>",
                             tool, parameters)));
  EXPECT_TRUE(reply.made_calls);
  return reply.calls.at(0).substr(tool.size());
}

TEST(OutputParser, TheFirstStateDecidesWhatIsReasoning) {
  EXPECT_EQ(Parse(Thinking(), "r\n</think>\n\n a"), (Reply{"r\n", " a"}));
  EXPECT_EQ(Parse(Thinking(), "unfinished"), (Reply{"unfinished"}));
  EXPECT_EQ(Parse(Answering(), "a </think> b"), (Reply{"", "a </think> b"}));
  EXPECT_EQ(Parse(Syntax(ReplyStart::kUndecided), "<think>\nr</think>a"), (Reply{"r", "a"}));
  EXPECT_EQ(Parse(Syntax(ReplyStart::kUndecided), "a<think>"), (Reply{"", "a<think>"}));
  EXPECT_EQ(Parse(Syntax(ReplyStart::kAfterColon), " a 🦩!"), (Reply{"", "a 🦩!"}));
  EXPECT_EQ(Parse({}, "\n </think>a"), (Reply{"", "\n </think>a"}));
}

TEST(OutputParser, OnlyTheRealTokensAreMarkers) {
  const std::string text = "r</think>" + kBlock;
  std::vector<int32_t> spelled;
  ByteTokenizer().AppendPlain(text, spelled);
  EXPECT_EQ(ParseTokens({ByteTokenizer(), Thinking(kDsmlV4)}, spelled, 4), (Reply{text}));
}

TEST(OutputParser, CountsReasoningTokensAndHidesEos) {
  OutputParser parser(ByteTokenizer(), Thinking());
  std::vector<OutputDelta> deltas;
  parser.Push(ByteTokenizer().Encode("abc</think>de<｜end▁of▁sentence｜>"), deltas);
  EXPECT_EQ(deltas, (std::vector<OutputDelta>{{Kind::kReasoning, "abc"}, {Kind::kContent, "de"}}));
  EXPECT_EQ(parser.num_reasoning_tokens(), 4);
}

TEST(OutputParser, StopStringsApplyOnlyToContent) {
  EXPECT_EQ(Parse(Thinking(), "Q: r</think>a Q: b", {.stop = {"Q:"}}),
            (Reply{.reasoning = "Q: r", .content = "a ", .stop = "Q:"}));
  EXPECT_EQ(Parse(Answering(kDsmlV4), "a\n\n" + kBlock, {.stop = {"\n", "x", "ab"}}),
            (Reply{"", "a", kOneCall, true}));
}

TEST(OutputParser, TheStopThatEndsFirstWinsAndPartialOnesAreReleased) {
  EXPECT_EQ(Parse({}, "aaabcd", {.stop = {"abcd", "aab", "", "b"}}),
            (Reply{.content = "a", .stop = "aab"}));
  EXPECT_EQ(Parse({}, "你好吗", {.stop = {"好"}, .include_stop = true}),
            (Reply{.content = "你好", .stop = "好"}));
  EXPECT_EQ(Parse({}, "a<en", {.stop = {"<end>"}}), (Reply{.content = "a<en"}));
}

TEST(OutputParser, ReportsHowManyTokensItUsedBeforeAStop) {
  OutputParser parser(ByteTokenizer(), {}, {.stop = {"b"}});
  std::vector<OutputDelta> deltas;
  EXPECT_EQ(parser.Push(ByteTokenizer().Encode("abcd"), deltas), 2);
  EXPECT_TRUE(parser.stopped());
}

TEST(OutputParser, TheAttributeDecidesAValuesType) {
  const auto value = [](std::string_view attribute, std::string_view text) {
    return ArgumentsOf("f",
                       fmt::format("<@parameter name=\"a\"{}>{}</@parameter>", attribute, text));
  };
  EXPECT_EQ(value(R"( string="true")", "007"), R"({"a": "007"})");
  EXPECT_EQ(value(R"( string="true")", "make 2>&1\n</x \"\\"), R"({"a": "make 2>&1\n</x \"\\"})");
  EXPECT_EQ(value(R"( string="false")", " [1,null]\n"), R"({"a": [1, null]})");
  EXPECT_EQ(value(R"( string="false")", "not json"), R"({"a": "not json"})");
  EXPECT_EQ(value("", "5"), R"({"a": 5})");
  EXPECT_EQ(ArgumentsOf("f", ""), "{}");
}

TEST(OutputParser, UnwrapsArgumentsOnlyIfTheToolHasNoSuchParameter) {
  const std::string wrapped = R"(<@parameter name="arguments" string="false">{"a":1}</@parameter>)";
  EXPECT_EQ(ArgumentsOf("f", wrapped), R"({"a": 1})");
  EXPECT_EQ(ArgumentsOf("g", wrapped), R"({"arguments": {"a": 1}})");
  EXPECT_EQ(ArgumentsOf("f", wrapped + R"(<@parameter name="b" string="true"></@parameter>)"),
            R"({"arguments": {"a": 1}, "b": ""})");
  const std::string json = R"({"arguments": {"a": 1}})";
  EXPECT_EQ(Parse(Answering(kBareJson), Calls(kBareJson, {{"", "f", json}, {"", "g", json}})).calls,
            (Strings{R"(f{"a": 1})", "g" + json}));
}

TEST(OutputParser, RecoversSlightlyWrongCalls) {
  for (const std::string& block :
       {kInvoke, Dsml("<@toolcalls>\n") + kInvoke + Dsml("\n</@tool_calls>"),
        "<tool_calls>\n" + kInvoke + "\n</tool_calls>", Dsml("<@tool_calls>") + kInvoke,
        ReplaceAll(kBlock, Dsml("</@invoke>"), "")}) {
    EXPECT_EQ(Parse(Answering(kDsmlV4), "a\n\n" + block), (Reply{"", "a", kOneCall, true}));
  }
  for (const char* ending : {"", "\n</think>\n"}) {
    EXPECT_EQ(Parse(Thinking(kDsmlV4), "r\n\n" + kBlock + ending),
              (Reply{"r", "", kOneCall, true}));
  }
  EXPECT_EQ(
      Parse(Answering(kBareJson), "<｜tool▁call▁begin｜>f<｜tool▁sep｜><｜tool▁call▁end｜>").calls,
      Strings{"f{}"});
}

TEST(OutputParser, QuotedMarkupAndTagsWithoutTheTokenStayText) {
  for (const std::string& text : {"Like so:\n```\n" + kBlock + "\n```", "Write `" + kBlock + "`.",
                                  "\"" + kBlock + "\" is one", Dsml("It is `@`."),
                                  std::string("a\n\n<function_calls>\n<invoke>")}) {
    EXPECT_EQ(Parse(Answering(kDsmlV4), text), (Reply{"", text}));
  }
}

TEST(OutputParser, MarkupThatIsNoCallIsNoContentEither) {
  for (const std::string& markup :
       {Dsml("<@tool_calls>"), Dsml("\n\n<@tool_c"), kInvoke.substr(0, kInvoke.size() - 1),
        ReplaceAll(kInvoke, "\"f\"", "\"h\""), Dsml("</@parameter>\n</@invoke>"), Dsml("@")}) {
    EXPECT_EQ(Parse(Answering(kDsmlV4), "a" + markup), (Reply{"", "a"})) << markup;
  }
  EXPECT_EQ(Parse(Answering(kDsmlV4), kInvoke + "Done."), (Reply{"", "Done.", kOneCall, true}));
  EXPECT_EQ(Parse(Answering(kBareJson), "a<｜tool▁sep｜>b<｜tool▁call▁end｜>"), (Reply{"", "ab"}));
  const auto made_up = ByteTokenizer().Encode("<｜tool▁output▁begin｜>a<｜tool▁output▁end｜>");
  EXPECT_EQ(ParseTokens({ByteTokenizer(), Answering(kBareJson)}, made_up, 1), (Reply{"", "a"}));
}

TEST(OutputParser, WithNoToolsACallIsDroppedUnlessSpecialTokensAreKept) {
  for (const CallSyntax calls : {kFencedJson, kBareJson, kDsmlV32, kDsmlV4, kDsmlV41}) {
    const ReplySyntax syntax = {.start = ReplyStart::kAnswer, .unwanted_calls = calls};
    const std::string text = "a" + Calls(calls, {{"", "f", R"({"a": "x"})"}});
    EXPECT_EQ(Parse(syntax, text), (Reply{"", "a"}));
    EXPECT_EQ(Parse(syntax, text, {.special = SpecialTokens::kKeep}), (Reply{"", text}));
  }
  EXPECT_EQ(Parse({}, kBlock), (Reply{"", kBlock}));
}

TEST(OutputParser, ADraftInTheReasoningIsNotACall) {
  for (const std::string& draft : {kBlock, kBlock + " maybe", kInvoke.substr(0, 70)}) {
    EXPECT_EQ(Parse(Thinking(kDsmlV4), draft + "</think>a"), (Reply{draft, "a"}));
    EXPECT_EQ(Parse(Thinking(kDsmlV4), fmt::format("{}</think>\n\n{}", draft, kBlock)),
              (Reply{draft, "", kOneCall, true}));
  }
}

TEST(OutputParser, ACutOffCallIsNotFinishedAndLeaksNoMarkup) {
  for (const CallSyntax syntax : {kFencedJson, kBareJson, kDsmlV32, kDsmlV4, kDsmlV41}) {
    const std::string arguments = R"({"cmd": "make 2>&1", "n": [1, 2]})";
    const auto tokens = ByteTokenizer().Encode(Calls(syntax, {{"", "f", arguments}}));
    const size_t opened = IsDsml(syntax) ? 4 : 1;
    for (size_t size = opened; size <= tokens.size(); ++size) {
      const Reply reply =
          ParseTokens({ByteTokenizer(), Answering(syntax)}, std::span(tokens).first(size), 3);
      const std::string call = reply.calls.empty() ? "" : reply.calls[0];
      EXPECT_EQ(reply.content, "");
      EXPECT_TRUE(("f" + arguments).starts_with(call)) << call;
      EXPECT_TRUE(!reply.made_calls || call == "f" + arguments) << call;
    }
  }
}

TEST(OutputParser, StreamsAStringArgumentBeforeItEnds) {
  OutputParser parser(ByteTokenizer(), Answering(kDsmlV4));
  std::vector<OutputDelta> deltas;
  parser.Push(ByteTokenizer().Encode(kBlock.substr(0, kBlock.find("x</") + 3)), deltas);
  EXPECT_EQ(deltas, (std::vector<OutputDelta>{{Kind::kCallName, "f"},
                                              {Kind::kCallArguments, R"({"a": "x)"}}));
}

TEST(OutputParser, StopsAfterOneCallWhenParallelCallsAreOff) {
  const std::string two = Calls(kDsmlV4, {{"", "f", R"({"a": "x"})"}, {"", "g", "{}"}});
  EXPECT_EQ(Parse(Answering(kDsmlV4), two, {.parallel_calls = false}),
            (Reply{"", "", kOneCall, true}));
}

TEST(OutputParser, FinishesACallThatThePromptOpened) {
  for (const CallSyntax calls : {kFencedJson, kBareJson, kDsmlV32, kDsmlV4, kDsmlV41}) {
    for (const char* name : {"", "f"}) {
      PromptText opening;
      WriteForcedCall(calls, name, opening);
      const std::string whole = Calls(calls, {{"", "f", R"({"a": "x"})"}});
      ASSERT_TRUE(whole.starts_with(opening.Spelling()));
      ReplySyntax syntax = Answering(calls);
      syntax.opening = opening.Tokenize(ByteTokenizer());
      const auto rest = ByteTokenizer().Encode(whole.substr(opening.Spelling().size()));
      EXPECT_EQ(ParseTokens({ByteTokenizer(), syntax}, rest, 2), (Reply{"", "", kOneCall, true}));
    }
  }
}

std::string RandomText(const Strings& fragments, size_t max_fragments, std::mt19937& random) {
  std::string text;
  for (size_t i = random() % (max_fragments + 1); i > 0; --i) {
    text += fragments[random() % fragments.size()];
  }
  return text;
}

TEST(OutputParser, ReadsBackWhateverTheEncoderWrites) {
  const Strings fragments = {"a",  " ",  "\n",  ".", "<",    "</", ">",
                             "\"", "\\", "```", "}", " 🦩!", "1"};
  std::mt19937 random(3);
  const auto text = [&] { return RandomText(fragments, 6, random); };
  for (int round = 0; round < 400; ++round) {
    const CallSyntax syntax =
        std::array{kFencedJson, kBareJson, kDsmlV32, kDsmlV4, kDsmlV41}[round % 5];
    Reply wanted = {.reasoning = text(), .content = "a" + text()};
    std::vector<ToolCall> calls(random() % 3);
    for (ToolCall& call : calls) {
      const nlohmann::json arguments = {{"a", text()}, {"b", {text(), 1.5, nullptr}}};
      call = {.name = "f", .arguments = *ToPromptJson(arguments.dump())};
      wanted.calls.push_back(call.name + call.arguments);
      wanted.made_calls = true;
    }
    ASSERT_EQ(Parse(Thinking(syntax),
                    wanted.reasoning + "</think>" + wanted.content + Calls(syntax, calls)),
              wanted);
  }
}

TEST(OutputParser, JumbledMarkupParsesTheSameForEveryCutAndGivesValidJson) {
  const Strings dsml = {kInvoke,
                        Dsml("<@tool_calls>"),
                        Dsml("</@tool_calls>"),
                        Dsml("<@invoke name=\"f\">"),
                        Dsml("</@invoke>"),
                        Dsml("<@parameter name=\"arguments\">"),
                        Dsml("<@parameter name=\"a\" string=\"true\">"),
                        Dsml("</@parameter>"),
                        Dsml("<@"),
                        Dsml("@")};
  const Strings json = {"<｜tool▁calls▁begin｜>",
                        "<｜tool▁calls▁end｜>",
                        "<｜tool▁call▁begin｜>",
                        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n",
                        "<｜tool▁call▁end｜>",
                        "<｜tool▁sep｜>",
                        "```json"};
  const Strings common = {"<think>", "</think>", "\n", "\n\n", "f", "{}", "`", "<", " 🦩!", "stop"};
  std::mt19937 random(4);
  for (int round = 0; round < 3000 && !HasFailure(); ++round) {
    const CallSyntax calls = std::array{kDsmlV4, kFencedJson, kDsmlV4, kBareJson}[round % 4];
    Strings fragments = IsDsml(calls) ? dsml : json;
    fragments.insert(fragments.end(), common.begin(), common.end());
    const auto start =
        std::array{ReplyStart::kAnswer, ReplyStart::kReasoning, ReplyStart::kUndecided}[round % 3];
    const std::string text = RandomText(fragments, 12, random);
    const Reply reply = Parse(Syntax(start, calls), text, {.stop = {"stop"}});
    EXPECT_TRUE(Contains(text, "`") || !Contains(reply.content, "｜")) << text;
    if (!IsDsml(calls) || !reply.made_calls) continue;
    for (const std::string& call : reply.calls) {
      EXPECT_TRUE(nlohmann::json::accept(call.substr(1))) << call;
    }
  }
}

}  // namespace
}  // namespace hadal
