// Sets of strings as deterministic automata over code points. They can be intersected and
// complemented, which grammars cannot, and following one costs the same however long the text is.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace hadal {

inline constexpr char32_t kLastCodePoint = 0x10FFFF;
inline constexpr int64_t kUnlimited = INT32_MAX;  // As a length or a count.

// A part of a schema that no grammar of a sensible size can hold a reply to.
class Unenforceable : public Error {
 public:
  explicit Unenforceable(const std::string& why) : Error(ErrorCode::kInvalidArgument, why) {}
};

// The work that one request's schemas may take. A step is some tens of nanoseconds.
class Allowance {
 public:
  // The work can be interrupted here.
  void Spend(size_t steps);

 private:
  int64_t steps_left_ = 10'000'000;
};

struct CharRange {
  char32_t first = 0;
  char32_t last = 0;

  auto operator<=>(const CharRange&) const = default;
};

// Sorted, with gaps between the ranges.
using CharSet = std::vector<CharRange>;

CharSet ToCharSet(std::vector<CharRange> ranges);
CharSet Inverse(const CharSet& set);
CharSet Without(const CharSet& set, const CharSet& removed);

// Starts in state 0, and can reach an accepting state from each. With no states it accepts nothing.
struct Automaton {
  static constexpr size_t kMaxStates = 2048;

  struct State {
    bool accepts = false;
    std::vector<std::pair<CharRange, int>> edges;  // Sorted.

    auto operator<=>(const State&) const = default;
  };

  std::vector<State> states;

  // `text` is valid UTF-8.
  bool Matches(std::string_view text) const;
  void RemoveDeadEnds();

  auto operator<=>(const Automaton&) const = default;
};

// These throw Unenforceable for a result that is too large.

// Builds the automaton whose states are the keys that `start` leads to. `visit(key, add_edge)`
// returns whether a key accepts, and calls `add_edge(range, next_key)` in the order of the ranges.
template <typename Key, typename Visit>
Automaton Explore(const Key& start, Allowance& allowance, Visit visit) {
  std::map<Key, int> numbers = {{start, 0}};
  std::vector<const Key*> keys = {&numbers.begin()->first};
  Automaton automaton;
  while (automaton.states.size() < keys.size()) {
    if (keys.size() > Automaton::kMaxStates) throw Unenforceable("it needs too many states");
    Automaton::State state;
    const auto add_edge = [&](CharRange range, const Key& next) {
      allowance.Spend(2);
      const auto [found, is_new] = numbers.try_emplace(next, keys.size());
      if (is_new) keys.push_back(&found->first);
      auto& edges = state.edges;
      if (!edges.empty() && edges.back().second == found->second &&
          edges.back().first.last + 1 == range.first) {
        edges.back().first.last = range.last;
      } else {
        edges.emplace_back(range, found->second);
      }
    };
    state.accepts = visit(*keys[automaton.states.size()], add_edge);
    automaton.states.push_back(std::move(state));
  }
  automaton.RemoveDeadEnds();
  return automaton;
}

Automaton AnyText();
Automaton OneOfTexts(std::span<const std::string> texts, Allowance& allowance);
Automaton Intersection(const Automaton& left, const Automaton& right, Allowance& allowance);
Automaton Complement(const Automaton& automaton, Allowance& allowance);
Automaton WithLength(const Automaton& automaton, int64_t least, int64_t most, Allowance& allowance);

}  // namespace hadal
