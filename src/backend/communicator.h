// Collectives among the ranks that run one model together. Each rank has its own communicator,
// used by the thread that uses its back end.
//
// Like ops they only enqueue, on the back end's memory and in its order. Every rank makes the same
// calls with the same sizes, and gets the same bits.
#pragma once

#include <cstddef>

#include "base/tensor.h"

namespace hadal {

class Communicator {
 public:
  virtual ~Communicator() = default;

  // Replaces `x`, which is contiguous and act or i32, with its sum over the ranks.
  virtual void AllReduce(const Tensor& x) = 0;
  // `blocks` has `block_bytes` for each rank in turn. A rank brings its own, and gets the others.
  virtual void AllGather(void* blocks, size_t block_bytes) = 0;
};

// A back end whose queue is a cudaStream_t or hipStream_t, which a vendor's library can share.
class StreamOwner {
 public:
  virtual ~StreamOwner() = default;
  virtual void* native_stream() const = 0;
};

}  // namespace hadal
