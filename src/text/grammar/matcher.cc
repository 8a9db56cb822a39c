#include "text/grammar/matcher.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <exception>
#include <new>
#include <optional>
#include <utility>

#include "base/error.h"

namespace hadal {
namespace {

// XGrammar's own cache shares the masks of rules that recur, such as JSON's strings. They get a
// third of this, and the rest would be for whole grammars.
constexpr int64_t kLibraryCacheBytes = 3 * (128 << 20);

// XGrammar warns where it leaves out a part of a schema or pattern. This is the first such warning.
thread_local std::string first_warning;

class Matcher final : public TokenConstraint {
 public:
  explicit Matcher(const xgrammar::CompiledGrammar& grammar) : matcher_(grammar) {}

  bool FillMask(std::span<uint32_t> mask) override {
    if (matcher_.IsTerminated()) return false;
    int64_t num_words = std::ssize(mask);
    DLTensor tensor = {.data = mask.data(),
                       .device = {kDLCPU, 0},
                       .ndim = 1,
                       .dtype = xgrammar::GetBitmaskDLType(),
                       .shape = &num_words};
    matcher_.FillNextTokenBitmask(&tensor);
    if (std::ranges::all_of(mask, [](uint32_t word) { return word == 0; })) {
      Fail(ErrorCode::kInvalidArgument, "the grammar allows no way to go on from the reply so far");
    }
    return true;
  }

  bool Accept(int32_t token) override {
    if (!matcher_.IsTerminated()) return matcher_.AcceptToken(token);
    ++tokens_past_end_;
    return true;
  }

  void Rollback(int num_tokens) override {
    const int past_end = std::min(num_tokens, tokens_past_end_);
    tokens_past_end_ -= past_end;
    matcher_.Rollback(num_tokens - past_end);
  }

 private:
  xgrammar::GrammarMatcher matcher_;
  int tokens_past_end_ = 0;
};

class CompiledGrammar final : public Grammar {
 public:
  explicit CompiledGrammar(xgrammar::CompiledGrammar grammar)
      : grammar_(std::move(grammar)), memory_bytes_(grammar_.MemorySizeBytes()) {}

  std::unique_ptr<TokenConstraint> NewMatcher() const override {
    return std::make_unique<Matcher>(grammar_);
  }
  size_t memory_bytes() const override { return memory_bytes_; }

 private:
  xgrammar::CompiledGrammar grammar_;
  size_t memory_bytes_;
};

// A pass of its own, so that a refusal does not wait for the masks.
void CheckEnforceable(const std::string& structural_tag) {
  first_warning.clear();
  xgrammar::Grammar::FromStructuralTag(structural_tag);
  if (first_warning.empty()) return;
  Fail(ErrorCode::kInvalidArgument, "a part of it cannot be enforced ({:.200})", first_warning);
}

}  // namespace

struct GrammarCompiler::Library {
  xgrammar::GrammarCompiler compiler;
};

// With one thread XGrammar works on its caller's, where its errors and warnings can be caught.
GrammarCompiler::GrammarCompiler(const std::vector<std::string>& token_texts,
                                 const std::vector<int32_t>& end_tokens)
    : library_(new Library{xgrammar::GrammarCompiler(
          xgrammar::TokenizerInfo(token_texts, xgrammar::VocabType::RAW, std::nullopt, end_tokens),
          /*max_threads=*/1, /*cache_enabled=*/true, kLibraryCacheBytes)}) {}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::Compile(const GrammarSource& source) const {
  const std::string tag = fmt::format(R"({{"type":"structural_tag","format":{}}})", source.rule);
  try {
    if (source.strict) CheckEnforceable(tag);
    return std::make_shared<CompiledGrammar>(library_->compiler.CompileStructuralTag(tag));
  } catch (const std::bad_alloc&) {
    Fail(ErrorCode::kOutOfMemory, "there is no memory left to compile the grammar");
  } catch (const std::exception& error) {
    Fail(ErrorCode::kInvalidArgument, "the schema or pattern is refused: {:.300}", error.what());
  }
}

}  // namespace hadal

// XGrammar is built to report through these two.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  // A failed check quotes its own source first.
  constexpr std::string_view kEndOfCheck = ") is false: ";
  const size_t check = message.find(kEndOfCheck);
  throw hadal::Error(hadal::ErrorCode::kInvalidArgument,
                     message.substr(check == std::string::npos ? 0 : check + kEndOfCheck.size()));
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& message) {
  if (hadal::first_warning.empty()) hadal::first_warning = message;
}

}  // namespace xgrammar
