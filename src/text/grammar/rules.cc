#include "text/grammar/rules.h"

#include "base/error.h"
#include "text/json_text.h"

namespace hadal::rule {
namespace {

Rule WithText(std::string_view type, std::string_view field, std::string_view text) {
  return fmt::format(R"({{"type":"{}","{}":"{}"}})", type, field, EscapeJson(text));
}

Rule WithParts(std::string_view type, const std::vector<Rule>& parts) {
  if (parts.size() == 1) return parts.front();
  std::string list;
  for (const Rule& part : parts) {
    list.append(list.empty() ? "" : ",").append(part);
    CheckSize("the grammar", list.size(), kMaxRuleBytes);
  }
  return fmt::format(R"({{"type":"{}","elements":[{}]}})", type, list);
}

}  // namespace

Rule Literal(std::string_view text) { return WithText("const_string", "value", text); }

Rule Regex(std::string_view pattern) {
  CheckSize("the regex", pattern.size(), kMaxPatternBytes);
  return WithText("regex", "pattern", pattern);
}

Rule Ebnf(std::string_view grammar) {
  CheckSize("the grammar", grammar.size(), kMaxSchemaBytes);
  return OwnEbnf(grammar);
}

Rule OwnEbnf(std::string_view grammar) { return WithText("grammar", "grammar", grammar); }

Rule Sequence(const std::vector<Rule>& parts) {
  return parts.empty() ? Literal("") : WithParts("sequence", parts);
}

Rule AnyOf(const std::vector<Rule>& options) {
  if (options.empty()) Fail(ErrorCode::kInvalidArgument, "a list of alternatives is empty");
  return WithParts("or", options);
}

Rule Optional(const Rule& part) {
  return fmt::format(R"({{"type":"optional","content":{}}})", part);
}

Rule Repeated(const Rule& part) { return fmt::format(R"({{"type":"star","content":{}}})", part); }

void CheckSize(std::string_view what, size_t bytes, size_t limit) {
  if (bytes > limit) Fail(ErrorCode::kInvalidArgument, "{} is over {} bytes", what, limit);
}

}  // namespace hadal::rule
