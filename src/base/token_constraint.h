// Which tokens one sequence may produce. The text layer makes constraints and the engine obeys
// them. One thread at a time may use a constraint.
#pragma once

#include <cstdint>
#include <span>

#include "base/error.h"

namespace hadal {

// FillMask gave up, because the mask would have held its caller for too long. Nothing is lost: the
// constraint is slow from then on, and has the mask once Prepare says so.
class MaskIsLate : public Error {
 public:
  MaskIsLate() : Error(ErrorCode::kInvalidArgument, "the grammar is too slow to follow") {}
};

// It follows the output token by token. No method waits, or works for more than milliseconds. Any
// may throw Error, which fails the request unless it is MaskIsLate.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  // Writes a bit for each token of the vocabulary, lowest first, set if the token may come next.
  // At least one is. Returns false, and need not write, if any token may.
  virtual bool FillMask(std::span<uint32_t> mask) = 0;
  // Returns false, and changes nothing, if the token is not allowed. A slow constraint may find
  // that out only later.
  virtual bool Accept(int32_t token) = 0;
  // Takes back the latest accepted tokens, which were only drafts.
  virtual void Rollback(int num_tokens) = 0;

  // While this is true, masks are made on another thread. The sequence must then sit out every step
  // until its samples have all been accepted and Prepare returns true.
  virtual bool IsSlow() const { return false; }
  // Has the next mask made, and the one after each of `drafts`. Ask again until it returns true.
  virtual bool Prepare(std::span<const int32_t> /*drafts*/) { return true; }
};

}  // namespace hadal
