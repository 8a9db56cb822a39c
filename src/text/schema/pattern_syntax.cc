#include "text/schema/pattern_syntax.h"

#include <utf8proc.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "text/scan.h"
#include "text/utf8.h"

namespace hadal {
namespace {

using NodeKind = PatternNode::Kind;

constexpr std::pair<std::string_view, std::string_view> kCategoryNames[] = {
    {"Letter", "L"},
    {"Uppercase_Letter", "Lu"},
    {"Lowercase_Letter", "Ll"},
    {"Mark", "M"},
    {"Number", "N"},
    {"Decimal_Number", "Nd"},
    {"digit", "Nd"},
    {"Punctuation", "P"},
    {"Symbol", "S"},
    {"Separator", "Z"},
    {"Control", "Cc"}};

// Empty unless `name` is one of Unicode's general categories, such as "L" or "Lu".
CharSet CategoryChars(std::string_view name) {
  static const std::map<std::string_view, CharSet> kByCategory = [] {
    std::map<std::string_view, CharSet> sets;
    for (char32_t first = 0, end = 0; first <= kLastCodePoint; first = end) {
      const utf8proc_category_t category = utf8proc_category(first);
      while (end <= kLastCodePoint && utf8proc_category(end) == category) ++end;
      sets[utf8proc_category_string(first)].push_back({first, end - 1});
    }
    return sets;
  }();
  if (!ConsumePrefix(name, "General_Category=")) ConsumePrefix(name, "gc=");
  for (const auto& [long_name, short_name] : kCategoryNames) {
    if (name == long_name) name = short_name;
  }
  std::vector<CharRange> ranges;
  for (const auto& [category, set] : kByCategory) {
    if (!name.empty() && category.starts_with(name)) {
      ranges.insert(ranges.end(), set.begin(), set.end());
    }
  }
  return ToCharSet(std::move(ranges));
}

// For the letter of \d, \w or \s.
CharSet ShorthandChars(char letter) {
  if (letter == 'd') return {{'0', '9'}};
  if (letter == 'w') return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  return {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
          {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
}

CharSet OneChar(char32_t character) { return {{character, character}}; }

class PatternParser {
 public:
  PatternParser(std::string_view pattern, Allowance& allowance)
      : rest_(pattern), allowance_(allowance) {}

  PatternNode Parse() {
    PatternNode root = Choice(0);
    if (!rest_.empty()) throw Unenforceable("it has an unmatched )");
    return root;
  }

 private:
  bool Eat(std::string_view text) { return ConsumePrefix(rest_, text); }

  char32_t Next() {
    if (rest_.empty()) throw Unenforceable("it ends too early");
    return TakeCodePoint(rest_);
  }

  PatternNode Choice(int depth) {
    constexpr int kMaxDepth = 64;
    if (depth > kMaxDepth) throw Unenforceable("it nests too deeply");
    PatternNode choice = {.kind = NodeKind::kChoice};
    do {
      PatternNode& sequence = choice.parts.emplace_back();
      while (!rest_.empty() && rest_.front() != '|' && rest_.front() != ')') {
        sequence.parts.push_back(Quantified(Atom(depth)));
      }
    } while (Eat("|"));
    return choice;
  }

  PatternNode Atom(int depth) {
    if (Eat("^") || Eat("\\A")) return {.kind = NodeKind::kStart};
    if (Eat("$") || Eat("\\Z") || Eat("\\z")) return {.kind = NodeKind::kEnd};
    if (Eat("(")) return Group(depth + 1);
    if (Contains("*+?", rest_.substr(0, 1))) throw Unenforceable("it repeats nothing");
    CharSet chars = Eat("[")   ? Class()
                    : Eat(".") ? Inverse({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})
                               : Member();
    return {.kind = NodeKind::kChar, .chars = std::move(chars)};
  }

  PatternNode Group(int depth) {
    PatternNode group;
    if (Eat("?=")) {
      group.kind = NodeKind::kAhead;
    } else if (Eat("?!")) {
      group.kind = NodeKind::kNotAhead;
    } else if (Eat("?<=") || Eat("?<!")) {
      throw Unenforceable("it looks behind");
    } else if (Eat("?<") || Eat("?P<")) {
      Until('>');
    } else if (!Eat("?:") && Eat("?")) {
      throw Unenforceable("it has flags");
    }
    group.parts.push_back(Choice(depth));
    if (!Eat(")")) throw Unenforceable("it has an unmatched (");
    return group;
  }

  PatternNode Quantified(PatternNode atom) {
    PatternNode repeat = {.kind = NodeKind::kRepeat};
    if (Eat("+")) {
      repeat.least = 1;
    } else if (Eat("?")) {
      repeat.most = 1;
    } else if (!Eat("*") && !ReadBounds(repeat)) {
      return atom;
    }
    Eat("?");  // Laziness does not change whether it matches.
    repeat.parts.push_back(std::move(atom));
    return repeat;
  }

  // A brace that opens no bounds is an ordinary character.
  bool ReadBounds(PatternNode& repeat) {
    const std::string_view before = rest_;
    const std::optional<int64_t> least = Eat("{") ? Count() : std::nullopt;
    const int64_t most = least && Eat(",") ? Count().value_or(kUnlimited) : least.value_or(0);
    if (!least || !Eat("}")) {
      rest_ = before;
      return false;
    }
    if (*least > most) throw Unenforceable("its bounds are out of order");
    repeat.least = *least;
    repeat.most = most;
    return true;
  }

  std::optional<int64_t> Count() {
    const std::string_view digits = Take(rest_, rest_.find_first_not_of("0123456789"));
    if (digits.empty()) return std::nullopt;
    int64_t count = kUnlimited;
    std::from_chars(digits.data(), digits.data() + digits.size(), count);
    return std::min(count, kUnlimited - 1);
  }

  CharSet Class() {
    const auto is_one = [](const CharSet& set) {
      return set.size() == 1 && set[0].first == set[0].last;
    };
    const auto member = [&] { return Eat("\\b") ? OneChar('\b') : Member(); };
    const bool negated = Eat("^");
    std::vector<CharRange> ranges;
    while (!Eat("]")) {
      CharSet first = member();
      if (is_one(first) && !rest_.starts_with("-]") && Eat("-")) {
        const CharSet last = member();
        if (is_one(last)) {
          if (last[0].last < first[0].first) throw Unenforceable("a range is out of order");
          first[0].last = last[0].last;
        } else {
          first.push_back({'-', '-'});
          first.insert(first.end(), last.begin(), last.end());
        }
      }
      ranges.insert(ranges.end(), first.begin(), first.end());
    }
    const CharSet set = ToCharSet(std::move(ranges));
    return negated ? Inverse(set) : set;
  }

  // A character, or an escape that stands for one or for a set.
  CharSet Member() {
    if (!Eat("\\")) return OneChar(Next());
    const char32_t escaped = Next();
    if (escaped >= 0x80 || std::isalnum(escaped) == 0) return OneChar(escaped);
    const auto letter = static_cast<char>(escaped);
    if (const size_t at = std::string_view("tnvfr").find(letter); at != std::string_view::npos) {
      return OneChar('\t' + at);
    }
    if (letter == '0') return OneChar(0);
    if (letter == 'c') return OneChar(Next() % 32);
    if (letter == 'x') return OneChar(Hex(Take(rest_, 2)));
    if (letter == 'u') return OneChar(UnicodeEscape());
    const auto lower = static_cast<char>(std::tolower(letter));
    if (!Contains("dwsp", {&lower, 1})) throw Unenforceable(fmt::format("it has \\{}", letter));
    const CharSet set = lower == 'p' ? Property() : ShorthandChars(lower);
    return letter == lower ? set : Inverse(set);
  }

  CharSet Property() {
    const std::string_view name = Eat("{") ? Until('}') : "";
    CharSet set = CategoryChars(name);
    if (set.empty()) throw Unenforceable(fmt::format("it has the property {:.40}", name));
    allowance_.Spend(8 * set.size());
    return set;
  }

  char32_t UnicodeEscape() {
    if (Eat("{")) return Hex(Until('}'));
    const char32_t unit = Hex(Take(rest_, 4));
    if ((unit & 0xFC00) != 0xD800 || !Eat("\\u")) return unit;
    return 0x10000 + ((unit & 0x3FF) << 10 | (Hex(Take(rest_, 4)) & 0x3FF));
  }

  static char32_t Hex(std::string_view digits) {
    uint32_t value = 0;
    const auto [stop, error] = std::from_chars(digits.begin(), digits.end(), value, 16);
    if (error != std::errc() || stop != digits.end() || value > kLastCodePoint) {
      throw Unenforceable("it has a malformed escape");
    }
    return value;
  }

  std::string_view Until(char end) {
    const std::string_view text = Take(rest_, rest_.find(end));
    Next();
    return text;
  }

  std::string_view rest_;
  Allowance& allowance_;
};

}  // namespace

PatternNode ParsePattern(std::string_view pattern, Allowance& allowance) {
  return PatternParser(pattern, allowance).Parse();
}

}  // namespace hadal
