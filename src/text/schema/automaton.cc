#include "text/schema/automaton.h"

#include <algorithm>

#include "text/grammar/interruption.h"
#include "text/utf8.h"

namespace hadal {

void Allowance::Spend(size_t steps) {
  Checkpoint();
  steps_left_ -= static_cast<int64_t>(steps);
  if (steps_left_ < 0) throw Unenforceable("the schemas are too complex");
}

CharSet ToCharSet(std::vector<CharRange> ranges) {
  std::ranges::sort(ranges);
  CharSet set;
  for (const CharRange range : ranges) {
    if (!set.empty() && range.first <= set.back().last + 1) {
      set.back().last = std::max(set.back().last, range.last);
    } else {
      set.push_back(range);
    }
  }
  return set;
}

CharSet Inverse(const CharSet& set) {
  CharSet inverse;
  char32_t next = 0;
  for (const CharRange range : set) {
    if (range.first > next) inverse.push_back({next, range.first - 1});
    next = range.last + 1;
  }
  if (next <= kLastCodePoint) inverse.push_back({next, kLastCodePoint});
  return inverse;
}

CharSet Without(const CharSet& set, const CharSet& removed) {
  std::vector<CharRange> outside = Inverse(set);
  outside.insert(outside.end(), removed.begin(), removed.end());
  return Inverse(ToCharSet(std::move(outside)));
}

bool Automaton::Matches(std::string_view text) const {
  if (states.empty()) return false;
  const State* state = states.data();
  while (!text.empty()) {
    const char32_t character = TakeCodePoint(text);
    const auto edge = std::ranges::partition_point(
        state->edges, [&](const auto& one) { return one.first.last < character; });
    if (edge == state->edges.end() || edge->first.first > character) return false;
    state = &states[edge->second];
  }
  return state->accepts;
}

void Automaton::RemoveDeadEnds() {
  std::vector<std::vector<int>> sources(states.size());
  std::vector<int> pending;
  for (int i = 0; i < std::ssize(states); ++i) {
    if (states[i].accepts) pending.push_back(i);
    for (const auto& [range, target] : states[i].edges) sources[target].push_back(i);
  }
  std::vector<bool> alive(states.size());
  while (!pending.empty()) {
    const int state = pending.back();
    pending.pop_back();
    if (!alive[state]) pending.insert(pending.end(), sources[state].begin(), sources[state].end());
    alive[state] = true;
  }
  std::vector<State> kept;
  std::vector<int> numbers(states.size());
  for (size_t i = 0; i < states.size(); ++i) {
    numbers[i] = static_cast<int>(kept.size());
    if (alive[i]) kept.push_back(std::move(states[i]));
  }
  for (State& state : kept) {
    std::erase_if(state.edges, [&](const auto& edge) { return !alive[edge.second]; });
    for (auto& edge : state.edges) edge.second = numbers[edge.second];
  }
  states = std::move(kept);
}

Automaton AnyText() { return {{{.accepts = true, .edges = {{{0, kLastCodePoint}, 0}}}}}; }

// A state is the set of the texts' remainders.
Automaton OneOfTexts(std::span<const std::string> texts, Allowance& allowance) {
  using Rests = std::vector<std::string_view>;
  return Explore(Rests(texts.begin(), texts.end()), allowance, [&](const Rests& rests, auto add) {
    allowance.Spend(rests.size());
    std::map<char32_t, Rests> next;
    for (std::string_view rest : rests) {
      if (rest.empty()) continue;
      const char32_t character = TakeCodePoint(rest);
      next[character].push_back(rest);
    }
    for (const auto& [character, shorter] : next) add({character, character}, shorter);
    return std::ranges::any_of(rests, &std::string_view::empty);
  });
}

Automaton Intersection(const Automaton& left, const Automaton& right, Allowance& allowance) {
  if (left.states.empty() || right.states.empty()) return {};
  return Explore(std::pair(0, 0), allowance, [&](std::pair<int, int> pair, auto add) {
    const Automaton::State& first = left.states[pair.first];
    const Automaton::State& second = right.states[pair.second];
    allowance.Spend(first.edges.size() + second.edges.size());
    auto one = first.edges.begin();
    auto other = second.edges.begin();
    while (one != first.edges.end() && other != second.edges.end()) {
      const CharRange both = {std::max(one->first.first, other->first.first),
                              std::min(one->first.last, other->first.last)};
      if (both.first <= both.last) add(both, {one->second, other->second});
      ++(one->first.last < other->first.last ? one : other);
    }
    return first.accepts && second.accepts;
  });
}

Automaton Complement(const Automaton& automaton, Allowance& allowance) {
  constexpr int kOutside = -1;
  if (automaton.states.empty()) return AnyText();
  return Explore(0, allowance, [&](int number, auto add) {
    const Automaton::State nowhere;
    const Automaton::State& state = number == kOutside ? nowhere : automaton.states[number];
    char32_t next = 0;
    for (const auto& [range, target] : state.edges) {
      if (range.first > next) add({next, range.first - 1}, kOutside);
      add(range, target);
      next = range.last + 1;
    }
    if (next <= kLastCodePoint) add({next, kLastCodePoint}, kOutside);
    return !state.accepts;
  });
}

Automaton WithLength(const Automaton& automaton, int64_t least, int64_t most,
                     Allowance& allowance) {
  if (automaton.states.empty()) return {};
  using Key = std::pair<int, int64_t>;
  return Explore(Key(0, 0), allowance, [&](Key key, auto add) {
    const auto [number, length] = key;
    const int64_t longer = most == kUnlimited ? std::min(length + 1, least) : length + 1;
    for (const auto& [range, target] : automaton.states[number].edges) {
      if (longer <= most) add(range, {target, longer});
    }
    return automaton.states[number].accepts && length >= least;
  });
}

}  // namespace hadal
