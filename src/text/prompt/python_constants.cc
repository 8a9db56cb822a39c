#include "text/prompt/python_constants.h"

#include <charconv>
#include <cstdint>
#include <set>

#include "text/scan.h"
#include "text/utf8.h"

namespace hadal {
namespace {

bool StartsWithAny(std::string_view text, std::string_view bytes) {
  return !text.empty() && bytes.find(text.front()) != std::string_view::npos;
}

// Skips spaces, comments and continued lines, and line ends too inside brackets.
void SkipBlank(std::string_view& source, bool in_brackets) {
  while (true) {
    SkipAny(source, in_brackets ? kAsciiSpace : " \t");
    if (source.starts_with('#')) {
      Take(source, source.find('\n'));
    } else if (!ConsumePrefix(source, "\\\n")) {
      return;
    }
  }
}

bool AppendCodePoint(std::string_view digits, int base, std::string& value) {
  uint32_t code = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), code, base);
  if (error != std::errc() || end != digits.end()) return false;
  if (code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) return false;
  AppendUtf8(code, value);
  return true;
}

// `source` starts after the backslash and is not empty.
bool AppendEscape(std::string_view& source, std::string& value) {
  constexpr std::string_view kLetters = "\\'\"abfnrtv";
  constexpr std::string_view kCharacters = "\\'\"\a\b\f\n\r\t\v";
  constexpr std::string_view kOctal = "01234567";
  if (StartsWithAny(source, kOctal)) {
    const size_t length = source.substr(0, 3).find_first_not_of(kOctal);
    return AppendCodePoint(Take(source, std::min<size_t>(length, 3)), 8, value);
  }
  const char letter = Take(source, 1).front();
  if (letter == 'x') return AppendCodePoint(Take(source, 2), 16, value);
  if (letter == 'u') return AppendCodePoint(Take(source, 4), 16, value);
  if (letter == 'U') return AppendCodePoint(Take(source, 8), 16, value);
  if (const size_t index = kLetters.find(letter); index != std::string_view::npos) {
    value += kCharacters[index];
  } else if (letter != '\n') {
    value += {'\\', letter};
  }
  return letter != 'N';  // \N{...} would need Unicode's names.
}

bool AtLiteral(std::string_view source) {
  if (StartsWithAny(source, "rRuU")) source.remove_prefix(1);
  return StartsWithAny(source, "'\"");
}

// Consumes one literal, even if it returns false for an escape that it cannot read.
bool AppendLiteral(std::string_view& source, std::string& value, bool may_span_lines = false) {
  const bool raw = StartsWithAny(source, "rR");
  SkipAny(source, "rRuU");
  const bool triple = source.starts_with("\"\"\"") || source.starts_with("'''");
  const std::string_view quote = Take(source, triple ? 3 : 1);
  bool readable = true;
  while (!ConsumePrefix(source, quote)) {
    if (source.empty() || (!triple && !may_span_lines && source.front() == '\n')) return false;
    if (source.front() != '\\' || source.size() == 1) {
      value += Take(source, 1);
    } else if (raw) {
      value += Take(source, 2);
    } else {
      source.remove_prefix(1);
      readable &= AppendEscape(source, value);
    }
  }
  return readable;
}

// Literals that are joined by nearness or by "+", in any parentheses.
std::optional<std::string> ReadString(std::string_view& source, bool in_brackets) {
  std::string value;
  size_t depth = 0;
  for (bool complete = false;;) {
    SkipBlank(source, in_brackets || depth > 0);
    if (AtLiteral(source)) {
      if (!AppendLiteral(source, value)) return std::nullopt;
      complete = true;
    } else if (!complete && ConsumePrefix(source, "(")) {
      ++depth;
    } else if (complete && depth > 0 && ConsumePrefix(source, ")")) {
      --depth;
    } else if (complete && ConsumePrefix(source, "+")) {
      complete = false;
    } else {
      return complete && depth == 0 ? std::optional(value) : std::nullopt;
    }
  }
}

// The source from the value of the last top-level assignment to `name`.
std::optional<std::string_view> FindAssignment(std::string_view source, std::string_view name) {
  std::optional<std::string_view> found;
  for (bool line_start = true; !source.empty();) {
    if (line_start && ConsumePrefix(source, name)) {
      SkipAny(source, " \t");
      if (source.starts_with(':')) Take(source, source.find_first_of("=\n"));
      if (!source.starts_with("==") && ConsumePrefix(source, "=")) found = source;
    }
    line_start = source.starts_with('\n');
    if (AtLiteral(source)) {
      std::string skipped;
      AppendLiteral(source, skipped);
    } else {
      Take(source, source.starts_with('#') ? source.find('\n') : 1);
    }
  }
  return found;
}

bool AtEndOfStatement(std::string_view source) {
  SkipBlank(source, false);
  return source.empty() || StartsWithAny(source, "\n;");
}

}  // namespace

std::optional<std::string> FindPythonString(std::string_view source, std::string_view name) {
  auto rest = FindAssignment(source, name);
  if (!rest) return std::nullopt;
  auto value = ReadString(*rest, false);
  if (!AtEndOfStatement(*rest)) return std::nullopt;
  return value;
}

std::optional<std::map<std::string, std::string>> FindPythonStringDict(std::string_view source,
                                                                       std::string_view name) {
  auto rest = FindAssignment(source, name);
  if (!rest) return std::nullopt;
  SkipBlank(*rest, false);
  if (!ConsumePrefix(*rest, "{")) return std::nullopt;
  std::map<std::string, std::string> dict;
  for (SkipBlank(*rest, true); !ConsumePrefix(*rest, "}"); SkipBlank(*rest, true)) {
    const auto key = ReadString(*rest, true);
    if (!key || !ConsumePrefix(*rest, ":")) return std::nullopt;
    const auto value = ReadString(*rest, true);
    if (!value || !(ConsumePrefix(*rest, ",") || rest->starts_with('}'))) return std::nullopt;
    dict[*key] = *value;
  }
  if (!AtEndOfStatement(*rest)) return std::nullopt;
  return dict;
}

std::optional<std::string> FindJinjaString(std::string_view source, std::string_view name,
                                           const StringVariables& variables) {
  const std::string opening = "set " + std::string(name);
  Take(source, source.find(opening));
  ConsumePrefix(source, opening);
  SkipAny(source, kAsciiSpace);
  if (!ConsumePrefix(source, "=")) return std::nullopt;
  std::string value;
  do {
    SkipAny(source, kAsciiSpace);
    if (StartsWithAny(source, "'\"")) {
      if (!AppendLiteral(source, value, /*may_span_lines=*/true)) return std::nullopt;
    } else {
      const auto variable = variables.find(Take(source, source.find_first_of(" \t\n+~-%")));
      if (variable == variables.end()) return std::nullopt;
      value += variable->second;
    }
    SkipAny(source, kAsciiSpace);
  } while (ConsumePrefix(source, "+") || ConsumePrefix(source, "~"));
  ConsumePrefix(source, "-");
  return source.starts_with("%}") ? std::optional(value) : std::nullopt;
}

std::vector<std::string> FindJinjaLiterals(std::string_view source, std::string_view start) {
  std::set<std::string> literals;
  for (size_t at = 0; (at = source.find(start, 1)) != std::string_view::npos;) {
    source.remove_prefix(at - 1);
    if (std::string value; !StartsWithAny(source, "'\"")) {
      source.remove_prefix(1);
    } else if (AppendLiteral(source, value, /*may_span_lines=*/true)) {
      literals.insert(value);
    }
  }
  return {literals.begin(), literals.end()};
}

}  // namespace hadal
