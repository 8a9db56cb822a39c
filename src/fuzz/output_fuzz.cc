// A byte each for the reply's start, the call syntax, `include_stop` and `parallel_calls`. Then the
// parts: a tool's definition, two stop strings and the model's output. The parsed reply must not
// depend on how the output is cut into tokens, or the tokens into steps.
#include <algorithm>

#include "fuzz/input.h"
#include "text/json_text.h"
#include "text/output_parser.h"
#include "text/testing/vocabularies.h"
#include "text/utf8.h"

namespace hadal {
namespace {

struct Reply {
  std::vector<OutputDelta> deltas;
  std::optional<std::string> matched_stop;
  bool made_calls = false;

  bool operator==(const Reply&) const = default;
};

struct Case {
  ReplySyntax syntax;
  ParserOptions options;
  std::string_view output;
};

bool IsUtf8(std::string_view text) { return ValidUtf8Prefix(text) == text.size(); }

Case ReadCase(FuzzInput input) {
  Case test;
  test.syntax.start = static_cast<ReplyStart>(input.Choose(int(ReplyStart::kUndecided) + 1));
  test.syntax.calls = static_cast<CallSyntax>(input.Choose(int(CallSyntax::kDsmlV41) + 1));
  test.options.include_stop = input.Choose(2) == 1;
  test.options.parallel_calls = input.Choose(2) == 0;
  test.syntax.tools = {{"f", std::string(input.Part())}};
  std::vector<std::string> stops;
  for (const std::string_view stop : {input.Part(), input.Part()}) {
    // Stop strings come out of JSON.
    if (!stop.empty() && IsUtf8(stop)) stops.emplace_back(stop);
  }
  test.options.stop = stops;
  test.output = input.Rest();
  return test;
}

Reply Parse(const Case& test, const Tokenizer& tokenizer, size_t step) {
  OutputParser parser(tokenizer, test.syntax, test.options);
  const std::vector<int32_t> tokens = tokenizer.Encode(test.output);
  Reply reply;
  for (std::span rest = tokens; !rest.empty() && !parser.stopped();) {
    rest = rest.subspan(parser.Push(rest.first(std::min(step, rest.size())), reply.deltas));
  }
  parser.Finish(reply.deltas);
  reply.matched_stop = parser.matched_stop();
  reply.made_calls = parser.made_calls();
  return reply;
}

}  // namespace

void Fuzz(FuzzInput input) {
  const Case test = ReadCase(input);
  const Reply reply = Parse(test, ByteTokenizer(), 1);
  HADAL_CHECK(reply == Parse(test, MergingTokenizer(), 3));
  const bool dsml = IsDsml(test.syntax.calls);
  for (const OutputDelta& delta : reply.deltas) {
    HADAL_CHECK(!delta.text.empty() && IsUtf8(delta.text));
    // In the other syntaxes the model writes the JSON itself.
    if (dsml && reply.made_calls && delta.kind == OutputDelta::Kind::kCallArguments) {
      HADAL_CHECK(SplitJsonObject(delta.text).has_value(), "{}", delta.text);
    }
  }
  if (const std::optional<std::string> json = ToPromptJson(test.syntax.tools[0].definition)) {
    HADAL_CHECK(ToPromptJson(*json) == json, "{}", *json);
  }
}

}  // namespace hadal
