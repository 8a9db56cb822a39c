#include "engine/run/step_buffers.h"

#include <algorithm>

#include "backend/backend.h"

namespace hadal {
namespace {

// Scoring a prompt reads the output head once for each tile of this many rows, or more.
constexpr int kScoreTileRows = 128;

// Cuts arrays off the front of a block of memory.
class Carver {
 public:
  Carver(std::byte* base, size_t alignment) : base_(base), alignment_(alignment) {}

  template <typename T>
  T* Take(int64_t count) {
    T* array = reinterpret_cast<T*>(base_ + bytes_);
    bytes_ += RoundUp(count * sizeof(T), alignment_);
    return array;
  }

  Tensor TakeTensor(DType dtype, int64_t rows, int64_t cols) {
    return Tensor::Dense(Take<std::byte>(rows * cols * ElementBytes(dtype)), dtype, rows, cols);
  }

  size_t bytes() const { return bytes_; }

 private:
  std::byte* base_;
  size_t alignment_;
  size_t bytes_ = 0;
};

constexpr size_t kArrayAlignment = 16;

StepResults::Scores TakeScores(Carver& carver, int64_t rows, int num_top) {
  return {.num_top = num_top,
          .logprobs = carver.Take<float>(rows),
          .top_tokens = carver.Take<int32_t>(rows * num_top),
          .top_logprobs = carver.Take<float>(rows * num_top)};
}

ScoreTable ViewOf(const StepResults::Scores& scores) {
  return {scores.num_top, scores.logprobs, scores.top_tokens, scores.top_logprobs};
}

// No step has this shape, and none has a longer array than it has.
StepShape UpperBoundShape(const StepLimits& limits) {
  return {.num_decoding = limits.max_decode_rows,
          .prefills = {{.num_tokens = limits.max_prefill_tokens}},
          .num_last_chunks = limits.max_sequences,
          .scored = {{.count = limits.max_prefill_tokens}},
          .logprobs = kMaxTopLogprobs,
          .prompt_logprobs = kMaxTopLogprobs};
}

}  // namespace

int StepShape::num_rows() const {
  int rows = num_decode_rows();
  for (const Segment& segment : prefills) rows += segment.num_tokens;
  return rows;
}

int StepShape::num_scored() const {
  int rows = 0;
  for (const RowRange& range : scored) rows += range.count;
  return rows;
}

StepInputs::StepInputs(std::byte* base, const StepShape& shape) {
  Carver carver(base, kArrayAlignment);
  const int num_rows = shape.num_rows();
  sequence_slots = carver.Take<int32_t>(shape.num_sampling());
  last_rows = carver.Take<int32_t>(shape.num_sampling());
  tokens = carver.Take<int32_t>(num_rows);
  slots = carver.Take<int32_t>(num_rows);
  positions = carver.Take<int32_t>(num_rows);
  offsets = carver.Take<int32_t>(num_rows);
  next_tokens = carver.Take<int32_t>(num_rows);
  tape_rows = carver.Take<int32_t>(num_rows);
  idle_rows = carver.Take<int32_t>(num_rows);
  sample_rows = carver.Take<int32_t>(shape.num_samples());
  last_positions = carver.Take<int32_t>(shape.num_last_chunks);
  unused = carver.Take<int32_t>(2 * shape.num_last_chunks);
  bytes = carver.bytes();
}

StepResults::StepResults(std::byte* base, const StepShape& shape) {
  Carver carver(base, kArrayAlignment);
  samples = carver.Take<int32_t>(shape.num_samples());
  num_kept = carver.Take<int32_t>(shape.num_decoding);
  num_verified = carver.Take<int32_t>(shape.num_decoding);
  if (shape.logprobs) sample_scores = TakeScores(carver, shape.num_samples(), *shape.logprobs);
  prompt_scores = TakeScores(carver, shape.num_scored(), shape.prompt_logprobs);
  bytes = carver.bytes();
}

StepOutput StepResults::View() const {
  return {samples, num_kept, ViewOf(sample_scores), ViewOf(prompt_scores), nullptr, num_verified};
}

StepMemory::StepMemory(std::byte* base, const StepLimits& limits, int vocab_size) {
  const int num_slots = limits.max_sequences + 1;
  const int logit_rows =
      std::max(limits.max_decode_rows, std::min(kScoreTileRows, limits.max_prefill_tokens));
  input_bytes = StepInputs(PlaceholderAddress(), UpperBoundShape(limits)).bytes;
  result_bytes = StepResults(PlaceholderAddress(), UpperBoundShape(limits)).bytes;

  Carver carver(base, kBufferAlignment);
  progress.lengths = carver.Take<int32_t>(num_slots);
  progress.pending = carver.TakeTensor(DType::kI32, num_slots, kMaxDecodeRows);
  if (!limits.verifies_all_drafts) {
    progress.confidences = carver.TakeTensor(DType::kF32, num_slots, kMaxDecodeRows);
  }
  settings = carver.Take<SlotSampling>(num_slots);
  tape_starts = carver.Take<int32_t>(num_slots);
  least_chance = carver.Take<float>(1);
  biases = carver.Take<LogitBias>(num_slots * kMaxLogitBiases);
  token_counts = carver.TakeTensor(DType::kI32, num_slots, vocab_size);
  page_table = carver.TakeTensor(DType::kI32, num_slots, MaxPositions(limits) / kPageTokens);
  logits = carver.TakeTensor(DType::kF32, logit_rows, vocab_size);
  masks = carver.TakeTensor(DType::kI32, limits.max_decode_rows,
                            CeilDiv(vocab_size, kTokensPerMaskWord));
  mask_indices = carver.Take<int32_t>(limits.max_decode_rows);
  inputs = carver.Take<std::byte>(input_bytes);
  results = carver.Take<std::byte>(result_bytes);
  bytes = carver.bytes();
}

std::byte* PlaceholderAddress() {
  alignas(kBufferAlignment) static std::byte placeholder;
  return &placeholder;
}

int MaxPositions(const StepLimits& limits) {
  return RoundUp(limits.context_length + kOvershootTokens, kPageTokens);
}

}  // namespace hadal
