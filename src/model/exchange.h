// The places where a forward pass meets those of the other ranks: after attention, around the FFN
// and after the head. On a single rank each is the plain op.
#pragma once

#include "backend/backend.h"
#include "backend/communicator.h"
#include "model/sharding.h"

namespace hadal {

class Builder;
struct Pass;

class Exchange {
 public:
  // With no communicator it leaves the collectives out, which serves to measure scratch.
  Exchange(Builder& builder, Communicator* communicator);

  // Attention's last projection, from this rank's heads. `output.out` gets that of all heads.
  void ProjectHeads(const Pass& pass, const HeadCut& cut, const Tensor& heads,
                    Projection output) const;

  // `args` has this rank's weights, which may be none, and its group's rows; `out` is `x`. It gets
  // the result of the whole layer.
  void FeedForward(const Pass& pass, FeedForwardArgs args) const;

  // `head` is the whole matrix, or with one group this rank's even share of its rows.
  void Logits(Backend& backend, const Matrix& head, const Tensor& x, const Tensor& out) const;

 private:
  // This group's place among the rows of all groups.
  struct Place {
    Slice own;
    int total = 0;
    bool even = true;  // All groups have as many rows.
  };

  Place PlaceOf(const Pass& pass) const;
  Tensor Gather(Backend& backend, const Place& place, const Tensor& own, const Tensor& room) const;
  void AllReduce(const Tensor& x) const;
  void AllGather(const Tensor& blocks) const;

  Sharding sharding_;
  Communicator* communicator_;
  Tensor rows_;    // [dp_size * max_tokens, d], act
  Tensor tokens_;  // [dp_size * max_tokens, 1], i32
  Tensor logits_;  // [tp_size * rows of a tile, vocab_size / tp_size], f32
};

}  // namespace hadal
