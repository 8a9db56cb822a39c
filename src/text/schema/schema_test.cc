#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "base/testing/errors.h"
#include "text/constraints.h"
#include "text/grammar/schema_rule.h"
#include "text/markers.h"
#include "text/schema/numbers.h"
#include "text/schema/pattern.h"
#include "text/testing/vocabularies.h"

namespace hadal {
namespace {

using Samples = std::vector<std::string>;

// Holds JSON texts to the compiled grammar of a schema, through its masks.
void ExpectGrammar(const std::string& schema, const Samples& allowed, const Samples& refused,
                   bool strict = true) {
  const Tokenizer& tokenizer = MergingTokenizer();
  const int32_t eos = *tokenizer.FindAddedToken(marker::kEos);
  Constraints constraints(tokenizer, tokenizer.size(), {&eos, 1});
  const AnswerFormat format = {AnswerFormat::Kind::kJsonSchema, schema, {}, strict};
  const ConstraintPlan plan = PlanConstraint(tokenizer, {}, format).value();
  const auto grammar = constraints.Compile(plan);
  const auto allows = [&](const std::string& text) {
    const auto constraint = constraints.Start(plan, *grammar, {});
    std::vector<int32_t> tokens = tokenizer.Encode(text);
    tokens.push_back(eos);
    std::vector<uint32_t> mask((tokenizer.size() + 31) / 32);
    return std::ranges::all_of(tokens, [&](int32_t token) {
      constraint->FillMask(mask);
      return (mask[token / 32] >> token % 32 & 1) != 0 && constraint->Accept(token);
    });
  };
  for (const std::string& text : allowed) EXPECT_TRUE(allows(text)) << text << " for " << schema;
  for (const std::string& text : refused) EXPECT_FALSE(allows(text)) << text << " for " << schema;
}

void ExpectPattern(std::string_view pattern, const Samples& matched, const Samples& unmatched) {
  Allowance allowance;
  const Automaton automaton = PatternAutomaton(pattern, allowance);
  for (const std::string& text : matched) EXPECT_TRUE(automaton.Matches(text)) << pattern << text;
  for (const std::string& text : unmatched)
    EXPECT_FALSE(automaton.Matches(text)) << pattern << text;
}

TEST(Pattern, MatchesAnywhereUnlessAnchored) {
  ExpectPattern(R"(\S)", {"Lima", " a\n"}, {"", " \t\u00a0"});
  ExpectPattern("^a|b$", {"ax", "xb"}, {"xa", "bx"});
  ExpectPattern("(^|,)a{2,3}?(,|$)", {"aa", "x,aaa,y"}, {"a", "xaa", "aaaa"});
  ExpectPattern("^$", {""}, {"\n"});
  ExpectPattern("", {"", "a"}, {});
}

TEST(Pattern, ReadsClassesEscapesAndProperties) {
  ExpectPattern(R"(^[\p{L} ]+$)", {"São Paulo", "北京"}, {"p{L}", "1"});
  ExpectPattern(R"(^\P{Lu}\p{Nd}$)", {"a٣"}, {"A3"});
  ExpectPattern(R"(^[^\w-.][a-]\x41\u00e9\ud83e\udda9\u{1F9A9}\.{x}$)", {"!-Aé🦩🦩.{x}"},
                {"--Aé🦩🦩.{x}"});
  ExpectPattern("^(?<year>.)(?P<day>[^])$", {"a\n"}, {"\na"});
}

TEST(Pattern, ALookaheadAtTheStartIsEnforced) {
  ExpectPattern(R"(^(?!-)(?=.*\d)(?!.*--)[a-z\d-]+$)", {"a-1"}, {"-1", "ab", "1--a", "1_"});
}

TEST(Pattern, RefusesWhatNoSmallAutomatonCanFollow) {
  for (const char* pattern : {"(a)\\1", "a(?=b)", "(?<=a)b", "\\bword", "(?i)a", "[b-a]", "(a",
                              "a)", "*", "\\p{Klingon}", "a.{20}$", "((){99999}){99999}"}) {
    Allowance allowance;
    EXPECT_THROW(PatternAutomaton(pattern, allowance), Unenforceable) << pattern;
  }
}

TEST(Pattern, FormatsKnowTheCalendarAndTheirSyntax) {
  ExpectPattern(*FormatPattern("date"), {"2024-02-29", "2000-02-29", "2026-12-31"},
                {"1900-02-29", "2026-04-31"});
  ExpectPattern(*FormatPattern("date-time"), {"2026-01-02T03:04:05.6+01:00"}, {"2026-01-02"});
  ExpectPattern(*FormatPattern("ipv6"), {"::", "::1", "a:b::c", "1:2:3:4:5:6:7:8"}, {"1::2::3"});
  ExpectPattern(*FormatPattern("uri"), {"https://a.example/b?c=%20#d"}, {"a b", "/b"});
  ExpectPattern(*FormatPattern("email"), {"a.b+c@d.example"}, {"a..b@c", "a@"});
}

TEST(Numbers, AutomataAgreeWithArithmetic) {
  std::mt19937 random(1);
  // Quarters are exact in binary, and their squares spread over several magnitudes.
  const auto draw = [&] {
    const int root = static_cast<int>(random() % 45) - 22;
    return root * std::abs(root) / 4.0;
  };
  for (int round = 0; round < 200; ++round) {
    Allowance allowance;
    const double bound = draw();
    const auto relation = static_cast<Relation>(round % 5);
    const Automaton compared = NumbersThatAre(relation, DecimalText(bound), allowance);
    const Automaton multiples = MultiplesOf("0.75", allowance);
    for (const double number : {bound, -bound, bound + 0.25, bound * 10, 0.0, draw(), draw()}) {
      const std::array holds = {number < bound, number <= bound, number == bound, number >= bound,
                                number > bound};
      for (const std::string& text : {DecimalText(number), fmt::format("{:.3f}", number)}) {
        ASSERT_EQ(compared.Matches(text), holds[round % 5]) << text << " and " << bound;
        ASSERT_EQ(multiples.Matches(text), std::fmod(number, 0.75) == 0) << text;
      }
    }
  }
}

TEST(SchemaGrammar, AnEscapeIsOneCharacterOfABoundedString) {
  for (const auto& [least, most] : {std::pair(0, 3), {2, 2}, {1, 200}, {520, 530}}) {
    Samples allowed;
    Samples refused = {"\"a\tb\""};
    for (const int length : {least - 1, least, most, most + 1}) {
      if (length < 0) continue;
      for (const int period : {1, 3, 1000}) {
        constexpr std::array kEscapes = {"\\n", "\\\"", "\\u00e9", "\\ud83e\\udda9"};
        std::string text = "\"";
        for (int i = 1; i <= length; ++i) text += i % period == 0 ? kEscapes[i % 4] : "é";
        (length >= least && length <= most ? allowed : refused).push_back(text + '"');
      }
    }
    ExpectGrammar(fmt::format(R"({{"minLength": {}, "maxLength": {}}})", least, most), allowed,
                  refused);
  }
  ExpectGrammar(R"({"minLength": 2})", {R"("a\n\"")"}, {R"("\n")"});
}

TEST(SchemaGrammar, APatternIsAboutTheStringAndNotItsSpelling) {
  ExpectGrammar(R"({"pattern": "^\".*\n$", "maxLength": 4})", {R"("\"é\\\n")"},
                {"\"\"\n\"", R"("\"abc\n")", R"("\"\\n")"});
  ExpectGrammar(R"({"pattern": "^\\p{L}+$"})", {R"("Lima北京")"}, {R"("a1")", R"("a、")"});
}

TEST(SchemaGrammar, KeywordsBesideAReferenceOrAChoiceHoldToo) {
  ExpectGrammar(R"({"$defs": {"n": {"$anchor": "n", "type": "integer", "minimum": 2}},
                    "allOf": [{"$ref": "#n"}, {"multipleOf": 2}], "exclusiveMaximum": 6})",
                {"2", "4"}, {"0", "3", "6", "4.5"});
  ExpectGrammar(R"({"properties": {"a": {"type": "null"}, "b": {"type": "null"}},
                    "oneOf": [{"required": ["a"]}, {"required": ["b"]}]})",
                {R"({"a": null})", R"({"b":null})"}, {"{}", R"({"a": null, "b": null})"});
  ExpectGrammar(R"({"enum": [1, "a", "abc", null], "type": "string", "maxLength": 2})", {"\"a\""},
                {"1", "\"abc\"", "null"});
}

TEST(SchemaGrammar, OneOfAndNotExclude) {
  ExpectGrammar(R"({"oneOf": [{"type": "integer"}, {"minimum": 2}]})", {"1", "2.5"}, {"3", "3.0"});
  ExpectGrammar(R"({"type": ["string", "null"], "not": {"enum": ["a", null]}})", {"\"ab\""},
                {"\"a\"", "null", R"("\u0061")"});
  ExpectGrammar(R"({"oneOf": [{"properties": {"k": {"const": 1}}, "required": ["k"]},
                              {"properties": {"k": {"const": 2}, "x": {}}, "required": ["k"]}]})",
                {R"({"k": 1})", R"({"k": 2, "x": []})"}, {R"({"k": 3})"});
}

TEST(SchemaGrammar, FurtherMembersFollowTheirNames) {
  ExpectGrammar(R"({"properties": {"a": {"type": "null"}}, "maxProperties": 2,
                    "patternProperties": {"x": {"type": "boolean"}},
                    "additionalProperties": {"type": "integer"}})",
                {"{ }", R"({"a": null, "ab": 1})", R"({"ax": true, "b": 1})"},
                {R"({"a": 1})", R"({"ax": 1})", R"({"a": null, "b": 1, "c": 1})"});
}

TEST(SchemaGrammar, TakesOlderAndLooserSpellings) {
  ExpectGrammar(R"({"type": "OBJECT", "required": null, "properties": {"gone": false,
                    "pair": {"items": [{"minimum": 1, "exclusiveMinimum": true}, {"type": "null"}]}}})",
                {R"({"pair": [2, null]})"}, {R"({"pair": [1]})", R"({"gone": 1})"});
}

TEST(SchemaGrammar, RefusesWhatItCannotEnforceAndSaysWhy) {
  const std::pair<std::string, std::string_view> schemas[] = {
      {"{", "the schema"},
      {"[]", "an object or a boolean"},
      {"false", "no value fits"},
      {R"({"minLength": 3, "maxLength": 2})", "no value fits"},
      {R"({"type": "text"})", "unknown type"},
      {R"({"type": 1})", "malformed"},
      {R"({"$ref": "#/$defs/gone"})", "gone"},
      {R"({"$ref": "other.json"})", "other.json"},
      {R"({"anyOf": [{"$ref": "#"}]})", "loop"},
      {R"({"const": 1, "not": {"$ref": "#"}})", "loop"},
      {R"({"items": {"contains": {}}})", "contains cannot be enforced"},
      {R"({"oneOf": [{"minItems": 1}, {"type": "array"}]})", "oneOf"},
      {R"({"pattern": "(.)\\1"})", "pattern (it has \\1)"},
      {'"' + std::string(kMaxSchemaBytes, 'a'), "over 131072 bytes"}};
  for (const auto& test : schemas) {
    EXPECT_TRUE(FailsWith(test.second, [&] { JsonValueRule({test.first, true}); })) << test.first;
  }
  ExpectGrammar(R"({"minItems": 2, "uniqueItems": true})", {"[1, 1]"}, {"[1]"}, /*strict=*/false);
}

TEST(SchemaGrammar, ASchemaThatMultipliesItsWorkIsRefused) {
  SchemaNode counted = {{"maxProperties", 2000}};
  for (int i = 0; i < 4000; ++i) counted["properties"][std::to_string(i)] = true;
  EXPECT_TRUE(FailsWith("too complex", [&] { JsonValueRule({counted.dump()}); }));
  SchemaNode choices;
  for (int i = 0; i < 40; ++i) choices["allOf"][i]["anyOf"] = {true, true};
  EXPECT_TRUE(FailsWith("alternatives", [&] { JsonValueRule({choices.dump()}); }));
}

}  // namespace
}  // namespace hadal
