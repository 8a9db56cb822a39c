#include "text/schema/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <string_view>

#include "text/scan.h"

namespace hadal {
namespace {

struct Decimal {
  explicit Decimal(std::string_view text) : negative(ConsumePrefix(text, "-")) {
    whole = Take(text, text.find('.'));
    ConsumePrefix(text, ".");
    fraction = text;
    negative = negative && (whole != "0" || !fraction.empty());
  }

  bool negative;
  std::string_view whole;
  std::string_view fraction;  // With no zero at its end.
};

// How the digits read so far compare with a bound's.
struct Comparison {
  bool negative = false;
  bool in_fraction = false;
  int num_digits = 0;    // Of the current part, as far as the count matters.
  int order = 0;         // At the first digit that differs.
  bool settled = false;  // No further digit can change `order`.

  auto operator<=>(const Comparison&) const = default;

  // Of the magnitudes of the whole parts, once this one has ended.
  int WholeOrder(const Decimal& bound) const {
    return !settled && num_digits < std::ssize(bound.whole) ? -1 : order;
  }

  int FinalOrder(const Decimal& bound) const {
    const int so_far = in_fraction ? order : WholeOrder(bound);
    const bool bound_goes_on = (in_fraction ? num_digits : 0) < std::ssize(bound.fraction);
    return so_far == 0 && bound_goes_on ? -1 : so_far;
  }

  Comparison Settle(int final_order) const {
    return {.negative = negative, .order = final_order, .settled = true};
  }

  Comparison AfterPoint(const Decimal& bound) const {
    const int whole_order = WholeOrder(bound);
    return whole_order == 0 ? Comparison{negative, true} : Settle(whole_order);
  }

  Comparison AfterDigit(char digit, const Decimal& bound) const {
    if (settled) return *this;
    const std::string_view digits = in_fraction ? bound.fraction : bound.whole;
    const bool beyond = num_digits == std::ssize(digits);
    if (beyond && !in_fraction) return Settle(1);
    const int difference = std::clamp(digit - (beyond ? '0' : digits[num_digits]), -1, 1);
    if (in_fraction && difference != 0) return Settle(difference);
    return {negative, in_fraction, num_digits + (beyond ? 0 : 1), order != 0 ? order : difference};
  }
};

bool Holds(Relation relation, int order) {
  if (order == 0) return relation != Relation::kBelow && relation != Relation::kAbove;
  return order < 0 ? relation < Relation::kEqual : relation > Relation::kEqual;
}

}  // namespace

std::string DecimalText(const nlohmann::ordered_json& number) {
  if (number.is_number_integer()) return number.dump();
  std::array<char, 400> text;  // A double has under 330 digits.
  const auto end = std::to_chars(text.data(), text.data() + text.size(), number.get<double>(),
                                 std::chars_format::fixed);
  return {text.data(), end.ptr};
}

Automaton NumbersThatAre(Relation relation, const std::string& bound, Allowance& allowance) {
  const Decimal limit(bound);
  const bool zero = limit.whole == "0" && limit.fraction.empty();
  return Explore(Comparison(), allowance, [&](Comparison state, auto add) {
    const bool at_start = state == Comparison();
    // On the other side of zero, any number lies further out than the bound.
    if (at_start) {
      const Comparison minus = {.negative = true};
      add({'-', '-'}, limit.negative || zero ? minus : minus.Settle(1));
    }
    if (at_start && limit.negative) state = state.Settle(1);
    add({'.', '.'}, state.AfterPoint(limit));
    for (char32_t digit = '0'; digit <= '9'; ++digit) {
      add({digit, digit}, state.AfterDigit(static_cast<char>(digit), limit));
    }
    const int order = state.FinalOrder(limit);
    return Holds(relation, state.negative ? -order : order);
  });
}

// Scaled by a power of ten both are integers, and the state is the remainder so far.
Automaton MultiplesOf(const std::string& factor, Allowance& allowance) {
  constexpr int kBeforePoint = -1;
  const Decimal decimal(factor);
  const std::string digits = std::string(decimal.whole).append(decimal.fraction);
  int32_t divisor = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), divisor);
  if (divisor == 0 || decimal.negative) throw Unenforceable("it is not a small positive number");
  const int scale = static_cast<int>(decimal.fraction.size());
  using Key = std::pair<int64_t, int>;  // With the number of digits after the point.
  return Explore(Key(0, kBeforePoint), allowance, [&](Key key, auto add) {
    auto [remainder, places] = key;
    if (places == kBeforePoint) {
      if (remainder == 0) add({'-', '-'}, key);
      add({'.', '.'}, {remainder, 0});
    }
    if (places == scale) add({'0', '0'}, key);
    for (char32_t digit = '0'; digit <= '9' && places < scale; ++digit) {
      add({digit, digit},
          {(remainder * 10 + digit - '0') % divisor, places == kBeforePoint ? places : places + 1});
    }
    for (int i = std::max(places, 0); i < scale; ++i) remainder = remainder * 10 % divisor;
    return remainder == 0;
  });
}

}  // namespace hadal
