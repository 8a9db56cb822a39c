#include "text/constraints.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "text/grammar/call_rule.h"
#include "text/grammar/paced_grammar.h"
#include "text/grammar/schema_rule.h"
#include "text/markers.h"
#include "text/reply/marked_text.h"

namespace hadal {
namespace {

using rule::Literal;
using rule::Rule;

// Each token as marked text. Special tokens have none, and neither have bytes that look like marks.
std::vector<std::string> TokenTexts(const Tokenizer& tokenizer, int vocab_size) {
  std::vector<std::string> texts(vocab_size);
  for (int32_t token = 0; token < vocab_size; ++token) {
    const std::string_view bytes = tokenizer.TokenBytes(token);
    if (!tokenizer.IsSpecial(token) && std::ranges::none_of(bytes, IsMark)) texts[token] = bytes;
  }
  for (const std::string_view call_mark :
       {mark::kDsml, mark::kCallsBegin, mark::kCallsEnd, mark::kCallBegin, mark::kCallEnd,
        mark::kCallSeparator}) {
    const auto token = tokenizer.FindAddedToken(Unmark(call_mark));
    if (token && *token < vocab_size) texts[*token] = call_mark;
  }
  return texts;
}

Rule AnswerRule(const AnswerFormat& format) {
  if (format.kind == AnswerFormat::Kind::kRegex) return RegexRule(format.source);
  if (format.kind == AnswerFormat::Kind::kEbnf) return rule::Ebnf(format.source);
  if (format.kind == AnswerFormat::Kind::kJsonSchema) {
    return JsonValueRule({format.source, format.strict});
  }
  std::vector<Rule> choices(format.choices.size());
  std::ranges::transform(format.choices, choices.begin(), Literal);
  return rule::AnyOf(choices);
}

// The white space that models write before an answer, and that the parser drops.
Rule LeadingSpace(ReplyStart start) {
  if (start == ReplyStart::kVerbatim) return Literal("");
  return start == ReplyStart::kAfterColon ? Literal(" ") : rule::Regex(R"(\n?\n?)");
}

class Planner {
 public:
  Planner(const Tokenizer& tokenizer, const ReplySyntax& reply, const AnswerFormat& format)
      : tokenizer_(tokenizer), reply_(reply), format_(format) {}

  // Only the call: a response format is for turns that have content. The second candidate is for
  // when the schemas of tools that are not strict are too much.
  ConstraintPlan ForcedCall() const {
    ConstraintPlan plan = {.scope = {.start = reply_.start}, .opening = reply_.opening};
    const auto add = [&](HeldTools held) {
      const Rule calls = WholeBlock(BlockRule(tokenizer_, reply_, held));
      plan.candidates.push_back({rule::Sequence({LeadingSpace(ReplyStart::kAnswer), calls})});
    };
    try {
      add(HeldTools::kAll);
    } catch (const Error& error) {
      Log(LogLevel::kDebug, "only strict tools are held to their schemas: {}", error.what());
    }
    add(HeldTools::kStrict);
    return plan;
  }

  // An answer of the format, or calls in its place.
  ConstraintPlan FormattedAnswer() const {
    ConstraintPlan plan = {.scope = {.start = reply_.start}};
    tokenizer_.AppendPlain(format_.written, plan.opening);
    const Rule answer = rule::Sequence({LeadingSpace(reply_.start), AnswerRule(format_)});
    if (reply_.calls == CallSyntax::kNone) plan.candidates.push_back({answer, format_.strict});
    for (const Rule& block : OptionalBlocks()) {
      const Rule calls = rule::Sequence({LeadingSpace(ReplyStart::kAnswer), WholeBlock(block)});
      plan.candidates.push_back({rule::AnyOf({answer, calls}), format_.strict});
    }
    return plan;
  }

  std::optional<ConstraintPlan> CallsOnceBegun() const {
    const bool dsml = IsDsml(reply_.calls);
    const auto trigger = tokenizer_.FindAddedToken(dsml ? marker::kDsml : marker::kCallsBegin);
    if (!trigger) return std::nullopt;
    ConstraintPlan plan = {
        .scope = {.start = reply_.start, .trigger = trigger, .trigger_follows_bracket = dsml}};
    for (Rule& block : OptionalBlocks()) plan.candidates.push_back({std::move(block)});
    return plan;
  }

 private:
  Rule WholeBlock(const Rule& block) const {
    return rule::Sequence({Literal(BlockOpening(tokenizer_, reply_.calls)), block});
  }

  // For calls that the model may choose to make, best first. A tool's schema must not fail such a
  // request, so the last needs none.
  std::vector<Rule> OptionalBlocks() const {
    if (reply_.calls == CallSyntax::kNone) return {};
    std::vector<Rule> blocks;
    try {
      if (std::ranges::any_of(reply_.tools, &Tool::strict)) {
        blocks.push_back(BlockRule(tokenizer_, reply_, HeldTools::kStrict));
      }
    } catch (const Error& error) {
      Log(LogLevel::kDebug, "strict tools are not held to their schemas: {}", error.what());
    }
    blocks.push_back(BlockRule(tokenizer_, reply_, HeldTools::kNone));
    return blocks;
  }

  const Tokenizer& tokenizer_;
  const ReplySyntax& reply_;
  const AnswerFormat& format_;
};

[[noreturn]] void RefuseOpening() {
  Fail(ErrorCode::kInvalidArgument, "the start of the reply does not fit the response format");
}

}  // namespace

std::optional<ConstraintPlan> PlanConstraint(const Tokenizer& tokenizer, const ReplySyntax& reply,
                                             const AnswerFormat& format) {
  const Planner planner(tokenizer, reply, format);
  const bool forced = reply.choice == ToolChoice::kRequired || reply.choice == ToolChoice::kNamed;
  if (!forced && format.kind == AnswerFormat::Kind::kText) {
    return reply.calls == CallSyntax::kNone ? std::nullopt : planner.CallsOnceBegun();
  }
  if (reply.start == ReplyStart::kReasoning && !tokenizer.FindAddedToken(marker::kThinkEnd)) {
    Fail(ErrorCode::kUnsupported, "constrained output after thinking needs the token {}",
         marker::kThinkEnd);
  }
  return forced ? planner.ForcedCall() : planner.FormattedAnswer();
}

Constraints::Constraints(const Tokenizer& tokenizer, int vocab_size,
                         std::span<const int32_t> end_tokens)
    : tokenizer_(tokenizer), vocab_size_(vocab_size) {
  for (const std::span<const int32_t> tokens : {end_tokens, tokenizer.end_tokens()}) {
    for (const int32_t token : tokens) {
      const bool valid = token >= 0 && token < vocab_size;
      if (valid && std::ranges::count(end_tokens_, token) == 0) end_tokens_.push_back(token);
    }
  }
}

bool Constraints::IsReady(const ConstraintPlan& plan) const {
  if (!plan.opening.empty()) return false;
  for (const GrammarSource& source : plan.candidates) {
    const GrammarCache::Status status = cache_.StatusOf(source);
    if (status != GrammarCache::Status::kRefused) return status == GrammarCache::Status::kCompiled;
  }
  return true;
}

std::shared_ptr<const Grammar> Constraints::Compile(const ConstraintPlan& plan,
                                                    const std::stop_token& stop) {
  std::call_once(compiler_made_, [this] {
    compiler_ = std::make_shared<GrammarCompiler>(TokenTexts(tokenizer_, vocab_size_), end_tokens_);
  });
  for (const GrammarSource& source : plan.candidates) {
    try {
      return cache_.Get(
          source,
          [compiler = compiler_](const GrammarSource& wanted) { return compiler->Compile(wanted); },
          stop);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kInvalidArgument) throw;  // It is not the grammar's fault.
      if (&source == &plan.candidates.back() && !plan.scope.trigger) throw;
      Log(LogLevel::kDebug, "calls are held to less than their schemas: {}", error.what());
    }
  }
  return nullptr;
}

std::shared_ptr<const Grammar> Constraints::Prepare(const ConstraintPlan& plan,
                                                    const std::stop_token& stop) {
  std::shared_ptr<const Grammar> grammar = Compile(plan, stop);
  if (grammar == nullptr) return nullptr;
  if (!plan.opening.empty() &&
      !AcceptInTime(*ConstrainReply(tokenizer_, end_tokens_, *grammar, plan.scope), plan.opening,
                    stop)) {
    RefuseOpening();
  }
  return PaceGrammar(std::move(grammar), (vocab_size_ + 31) / 32);
}

std::unique_ptr<TokenConstraint> Constraints::Start(const ConstraintPlan& plan,
                                                    const Grammar& grammar,
                                                    std::span<const int32_t> output) const {
  auto constraint = ConstrainReply(tokenizer_, end_tokens_, grammar, plan.scope);
  for (const std::span<const int32_t> tokens : {std::span(plan.opening), output}) {
    if (!std::ranges::all_of(tokens, [&](int32_t token) { return constraint->Accept(token); })) {
      RefuseOpening();
    }
  }
  return constraint;
}

}  // namespace hadal
