#include "text/schema/pattern.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "text/schema/pattern_syntax.h"

namespace hadal {
namespace {

// Thompson's construction, and then the subsets of its states.
class SearchBuilder {
 public:
  SearchBuilder(std::span<const PatternNode> sequence, bool anchored, Allowance& allowance)
      : allowance_(allowance) {
    start_ = AddSequence(sequence, kMatched);
    if (anchored) return;
    const int skip = Add({.chars = &anything_});
    start_ = Add({.next = {start_, skip}});
    steps_[skip].next = {start_};
  }

  Automaton Build() {
    return Explore(Close({start_}, /*at_start=*/true), allowance_,
                   [&](const Subset& subset, auto add) {
                     AddEdges(subset, add);
                     return subset.accepts;
                   });
  }

 private:
  using Kind = PatternNode::Kind;

  static constexpr int kMatched = 0;  // It takes any further text.
  static constexpr size_t kMaxSteps = 1 << 16;

  struct Step {
    const CharSet* chars = nullptr;  // Taken on the way to `next`, if set.
    std::vector<int> next;
    bool needs_start = false;
    bool needs_end = false;
  };

  struct Subset {
    std::vector<int> steps;  // Those that take a character.
    bool accepts = false;

    auto operator<=>(const Subset&) const = default;
  };

  int Add(Step step) {
    if (steps_.size() == kMaxSteps) throw Unenforceable("it needs too many states");
    allowance_.Spend(2);
    steps_.push_back(std::move(step));
    return static_cast<int>(steps_.size()) - 1;
  }

  // These return the step that matches their nodes and then goes on to `next`.
  int AddSequence(std::span<const PatternNode> nodes, int next) {
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) next = AddNode(*node, next);
    return next;
  }

  int AddNode(const PatternNode& node, int next) {
    allowance_.Spend(1);
    if (node.kind == Kind::kSequence) return AddSequence(node.parts, next);
    if (node.kind == Kind::kRepeat) return AddRepeat(node, next);
    if (node.kind == Kind::kAhead || node.kind == Kind::kNotAhead) {
      throw Unenforceable("it looks ahead from other than its start");
    }
    Step step = {.chars = node.kind == Kind::kChar ? &node.chars : nullptr,
                 .needs_start = node.kind == Kind::kStart,
                 .needs_end = node.kind == Kind::kEnd};
    for (const PatternNode& option : node.parts) step.next.push_back(AddNode(option, next));
    if (node.parts.empty()) step.next = {next};
    return Add(std::move(step));
  }

  int AddRepeat(const PatternNode& node, int next) {
    const PatternNode& body = node.parts.front();
    int first = next;
    if (node.most == kUnlimited) {
      first = Add({});
      const int again = AddNode(body, first);
      steps_[first].next = {again, next};
    } else {
      for (int64_t i = node.least; i < node.most; ++i) {
        first = Add({.next = {AddNode(body, first), next}});
      }
    }
    for (int64_t i = 0; i < node.least; ++i) first = AddNode(body, first);
    return first;
  }

  // All that `from` leads to without taking a character. Past a "$", none may be taken.
  Subset Close(const std::vector<int>& from, bool at_start) {
    std::set<std::pair<int, bool>> seen;
    std::vector<std::pair<int, bool>> pending;
    pending.reserve(from.size());
    for (const int step : from) pending.emplace_back(step, false);
    Subset subset;
    while (!pending.empty()) {
      const auto [number, ended] = pending.back();
      pending.pop_back();
      allowance_.Spend(2);
      const Step& step = steps_[number];
      if (!seen.emplace(number, ended).second || (step.needs_start && !at_start)) continue;
      if (number == kMatched && !ended) return {{kMatched}, true};
      subset.accepts = subset.accepts || number == kMatched;
      if (step.chars == nullptr) {
        for (const int next : step.next) pending.emplace_back(next, ended || step.needs_end);
      } else if (!ended) {
        subset.steps.push_back(number);
      }
    }
    std::ranges::sort(subset.steps);
    return subset;
  }

  template <typename AddEdge>
  void AddEdges(const Subset& subset, AddEdge add) {
    std::map<char32_t, std::vector<int>> toggles;  // Where a step's characters begin or end.
    for (const int step : subset.steps) {
      allowance_.Spend(2 * steps_[step].chars->size());
      for (const CharRange range : *steps_[step].chars) {
        toggles[range.first].push_back(step);
        toggles[range.last + 1].push_back(step);
      }
    }
    std::set<int> active;
    std::map<std::vector<int>, Subset> targets;
    char32_t first = 0;
    for (const auto& [end, toggled] : toggles) {
      if (!active.empty()) {
        allowance_.Spend(active.size());
        std::vector<int> next;
        next.reserve(active.size());
        for (const int step : active) next.push_back(steps_[step].next.front());
        const auto [target, is_new] = targets.try_emplace(next);
        if (is_new) target->second = Close(next, /*at_start=*/false);
        add({first, end - 1}, target->second);
      }
      for (const int step : toggled) {
        if (active.erase(step) == 0) active.insert(step);
      }
      first = end;
    }
  }

  Allowance& allowance_;
  const CharSet anything_ = {{0, kLastCodePoint}};
  std::vector<Step> steps_ = {{.chars = &anything_, .next = {kMatched}}};
  int start_ = kMatched;
};

std::map<std::string_view, std::string> FormatPatterns() {
  const std::string date =
      R"((\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
      R"(|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29))";
  const std::string minutes = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = fmt::format(R"({0}:[0-5]\d(\.\d+)?([Zz]|[+-]{0}))", minutes);
  const std::string clock = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  const std::string label = R"([a-zA-Z\d]([a-zA-Z\d-]*[a-zA-Z\d])?)";
  const std::string host = fmt::format(R"({0}(\.{0})*)", label);
  const std::string atom = R"([\w!#$%&'*+/=?^`{|}~-]+)";
  const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string group = R"([\da-fA-F]{1,4})";
  std::string ipv6 = fmt::format("({0}:){{7}}{0}|::({0}(:{0}){{0,6}})?|({0}:){{7}}:", group);
  for (int before = 1; before < 7; ++before) {
    ipv6 += fmt::format("|({0}:){{{1}}}:({0}(:{0}){{0,{2}}})?", group, before, 6 - before);
  }
  const std::string path = R"(([\w.~!$&'()*+,;=:@/?-]|%[\da-fA-F]{2})*)";
  const std::string reference = fmt::format("{0}(#{0})?", path);
  const std::string pointer = "(/([^/~]|~[01])*)*";
  std::map<std::string_view, std::string> patterns = {
      {"date", date},
      {"time", time},
      {"date-time", date + "[Tt]" + time},
      {"duration",
       fmt::format(R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({0})?|{0}|\d+W))", clock)},
      {"email", fmt::format(R"({0}(\.{0})*@{1})", atom, host)},
      {"hostname", host},
      {"ipv4", fmt::format(R"(({0}\.){{3}}{0})", byte)},
      {"ipv6", ipv6},
      {"uuid", R"([\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12})"},
      {"uri", R"([a-zA-Z][a-zA-Z\d+.-]*:)" + reference},
      {"uri-reference", reference},
      {"uri-template", R"(([^\x00-\x20"'%<>\\^`{|}\x7f]|%[\da-fA-F]{2}|\{[+#./;?&]?)"
                       R"(\w+(\*|:[1-9]\d{0,3})?(,\w+(\*|:[1-9]\d{0,3})?)*\})*)"},
      {"json-pointer", pointer},
      {"relative-json-pointer", R"((0|[1-9]\d*)(#|)" + pointer + ")"}};
  for (auto& [name, pattern] : patterns) pattern = fmt::format("^({})$", pattern);
  return patterns;
}

// A lookahead at the very start is a second pattern that the same text must match, or must not.
Automaton SearchAutomaton(const PatternNode& root, Allowance& allowance) {
  using Kind = PatternNode::Kind;
  std::span<const PatternNode> rest = root.parts.front().parts;
  if (root.parts.size() > 1 || rest.empty() || rest.front().kind != Kind::kStart) {
    return SearchBuilder({&root, 1}, /*anchored=*/false, allowance).Build();
  }
  Automaton allowed = AnyText();
  for (; !rest.empty(); rest = rest.subspan(1)) {
    const PatternNode& node = rest.front();
    if (node.kind == Kind::kStart) continue;
    if (node.kind != Kind::kAhead && node.kind != Kind::kNotAhead) break;
    const Automaton ahead = SearchBuilder(node.parts, /*anchored=*/true, allowance).Build();
    allowed = Intersection(
        allowed, node.kind == Kind::kAhead ? ahead : Complement(ahead, allowance), allowance);
  }
  return Intersection(allowed, SearchBuilder(rest, /*anchored=*/true, allowance).Build(),
                      allowance);
}

}  // namespace

Automaton PatternAutomaton(std::string_view pattern, Allowance& allowance) {
  return SearchAutomaton(ParsePattern(pattern, allowance), allowance);
}

Automaton WholeMatchAutomaton(std::string_view pattern, Allowance& allowance) {
  PatternNode root = ParsePattern(pattern, allowance);
  for (PatternNode& option : root.parts) {
    option.parts.insert(option.parts.begin(), {.kind = PatternNode::Kind::kStart});
    option.parts.push_back({.kind = PatternNode::Kind::kEnd});
  }
  return SearchAutomaton(root, allowance);
}

std::optional<std::string_view> FormatPattern(std::string_view format) {
  static const std::map<std::string_view, std::string> kPatterns = FormatPatterns();
  const auto found = kPatterns.find(format);
  if (found == kPatterns.end()) return std::nullopt;
  return found->second;
}

}  // namespace hadal
