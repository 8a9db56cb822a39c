// Which tokens one sequence may produce. The text layer makes constraints and the engine obeys
// them. One thread at a time may use a constraint.
#pragma once

#include <cstdint>
#include <span>

namespace hadal {

// It follows the output token by token. Any method may throw Error, which fails the request.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  // Writes a bit for each token of the vocabulary, lowest first, set if the token may come next.
  // At least one is. Returns false, and need not write, if any token may.
  virtual bool FillMask(std::span<uint32_t> mask) = 0;
  // Returns false, and changes nothing, if the token is not allowed.
  virtual bool Accept(int32_t token) = 0;
  // Takes back the latest accepted tokens, which were only drafts.
  virtual void Rollback(int num_tokens) = 0;
};

}  // namespace hadal
