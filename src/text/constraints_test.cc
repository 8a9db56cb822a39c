#include "text/constraints.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "base/testing/errors.h"
#include "base/testing/shared_data.h"
#include "text/grammar/rules.h"
#include "text/markers.h"
#include "text/prompt/call_writer.h"
#include "text/scan.h"
#include "text/testing/schemas.h"
#include "text/testing/vocabularies.h"
#include "text/testing/whole_reply.h"

namespace hadal {
namespace {

using Json = nlohmann::ordered_json;
using AnswerKind = AnswerFormat::Kind;
using Tokens = std::vector<int32_t>;

constexpr CallSyntax kSyntaxes[] = {CallSyntax::kFencedJson, CallSyntax::kBareJson,
                                    CallSyntax::kDsmlV32, CallSyntax::kDsmlV4,
                                    CallSyntax::kDsmlV41};

// One constraint, and ways to drive it.
class Subject {
 public:
  Subject(const ReplySyntax& reply, const AnswerFormat& format,
          const Tokenizer& tokenizer = MergingTokenizer())
      : tokenizer_(tokenizer),
        eos_(*tokenizer.FindAddedToken(marker::kEos)),
        constraints_(tokenizer, tokenizer.size() + 5, {&eos_, 1}),
        plan_(PlanConstraint(tokenizer, reply, format).value()),
        grammar_(constraints_.Compile(plan_)),
        mask_((tokenizer.size() + 5 + 31) / 32) {}

  // Whether the mask and Accept allow `text` and then the end. They must agree on each token.
  bool Allows(std::string_view text) {
    const auto constraint = constraints_.Start(plan_, *grammar_, {});
    Tokens tokens = tokenizer_.Encode(text);
    tokens.push_back(eos_);
    return std::ranges::all_of(tokens, [&](int32_t token) {
      const bool allowed = !constraint->FillMask(mask_) || InMask(token);
      EXPECT_EQ(constraint->Accept(token), allowed) << "token " << token << " of " << text;
      return allowed;
    });
  }

  bool IsFreeAfter(std::string_view text) {
    return !constraints_.Start(plan_, *grammar_, tokenizer_.Encode(text))->FillMask(mask_);
  }

  // `start`, then allowed tokens at random up to the end token. Drafts are tried on the way.
  Tokens Generate(std::mt19937_64& random, std::string_view start = "") {
    Tokens tokens = tokenizer_.Encode(start);
    const auto constraint = constraints_.Start(plan_, *grammar_, tokens);
    while (tokens.size() < 20000) {
      const int32_t token = Draw(*constraint, random);
      const std::vector<uint32_t> mask = mask_;
      int num_drafts = 0;
      while (num_drafts < 3 && constraint->Accept(Draw(*constraint, random))) ++num_drafts;
      constraint->Rollback(num_drafts);
      constraint->FillMask(mask_);
      EXPECT_TRUE(mask_ == mask && constraint->Accept(token));
      if (token == eos_) return tokens;
      tokens.push_back(token);
    }
    ADD_FAILURE() << "no end after " << tokenizer_.Decode(tokens).substr(0, 999);
    return tokens;
  }

 private:
  bool InMask(int32_t token) const { return (mask_[token / 32] >> token % 32 & 1) != 0; }

  // Half of the time it prefers tokens that close something.
  int32_t Draw(TokenConstraint& constraint, std::mt19937_64& random) {
    if (!constraint.FillMask(mask_)) return eos_;
    Tokens allowed;
    Tokens closing;
    for (int32_t token = 0; token < tokenizer_.size(); ++token) {
      if (!InMask(token)) continue;
      allowed.push_back(token);
      const std::string_view bytes = tokenizer_.TokenBytes(token);
      const bool markup = Contains(bytes, "DSML") || Contains(bytes, "calls▁end");
      if (markup || token == eos_ || Contains("</\"]},", bytes)) closing.push_back(token);
    }
    const Tokens& choices = closing.empty() || random() % 2 == 0 ? allowed : closing;
    const int32_t token = choices[random() % choices.size()];
    return std::ranges::count(tokenizer_.end_tokens(), token) > 0 ? eos_ : token;
  }

  const Tokenizer& tokenizer_;
  int32_t eos_;
  Constraints constraints_;
  ConstraintPlan plan_;
  std::shared_ptr<const Grammar> grammar_;
  std::vector<uint32_t> mask_;
};

WholeReply ReadReply(const ReplySyntax& syntax, const Tokens& tokens) {
  return ParseWholeReply(MergingTokenizer(), syntax, tokens);
}

Tool MakeTool(const std::string& name, std::string_view schema, bool strict = false) {
  return {name, fmt::format(R"({{"name": "{}", "parameters": {}}})", name, schema), strict};
}

std::string Block(CallSyntax syntax, const std::vector<ToolCall>& calls) {
  PromptText text;
  WriteCalls(syntax, calls, text);
  return MergingTokenizer().Decode(text.Tokenize(MergingTokenizer()));
}

constexpr std::string_view kCity = R"({"type": "object", "required": ["city"],
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}})";

TEST(Constraints, AnswersFitRandomSchemas) {
  std::mt19937_64 random;
  for (int i = 0; i < 20; ++i) {
    const Json schema = RandomSchema(random);
    const ReplySyntax syntax = {.start =
                                    i % 2 == 0 ? ReplyStart::kReasoning : ReplyStart::kAfterColon};
    Subject subject(syntax, {AnswerKind::kJsonSchema, schema.dump()});
    for (int sample = 0; sample < 3; ++sample) {
      const std::string answer = ReadReply(syntax, subject.Generate(random)).content;
      ASSERT_TRUE(Json::accept(answer) && IsValid(Json::parse(answer), schema))
          << answer << " for " << schema;
    }
  }
}

TEST(Constraints, ForcedCallsFitRandomSchemasInEverySyntax) {
  std::mt19937_64 random;
  for (int i = 0; i < 32; ++i) {
    const Json schemas = {{"f", RandomSchema(random)}, {"f2", RandomSchema(random)}};
    const bool named = i % 8 < 4;
    const ReplySyntax syntax = {
        .start = ReplyStart::kAnswer,
        .calls = kSyntaxes[i % 4],
        .tools = {MakeTool("f", schemas["f"].dump(), true), MakeTool("f2", schemas["f2"].dump())},
        .choice = named ? ToolChoice::kNamed : ToolChoice::kRequired,
        .named_tool = named ? "f" : ""};
    Subject subject(syntax, {});
    for (int sample = 0; sample < 2; ++sample) {
      const WholeReply reply = ReadReply(syntax, subject.Generate(random));
      ASSERT_TRUE(reply.content.empty() && !reply.calls.empty()) << reply.content;
      for (const auto& [id, name, arguments] : reply.calls) {
        ASSERT_TRUE(!named || name == "f");
        ASSERT_TRUE(Json::accept(arguments) && IsValid(Json::parse(arguments), schemas.at(name)))
            << arguments << " for " << schemas.at(name);
      }
    }
  }
}

TEST(Constraints, AllowsCallsAsThePromptWritesThem) {
  const ToolCall good = {.name = "go", .arguments = R"({"city": "</a> \"é\"\n", "days": 2})"};
  const ToolCall bad = {.name = "go", .arguments = R"({"days": "2"})"};
  for (const CallSyntax calls : kSyntaxes) {
    ReplySyntax syntax = {ReplyStart::kAnswer, calls, {MakeTool("go", kCity), {"stop", "{}"}}};
    Subject loose(syntax, {});
    EXPECT_TRUE(loose.Allows("Well." + Block(calls, {good, bad, {.name = "stop"}})));
    EXPECT_FALSE(loose.Allows(Block(calls, {{.name = "fly"}})));
    EXPECT_FALSE(loose.Allows(Block(calls, {good}) + "Done."));

    syntax.tools[0].strict = true;
    Subject strict(syntax, {});
    EXPECT_TRUE(strict.Allows(Block(calls, {good})));
    EXPECT_FALSE(strict.Allows(Block(calls, {bad})));

    Subject either(syntax, {AnswerKind::kRegex, "yes|no"});
    EXPECT_TRUE(either.Allows("no") && either.Allows(Block(calls, {good})));
    EXPECT_FALSE(either.Allows("maybe"));

    syntax.choice = ToolChoice::kRequired;
    Subject forced(syntax, {});
    EXPECT_TRUE(forced.Allows(Block(calls, {good, {.name = "stop"}})));
    EXPECT_FALSE(forced.Allows(Block(calls, {{.name = "stop", .arguments = good.arguments}})));
    EXPECT_FALSE(forced.Allows("No."));
  }
}

TEST(Constraints, UnderAutoTheReplyIsFreeUntilACallBeginsAndTheCallIsWellFormed) {
  std::mt19937_64 random;
  for (const CallSyntax calls : kSyntaxes) {
    // No schema may fail such a request, not even a strict tool's.
    const ReplySyntax syntax = {
        ReplyStart::kReasoning,
        calls,
        {MakeTool("f", IsDsml(calls) ? "[]" : R"({"properties": {"a": {"type": "?"}}})", true)}};
    Subject subject(syntax, {});
    const std::string opening = IsDsml(calls) ? "<｜DSML｜" : std::string(marker::kCallsBegin);
    EXPECT_TRUE(subject.IsFreeAfter("Hm " + opening));
    EXPECT_TRUE(
        subject.IsFreeAfter(fmt::format("</think>It is ｜DSML｜, `{0}` or \"{0}", opening)));
    EXPECT_TRUE(subject.Allows("Hm</think>No call."));
    for (int sample = 0; sample < 5; ++sample) {
      const WholeReply reply =
          ReadReply(syntax, subject.Generate(random, "Hm</think>So:" + opening));
      EXPECT_EQ(reply.content, "So:");
      ASSERT_FALSE(reply.calls.empty());
      for (const ToolCall& call : reply.calls) {
        EXPECT_TRUE(call.name == "f" && call.arguments.starts_with('{') &&
                    Json::accept(call.arguments))
            << call.arguments;
      }
    }
  }
}

TEST(Constraints, ReasoningIsFreeButCannotEndTheReply) {
  Subject thinking({ReplyStart::kReasoning}, {AnswerKind::kChoice, "", {"yes", "no"}});
  EXPECT_TRUE(thinking.Allows("Hm, <｜User｜> {</think>\n\nyes"));
  EXPECT_FALSE(thinking.Allows("yes"));
  EXPECT_FALSE(thinking.Allows("</think>yes, yes"));

  Subject undecided({ReplyStart::kUndecided}, {AnswerKind::kEbnf, R"(root ::= "a" root? "b")"});
  EXPECT_TRUE(undecided.Allows("<think>Hm</think>aabb") && undecided.Allows("ab"));
  EXPECT_FALSE(undecided.Allows("<think>Hm</think>aab") || undecided.Allows("Hm</think>ab"));
}

TEST(Constraints, AStringArgumentMayHoldMarkupUpToItsLimit) {
  for (const int most : {4, 300}) {
    const ReplySyntax syntax = {
        .calls = CallSyntax::kDsmlV4,
        .tools = {MakeTool("f", fmt::format(R"({{"properties": {{"a": {{"minLength": 2,
                                                "maxLength": {}}}}}}})",
                                            most))},
        .choice = ToolChoice::kRequired};
    Subject subject(syntax, {});
    for (const int length : {1, 2, most - 1, most, most + 1, most + 2}) {
      const std::string arguments = R"({"a": "<)" + std::string(length - 1, 'x') + "\"}";
      EXPECT_EQ(subject.Allows(Block(syntax.calls, {{.name = "f", .arguments = arguments}})),
                length >= 2 && length <= most)
          << length;
    }
  }
}

TEST(Constraints, OnlyAStrictToolsSchemaCanFailAForcedCall) {
  for (const char* schema : {R"({"properties": {"a": {"pattern": "(.)\\1"}}})",
                             R"({"properties": {"a": {"pattern": "(unclosed"}}})",
                             R"({"properties": {"a": {"type": "text"}}})", R"({"$ref": "#"})"}) {
    for (const CallSyntax calls : kSyntaxes) {
      ReplySyntax syntax = {ReplyStart::kAnswer, calls, {MakeTool("f", schema)}};
      syntax.choice = ToolChoice::kRequired;
      EXPECT_TRUE(Subject(syntax, {}).Allows(Block(calls, {{"", "f", R"({"a": "b"})"}}))) << schema;
      syntax.tools[0].strict = true;
      EXPECT_TRUE(FailsWith("tool \"f\"", [&] { Subject(syntax, {}); })) << schema;
    }
  }
}

TEST(Constraints, AContinuedAnswerCountsWhatWasWritten) {
  AnswerFormat format = {.kind = AnswerKind::kRegex, .source = "a+b.", .written = "aa"};
  Subject subject({}, format);
  EXPECT_TRUE(subject.Allows("bé"));
  EXPECT_FALSE(subject.Allows("b｜DSML｜") || subject.Allows("\nb."));
  format.written = "c";
  EXPECT_TRUE(FailsWith("does not fit", [&] { Subject({}, format).Allows(""); }));
}

TEST(Constraints, CallsAreSpelledOutInAVocabularyWithoutTheirTokens) {
  const Tokenizer tokenizer(TokenizerFile({}, {marker::kEos}), nlohmann::json::object());
  ReplySyntax syntax = {ReplyStart::kAnswer, CallSyntax::kFencedJson, {MakeTool("go", kCity)}};
  EXPECT_FALSE(PlanConstraint(tokenizer, syntax, {}));
  syntax.choice = ToolChoice::kRequired;
  const ToolCall call = {.name = "go", .arguments = R"({"city": ""})"};
  EXPECT_TRUE(Subject(syntax, {}, tokenizer).Allows(Block(syntax.calls, {call})));
}

TEST(Constraints, ARegexMayHaveUnicodePropertiesAndALookahead) {
  Subject subject({}, {AnswerKind::kRegex, R"((?!x)[\p{L} ]+)"});
  EXPECT_TRUE(subject.Allows("São 北京"));
  EXPECT_FALSE(subject.Allows("p{L}") || subject.Allows("xy") || subject.Allows("a1"));
}

TEST(Constraints, RefusesARegexThatItCannotFollow) {
  for (const std::string& pattern :
       {std::string("(a"), std::string("(?=a)b"), std::string(kMaxPatternBytes + 1, 'a')}) {
    EXPECT_THROW(Subject({}, {AnswerKind::kRegex, pattern}), Error) << pattern.substr(0, 9);
  }
}

using RealVocabulary = SharedDataTest;

TEST_F(RealVocabulary, AllowsACallAsItsTokenizerCutsIt) {
  const ReplySyntax syntax = {.start = ReplyStart::kReasoning,
                              .calls = CallSyntax::kDsmlV4,
                              .tools = {MakeTool("go", kCity)},
                              .choice = ToolChoice::kRequired};
  const ToolCall call = {.name = "go", .arguments = R"({"city": "<b>北京</b>", "days": 12})"};
  EXPECT_TRUE(Subject(syntax, {}, RealTokenizer("v4"))
                  .Allows("Hm.</think>" + Block(syntax.calls, {call, call})));
}

TEST_F(RealVocabulary, AllowsABoundedStringAsItsTokenizerCutsIt) {
  const std::string line =
      "if (a) {\n\treturn \"北京…\" + 'C:\\dir';\n}  // 🦩。\n\n";  // 45 characters.
  Subject subject({}, {AnswerKind::kJsonSchema, R"({"minLength": 50, "maxLength": 135})"},
                  RealTokenizer("v4"));
  EXPECT_TRUE(subject.Allows(Json(line + line + line).dump()));
  EXPECT_FALSE(subject.Allows(Json(line + line + line + "a").dump()));
  EXPECT_FALSE(subject.Allows(Json(line).dump()));
}

}  // namespace
}  // namespace hadal
