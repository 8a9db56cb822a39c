#include "text/grammar/call_rule.h"

#include <optional>
#include <vector>

#include "base/error.h"
#include "text/grammar/schema_rule.h"
#include "text/json_text.h"
#include "text/markers.h"
#include "text/reply/marked_text.h"

namespace hadal {
namespace {

using rule::Literal;
using rule::Rule;
using rule::Sequence;

// As for the parser, the spelling counts in a vocabulary that lacks the token.
std::string MarkOrSpelling(const Tokenizer& tokenizer, std::string_view mark) {
  const std::string spelling = Unmark(mark);
  return tokenizer.FindAddedToken(spelling) ? std::string(mark) : spelling;
}

class BlockGrammar {
 public:
  BlockGrammar(const Tokenizer& tokenizer, const ReplySyntax& reply, HeldTools held)
      : tokenizer_(tokenizer), reply_(reply), held_(held) {}

  Rule Block() const {
    if (IsDsml(reply_.calls)) {
      const std::string_view name = marker::DsmlBlockName(reply_.calls);
      const std::string dsml = BeforeTagName();
      const Rule call =
          Sequence({Literal(fmt::format("<{}invoke name=\"", dsml)), NameAndArguments("\">\n"),
                    rule::Optional(Literal("\n")), Literal(fmt::format("</{}invoke>\n", dsml))});
      return Sequence({Literal(fmt::format("{}{}>\n", marker::DsmlGap(reply_.calls), name)), call,
                       rule::Repeated(call), Literal(fmt::format("</{}{}>", dsml, name))});
    }
    const std::string separator = Spell(mark::kCallSeparator);
    const bool fenced = reply_.calls == CallSyntax::kFencedJson;
    const Rule call = Sequence(
        {Literal(Spell(mark::kCallBegin) + (fenced ? "function" + separator : "")),
         NameAndArguments(fenced ? "\n```json\n" : separator),
         Literal((fenced ? "\n```" : "") + Spell(mark::kCallEnd)), rule::Optional(Literal("\n"))});
    return Sequence({call, rule::Repeated(call), Literal(Spell(mark::kCallsEnd))});
  }

 private:
  std::string Spell(std::string_view mark) const { return MarkOrSpelling(tokenizer_, mark); }
  std::string BeforeTagName() const {
    return Spell(mark::kDsml).append(marker::DsmlGap(reply_.calls));
  }

  Rule NameAndArguments(std::string_view between) const {
    Allowance allowance;
    std::vector<Rule> options;
    std::vector<Rule> free_names;
    for (const Tool& tool : reply_.tools) {
      if (reply_.choice == ToolChoice::kNamed && tool.name != reply_.named_tool) continue;
      const Rule name = Literal(tool.name + std::string(between));
      if (const std::optional<Rule> arguments = HeldArguments(tool, allowance)) {
        options.push_back(Sequence({name, *arguments}));
      } else {
        free_names.push_back(name);
      }
    }
    if (!free_names.empty()) {
      Allowance own;
      options.push_back(Sequence({rule::AnyOf(free_names), Arguments({"{}"}, own)}));
    }
    return rule::AnyOf(options);
  }

  // Only the schema of a strict tool whose call is forced may fail the request.
  std::optional<Rule> HeldArguments(const Tool& tool, Allowance& allowance) const {
    if (held_ == HeldTools::kNone || (held_ == HeldTools::kStrict && !tool.strict)) return {};
    const bool strict = tool.strict && reply_.choice != ToolChoice::kAuto;
    std::string schema = FindJsonMember(tool.definition, "parameters").value_or("null");
    if (schema == "null") schema = R"({"properties": {}})";
    try {
      return Arguments({schema, strict}, allowance);
    } catch (const Error& error) {
      if (!strict) return std::nullopt;
      Fail(error.code(), "the parameters of the tool \"{}\": {}", tool.name, error.what());
    }
  }

  Rule Arguments(const SchemaText& schema, Allowance& allowance) const {
    return IsDsml(reply_.calls) ? DsmlArgumentsRule(schema, BeforeTagName(), allowance)
                                : JsonArgumentsRule(schema, allowance);
  }

  const Tokenizer& tokenizer_;
  const ReplySyntax& reply_;
  HeldTools held_;
};

}  // namespace

std::string BlockOpening(const Tokenizer& tokenizer, CallSyntax syntax) {
  return IsDsml(syntax) ? "<" + MarkOrSpelling(tokenizer, mark::kDsml)
                        : MarkOrSpelling(tokenizer, mark::kCallsBegin);
}

Rule BlockRule(const Tokenizer& tokenizer, const ReplySyntax& reply, HeldTools held) {
  return BlockGrammar(tokenizer, reply, held).Block();
}

}  // namespace hadal
