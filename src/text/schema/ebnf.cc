#include "text/schema/ebnf.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "text/grammar/rules.h"
#include "text/utf8.h"

namespace hadal {
namespace {

constexpr CharRange kNonAscii = {0x80, kLastCodePoint};
constexpr CharRange kSurrogates = {0xD800, 0xDFFF};

const CharSet& CharsThatJsonEscapes() {
  static const CharSet kChars = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
  return kChars;
}

bool HasAll(const CharSet& set, CharRange range) {
  const auto found = std::ranges::lower_bound(set, range.last, {}, &CharRange::last);
  return found != set.end() && found->first <= range.first;
}

void AppendClassMember(char32_t character, std::string& text) {
  const bool surrogate = character >= kSurrogates.first && character <= kSurrogates.last;
  if (character < 0x80 ? std::isalnum(character) == 0 : surrogate) {
    text += fmt::format("\\u{:04x}", uint32_t{character});
  } else {
    AppendUtf8(character, text);
  }
}

std::string ClassText(const CharSet& set) {
  const bool negated = set.back().last == kLastCodePoint;
  std::string text = negated ? "[^" : "[";
  for (const CharRange range : negated ? Inverse(set) : set) {
    AppendClassMember(range.first, text);
    if (range.last > range.first) AppendClassMember(range.last, text += '-');
  }
  return text + ']';
}

}  // namespace

std::string Ebnf::Literal(std::string_view text) {
  std::string literal = "\"";
  for (const char byte : text) {
    if (byte == '"' || byte == '\\') literal += '\\';
    const bool control = static_cast<uint8_t>(byte) < 0x20;
    literal += control ? fmt::format("\\u{:04x}", int{byte}) : std::string(1, byte);
  }
  return literal + '"';
}

std::string Ebnf::Repeat(const std::string& part, CountRange count) {
  if (count.most == 0) return "\"\"";
  if (count.most < kUnlimited) return fmt::format("{}{{{},{}}}", part, count.least, count.most);
  return count.least == 0 ? part + "*" : fmt::format("{}{{{},}}", part, count.least);
}

std::string Ebnf::Add(const std::string& body) {
  allowance_.Spend(8 + body.size() / 8);
  std::string& name = names_[body];
  if (name.empty()) {
    name = Reserve();
    Define(name, body);
  }
  return name;
}

Expression Ebnf::AnyOf(const std::vector<Expression>& options) {
  std::string body;
  for (const Expression& option : options) {
    if (option) body.append(body.empty() ? "" : " | ").append(*option);
  }
  if (body.empty()) return std::nullopt;
  const bool is_name =
      body.starts_with('r') && body.find_first_not_of("0123456789", 1) == std::string::npos;
  return is_name ? body : Add(body);
}

std::string Ebnf::Reserve() { return fmt::format("r{}", num_rules_++); }

void Ebnf::Define(const std::string& name, const std::string& body) {
  allowance_.Spend(body.size());
  rules_ += fmt::format("{} ::= {}\n", name, body);
  rule::CheckSize("the grammar", rules_.size(), kMaxRuleBytes);
}

// What follows the backslash. Beyond ASCII, "\u" is offered only where every character may stand.
std::string Ebnf::Escape(const CharSet& chars) {
  constexpr std::string_view kShort = "\"\\/\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\/bfnrt";
  constexpr std::string_view kHex = "[0-9a-fA-F]";
  std::vector<Expression> options;
  for (size_t i = 0; i < kShort.size(); ++i) {
    const auto character = static_cast<char32_t>(kShort[i]);
    if (HasAll(chars, {character, character})) options.emplace_back(Literal(kLetters.substr(i, 1)));
  }
  if (HasAll(chars, {0, kLastCodePoint})) {
    options.emplace_back(fmt::format(R"("u" ([0-9a-cA-CefEF] {0} | [dD] [0-7] | )"
                                     R"([dD] [89abAB] {0} {0} "\\u" [dD] [c-fC-F]) {0} {0})",
                                     kHex));
  } else {
    for (char32_t control = 0; control < ' '; ++control) {
      if (!HasAll(chars, {control, control})) continue;
      options.emplace_back(Literal(fmt::format("u{:04x}", uint32_t{control})));
    }
  }
  return *AnyOf(options);
}

// XGrammar copies a rule that is only a class into each place where it is used, and prepares token
// masks for each copy. The long lists of Unicode's categories are therefore one step further away.
std::vector<std::string> Ebnf::Spellings(const CharSet& chars, StringSpelling spelling) {
  constexpr size_t kMostRanges = 32;
  allowance_.Spend(16 + chars.size());
  std::vector<std::string> spellings;
  CharSet plain = spelling.escaped ? Without(chars, CharsThatJsonEscapes()) : chars;
  if (plain != chars) spellings.push_back(R"("\\" )" + Escape(chars));
  if (plain.size() > kMostRanges) {
    const CharSet wide = Without(plain, Inverse({kNonAscii}));
    if (!wide.empty()) spellings.push_back(Add(Add(ClassText(wide))));
    plain = Without(plain, {kNonAscii});
  }
  if (!plain.empty()) spellings.push_back(ClassText(plain));
  return spellings;
}

Expression Ebnf::Text(const Automaton& automaton, StringSpelling spelling) {
  if (automaton.states.empty()) return std::nullopt;
  std::string& start = texts_[{spelling, automaton}];
  if (!start.empty()) return start;
  std::vector<std::string> names(automaton.states.size());
  std::ranges::generate(names, [this] { return Reserve(); });
  for (size_t i = 0; i < names.size(); ++i) {
    std::map<int, CharSet> by_target;
    for (const auto& [range, target] : automaton.states[i].edges)
      by_target[target].push_back(range);
    std::vector<std::string> options;
    if (automaton.states[i].accepts) options.push_back(Literal(spelling.end));
    for (const auto& [target, chars] : by_target) {
      for (const std::string& character : Spellings(ToCharSet(chars), spelling)) {
        options.push_back(character + " " + names[target]);
      }
    }
    Define(names[i], fmt::format("{}", fmt::join(options, " | ")));
  }
  return start = names.front();
}

// XGrammar takes some 30 ms to prepare the mask of each place where almost any token may follow,
// and counts quickly only in a run of one negated class. So two paths go side by side. One counts
// characters through a shared rule, which has one mask and leaves every token undecided. The other
// starts afresh after each escape, assumes that no other follows, and decides nearly all tokens.
Expression Ebnf::TextOfLength(CountRange length, StringSpelling spelling) {
  constexpr int64_t kBlock = 32;        // Far from the end, characters are counted in blocks.
  constexpr int64_t kLastExact = 64;    // Longer than nearly every token.
  constexpr int64_t kFirstExact = 512;  // Of the least length; before that only one path runs.
  constexpr int64_t kFewUses = 4;
  if (length.least > length.most) return std::nullopt;
  const bool limited = length.most < kUnlimited;
  const std::string end = Literal(spelling.end);
  const auto end_char = static_cast<char32_t>(spelling.end.front());
  const std::string plain =
      ClassText(Inverse(spelling.escaped ? CharsThatJsonEscapes() : CharSet{{end_char, end_char}}));
  const std::string escape =
      Add(spelling.escaped ? R"("\\" )" + Escape({{0, kLastCodePoint}}) : end);
  const std::string any_character = Add(plain + " | " + escape);
  // Even to skip the decided tokens takes a millisecond, so a lookahead leaves the counting path
  // only those that may hold an escape, which vocabularies keep among punctuation. XGrammar would
  // take the lookahead of a rule with one use for all that may follow it.
  const std::string before_escape =
      Add(fmt::format(R"([ -/:-@\[-`{{-~]* {})", spelling.escaped ? R"("\\")" : end));
  const std::string character =
      std::max(length.least, limited ? length.most : 0) < kFewUses
          ? any_character
          : Add(fmt::format("{} | {} (={})", plain, escape, before_escape));

  // For the characters that are left: both paths, and the counting one alone.
  std::string both = end;
  std::string counting;
  const auto prepend_character = [&](CountRange left) {
    counting =
        *AnyOf({counting.empty() ? Expression() : character + " " + counting, escape + " " + both});
    both = Add(fmt::format("{} {} | {}", Repeat(plain, left), end, counting));
  };
  const int64_t optional = length.most - length.least;
  if (limited) {
    const int64_t num_blocks = std::max<int64_t>(optional - kLastExact, 0) / kBlock;
    for (int64_t left = 1; left <= optional - num_blocks * kBlock; ++left) {
      prepend_character({0, left});
    }
    if (num_blocks > 0) {
      const std::string block = Add(Repeat(character, {kBlock, kBlock}));
      counting = both = Add(Repeat(block, {0, num_blocks}) + " " + both);
    }
  } else {
    counting = both = *Text(AnyText(), spelling);
  }
  const int64_t num_exact = std::min(length.least, kFirstExact);
  for (int64_t left = 1; left <= num_exact; ++left) {
    prepend_character({left, limited ? left + optional : kUnlimited});
  }
  const int64_t num_before = length.least - num_exact;
  if (num_before == 0) return both;
  return Add(fmt::format("{} {} | {} {}", Repeat(plain, length), end,
                         Repeat(any_character, {num_before, num_before}), both));
}

}  // namespace hadal
