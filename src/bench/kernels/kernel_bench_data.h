// Random arguments for the ops that `hadal bench kernels` times, in a back end's memory.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "backend/backend.h"

namespace hadal {

// Sequences of one length, which each add `new_tokens` to reach it.
struct BenchSequences {
  int count = 1;
  int new_tokens = 1;
  int length = 0;

  int rows() const { return count * new_tokens; }
  int pages_each() const { return CeilDiv(length, kPageTokens); }
};

// Owns what it returns until Clear(). One thread uses it.
class BenchData {
 public:
  explicit BenchData(Backend& backend);

  Backend& backend() const { return backend_; }
  // Frees everything. The same calls then give the same values as they did after the last Clear().
  void Clear();

  // Runs ops once, with the scratch that they need.
  void Run(const std::function<void()>& ops);

  // Values have mean 0 and deviation 1.
  Tensor Activations(int64_t rows, int64_t cols);
  Tensor Floats(int64_t rows, int64_t cols);
  const float* Floats(int64_t count) { return Floats(1, count).Row<float>(0); }
  Tensor Fp8Values(int64_t rows, int64_t cols);  // Scaled to fill the range of E4M3.
  // Read-only rows that overlap, so that a million of them take no memory.
  Tensor OverlappingRows(DType dtype, int64_t rows, int64_t cols) const;
  Tensor Ints(int64_t cols, const std::vector<int32_t>& values);
  Tensor Output(DType dtype, int64_t rows, int64_t cols);
  Matrix Weights(const MatrixShape& shape);
  Norm RandomNorm(int width) { return {Floats(width), 1e-6F}; }
  Rope rope() const { return {frequencies_}; }

  // The sequences take slots 1 onwards and consecutive pages. More than kMaxDecodeRows new tokens
  // make a prompt.
  Batch NewBatch(const BenchSequences& sequences);
  // For each row, `top_k` of the entries that it sees, in ascending order.
  Tensor RandomSelection(const BenchSequences& sequences, const PagedCache& cache, int top_k);

  // `fill` writes the first `filled_tokens` of one sequence, and the other pages are copies.
  PagedCache NewCache(PagedCache cache, const BenchSequences& sequences, int filled_tokens,
                      const std::function<void(const Batch&, const PagedCache&)>& fill);
  // Slot 1 can be filled and then given to CopyToAllSlots().
  RingCache NewRing(CacheFormat format, int width, int span, int num_sequences);
  void CopyToAllSlots(const RingCache& ring, int num_sequences);

 private:
  struct Slab {
    Buffer buffer;
    size_t capacity_bytes = 0;
    size_t used_bytes = 0;
  };

  std::byte* Take(size_t bytes);
  void Repeat(std::byte* data, size_t filled_bytes, size_t total_bytes);
  Tensor Random(DType dtype, int64_t rows, int64_t cols);
  uint64_t RandomBits() { return MixBits(counter_++); }

  Backend& backend_;
  Buffer constants_;  // The four arrays below.
  float* random_f32_;
  uint16_t* random_bf16_;
  float* frequencies_;
  uint8_t* random_e4m3_;
  std::vector<Slab> slabs_;
  std::vector<std::vector<Segment>> prompts_;
  uint64_t counter_ = 0;
};

}  // namespace hadal
