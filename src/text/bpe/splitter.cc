#include "text/bpe/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <cstdint>
#include <limits>
#include <new>
#include <vector>

#include "base/error.h"

namespace hadal {
namespace {

struct Free {
  void operator()(pcre2_code* code) const { pcre2_code_free(code); }
  void operator()(pcre2_match_data* match) const { pcre2_match_data_free(match); }
  void operator()(pcre2_match_context* context) const { pcre2_match_context_free(context); }
};

template <typename T>
using Owned = std::unique_ptr<T, Free>;

struct Pattern {
  Owned<pcre2_code> code;
  bool jit;  // False where the system forbids executable memory.
};

std::string ErrorText(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// The patterns are written for Oniguruma, whose \s is Unicode's White_Space. PCRE2's adds U+180E.
std::string SpellOutWhiteSpace(std::string_view pattern) {
  constexpr std::string_view kWhiteSpace = R"(\t-\r\x{85}\p{Z})";
  std::string result;
  bool in_class = false;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view item = pattern.substr(i, pattern[i] == '\\' ? 2 : 1);
    i += item.size() - 1;
    if (item == "\\s") {
      result += in_class ? std::string(kWhiteSpace) : fmt::format("[{}]", kWhiteSpace);
    } else if (item == "\\S" && !in_class) {
      result += fmt::format("[^{}]", kWhiteSpace);
    } else {
      if (item == "[" || item == "]") in_class = item == "[";
      result += item;
    }
  }
  return result;
}

Pattern Compile(const std::string& source) {
  const std::string spelled = SpellOutWhiteSpace(source);
  int error = 0;
  PCRE2_SIZE offset = 0;
  // In Oniguruma, ^ and $ match at every line.
  Owned<pcre2_code> code(pcre2_compile(
      reinterpret_cast<PCRE2_SPTR>(spelled.data()), spelled.size(),
      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr));
  if (!code) {
    Fail(ErrorCode::kUnsupported, "tokenizer.json: cannot compile the pattern \"{:.200}\": {}",
         source, ErrorText(error));
  }
  const bool jit = pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE) == 0;
  return {std::move(code), jit};
}

// The state of one call of Split.
class SplitPass {
 public:
  SplitPass(pcre2_match_context* context, const Splitter::PieceSink& sink)
      : context_(context), sink_(sink), match_(pcre2_match_data_create(1, nullptr)) {
    if (!match_) throw std::bad_alloc();
  }

  void Split(std::string_view text, std::span<const Pattern> patterns) {
    if (text.empty()) return;
    if (patterns.empty()) return sink_(text);
    for (size_t done = 0; done < text.size();) {
      const auto [begin, end] = NextMatch(patterns.front(), text, done);
      Split(text.substr(done, begin - done), patterns.subspan(1));
      Split(text.substr(begin, end - begin), patterns.subspan(1));
      done = end;
    }
  }

 private:
  // An empty range at the end of `text` if there is no match.
  std::pair<size_t, size_t> NextMatch(const Pattern& pattern, std::string_view text, size_t from) {
    const auto match = pattern.jit ? pcre2_jit_match : pcre2_match;
    const int result =
        match(pattern.code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
              PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match_.get(), context_);
    if (result == PCRE2_ERROR_NOMATCH) return {text.size(), text.size()};
    if (result < 0) {
      Fail(ErrorCode::kInvalidArgument, "the tokenizer's pattern cannot split this text: {}",
           ErrorText(result));
    }
    const PCRE2_SIZE* range = pcre2_get_ovector_pointer(match_.get());
    return {range[0], range[1]};
  }

  pcre2_match_context* context_;
  const Splitter::PieceSink& sink_;
  Owned<pcre2_match_data> match_;
};

}  // namespace

struct Splitter::Patterns {
  std::vector<Pattern> list;
  Owned<pcre2_match_context> context{pcre2_match_context_create(nullptr)};
};

Splitter::Splitter(std::span<const std::string> patterns)
    : patterns_(std::make_unique<Patterns>()) {
  // Splitting recurses once per pattern. Published tokenizers have at most six.
  constexpr size_t kMaxPatterns = 64;
  if (patterns.size() > kMaxPatterns) {
    Fail(ErrorCode::kUnsupported, "tokenizer.json has {} split patterns; the limit is {}",
         patterns.size(), kMaxPatterns);
  }
  for (const std::string& pattern : patterns) patterns_->list.push_back(Compile(pattern));
  // The default limit is reached by backing out of one run of ten million spaces.
  pcre2_set_match_limit(patterns_->context.get(), std::numeric_limits<uint32_t>::max());
}

Splitter::~Splitter() = default;

void Splitter::Split(std::string_view text, const PieceSink& sink) const {
  SplitPass(patterns_->context.get(), sink).Split(text, patterns_->list);
}

}  // namespace hadal
