// Arguments of the ops that turn logits into tokens and carry sequences from one step to the next
// without the host. `reference/` defines what they compute, and dense_ops.h has the conventions.
#pragma once

#include <cmath>
#include <cstdint>

#include "backend/batch.h"
#include "base/portable.h"
#include "base/tensor.h"

namespace hadal {

inline constexpr int kMaxLogitBiases = 1024;
inline constexpr int kMaxTopLogprobs = 20;

// A slot's token counts hold kSeenInPrompt for a prompt token, plus kSeenInOutput for each time
// that it was generated.
inline constexpr int32_t kSeenInPrompt = 1;
inline constexpr int32_t kSeenInOutput = 2;

// A slot's settings, applied in the order of the fields.
struct SlotSampling {
  int32_t num_biases = 0;
  float repetition_penalty = 1;  // Divides a seen token's logit, or multiplies a negative one.
  float presence_penalty = 0;    // These two count generated tokens only.
  float frequency_penalty = 0;
  float temperature = 0;  // 0: the best token, the lower id winning a tie.
  int32_t top_k = 0;      // 0: all. Tokens that tie at any cut are all kept.
  float top_p = 1;        // Of the mass that top_k left.
  float min_p = 0;
  uint64_t seed = 0;
};

// Added to the logit of `token` in rows whose position is below `until_position`. May be -infinity,
// and a token may be listed twice.
struct LogitBias {
  int32_t token = 0;
  float bias = 0;
  int32_t until_position = INT32_MAX;
};

// The sample is the kept token with the largest logit / temperature - ln(-ln(u)), with this u in
// (0, 1). It depends on nothing else in the batch, so verifying drafts draws the very tokens that
// plain decoding would.
HADAL_HOST_DEVICE inline float SamplingUniform(uint64_t seed, int32_t position, int32_t token) {
  const uint64_t counter = static_cast<uint64_t>(position) << 32 | static_cast<uint32_t>(token);
  return (static_cast<float>(MixBits(MixBits(seed) + counter) >> 41) + 0.5F) * 0x1p-23F;
}

// A token mask has a bit for each token, lowest first, which is set if the token is allowed.
inline constexpr int kTokensPerMaskWord = 32;
inline constexpr int32_t kNoMask = -1;

HADAL_HOST_DEVICE inline bool MaskAllows(const uint32_t* mask, int32_t token) {
  return (mask[token / kTokensPerMaskWord] >> (token % kTokensPerMaskWord) & 1) != 0;
}

// Always yields a valid token id, even from logits that are NaN.
struct SampleArgs {
  Tensor logits;                       // [T, vocabulary], f32; left unchanged
  const int32_t* slots = nullptr;      // [T]
  const int32_t* positions = nullptr;  // [T]: of the token that produced the row
  // Row j of a sequence counts the inputs of its rows 1 to j, the drafts, as generated.
  int rows_per_sequence = 1;
  const int32_t* tokens = nullptr;         // [T]; not read with one row per sequence
  const SlotSampling* settings = nullptr;  // [slots]
  const LogitBias* biases = nullptr;       // [slots, kMaxLogitBiases]
  Tensor token_counts;                     // [slots, vocabulary], i32; read only under a penalty
  int32_t* sampled = nullptr;              // [T]
  // Optional. A row with a mask is drawn as if the other tokens did not exist. If no allowed token
  // has a logit above -infinity, it yields the first one that is allowed.
  Tensor masks;                           // [masks, words of the vocabulary], i32
  const int32_t* mask_indices = nullptr;  // [T]: a row of `masks`, or kNoMask

  HADAL_HOST_DEVICE const uint32_t* MaskOf(int64_t row) const {
    if (masks.absent() || mask_indices[row] == kNoMask) return nullptr;
    return masks.Row<uint32_t>(mask_indices[row]);
  }
};

// The best token of each row; the lower id wins a tie.
struct ArgMaxArgs {
  Tensor logits;           // [T, vocabulary], f32
  int32_t* out = nullptr;  // [T]
};

// Log-softmax of the unmodified logits.
struct LogprobsArgs {
  Tensor logits;                     // [T, vocabulary], f32
  const int32_t* targets = nullptr;  // [T]
  float* target_logprobs = nullptr;  // [T]
  Tensor top_tokens;                 // Optional, [T, n <= kMaxTopLogprobs], i32, best first
  Tensor top_logprobs;               // [T, n], f32
};

// What each slot carries between steps.
struct SlotProgress {
  int32_t* lengths = nullptr;  // [slots]: tokens that have been through the model
  Tensor pending;              // [slots, kMaxDecodeRows], i32: the next token, then its drafts
  // Optional, like `pending` but f32: the logit of a draft's chance, if those before it are right.
  Tensor confidences;
};

// Fills the decode rows of a Batch. Row j of a sequence is at position lengths[slot] + first + j
// and takes the token pending[slot][first + j].
struct BuildRowsArgs {
  int num_sequences = 0;
  const int32_t* sequence_slots = nullptr;  // [num_sequences]
  int rows_per_sequence = 1;
  int first = 0;
  int position_shift = 0;  // Added to the positions, which stop at 0.
  SlotProgress progress;
  int32_t* tokens = nullptr;  // This and the next three: [num_sequences * rows_per_sequence]
  int32_t* slots = nullptr;
  int32_t* positions = nullptr;
  int32_t* offsets = nullptr;
  // Optional, for replayed routing: each row gets (tape_starts[slot] + position) % tape_length.
  int32_t* tape_rows = nullptr;
  const int32_t* tape_starts = nullptr;  // [slots]
  int tape_length = 0;
  // Optional: 1 for the rows that need no verifying. Those are kIdleSlot's, and the drafts whose
  // chance of being kept is below `least_chance`.
  int32_t* idle_rows = nullptr;
  const float* least_chance = nullptr;  // [1]

  HADAL_HOST_DEVICE bool IsIdle(int slot, int offset) const {
    if (slot == kIdleSlot) return true;
    if (progress.confidences.absent()) return false;
    float chance = 1;
    for (int i = 1; i <= offset; ++i) chance /= 1 + expf(-progress.confidences.Row<float>(slot)[i]);
    return chance < *least_chance;
  }
};

// Keeps a sequence's samples up to and including the first that differs from the draft after it.
// Their number is added to its length, they are counted as generated, and the last becomes
// pending[slot][0]. Sequences in kIdleSlot keep one sample and change no state.
struct AcceptArgs {
  int num_sequences = 0;
  const int32_t* sequence_slots = nullptr;  // [num_sequences]
  int rows_per_sequence = 1;
  const int32_t* sampled = nullptr;  // [num_sequences * rows_per_sequence]
  SlotProgress progress;
  Tensor token_counts;           // [slots, vocabulary], i32
  int32_t* num_kept = nullptr;   // [num_sequences]
  int32_t* last_rows = nullptr;  // [num_sequences]: the row of the last sample kept
  // Optional, as in BuildRowsArgs. An idle draft counts as wrong.
  const int32_t* idle_rows = nullptr;
  int32_t* num_verified = nullptr;  // [num_sequences], with `idle_rows`: the drafts that were not
  // For measurements. If not negative, each draft is right with this chance, whatever it is.
  float simulated_chance = -1;

  // Returns how many samples the sequence keeps, and writes its results.
  HADAL_HOST_DEVICE int Keep(int sequence) const {
    const int slot = sequence_slots[sequence];
    const int first_row = sequence * rows_per_sequence;
    int rows = rows_per_sequence;
    if (idle_rows != nullptr) {
      for (rows = 1; rows < rows_per_sequence && idle_rows[first_row + rows] == 0;) ++rows;
      num_verified[sequence] = rows - 1;
    }
    int kept = 1;
    for (; slot != kIdleSlot && kept < rows; ++kept) {
      const bool right =
          simulated_chance < 0
              ? sampled[first_row + kept - 1] == progress.pending.Row<int32_t>(slot)[kept]
              : SamplingUniform(slot, progress.lengths[slot], kept) < simulated_chance;
      if (!right) break;
    }
    num_kept[sequence] = kept;
    last_rows[sequence] = first_row + kept - 1;
    return kept;
  }
};

}  // namespace hadal
