// Grammars compiled for one vocabulary. XGrammar does the work, and nothing else includes it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/token_constraint.h"

namespace hadal {

struct GrammarSource {
  std::string rule;     // As grammar/rules.h makes them.
  bool strict = false;  // Refuse it, rather than enforce only a part of it.

  auto operator<=>(const GrammarSource&) const = default;
};

// It never changes, so any number of threads may share one.
class Grammar {
 public:
  virtual ~Grammar() = default;

  // The matcher allows text of the grammar, then an end token, and after that anything. It is never
  // slow, and takes as long as it needs: PaceGrammar makes it fit for the engine.
  virtual std::unique_ptr<TokenConstraint> NewMatcher() const = 0;
  virtual size_t memory_bytes() const = 0;
};

// Any number of threads may compile at once.
class GrammarCompiler {
 public:
  // `token_texts` has an entry for each logit. A token with no text is never allowed.
  GrammarCompiler(const std::vector<std::string>& token_texts,
                  const std::vector<int32_t>& end_tokens);
  ~GrammarCompiler();

  // Throws kInvalidArgument. Only RunInterruptibly limits its time and memory.
  std::shared_ptr<const Grammar> Compile(const GrammarSource& source) const;

 private:
  struct Library;
  std::unique_ptr<Library> library_;
};

}  // namespace hadal
