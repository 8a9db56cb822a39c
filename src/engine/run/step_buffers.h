// Where a step's arrays lie. Each layout can be laid over device memory or over a host copy of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "backend/batch.h"
#include "backend/sampling_ops.h"
#include "engine/step.h"
#include "model/model.h"

namespace hadal {

struct RowRange {
  int first = 0;
  int count = 0;
};

// All that decides which ops a step enqueues, and with which arguments.
struct StepShape {
  int num_decoding = 0;  // With the idle sequences that pad a graph.
  int depth = 0;
  std::vector<Segment> prefills;
  int num_last_chunks = 0;
  std::vector<RowRange> scored;
  int position_limit = 0;
  std::optional<int> logprobs;
  int prompt_logprobs = 0;
  bool constrained = false;
  float simulated_chance = -1;  // As in AcceptArgs.
  // num_rows() and num_sampling() of each attention group. Empty if all have this shape.
  std::vector<int> group_rows;
  std::vector<int> group_sequences;
  std::vector<ImageRows> images;
  std::vector<int> needed_from;  // As in RowNotes.

  int num_decode_rows() const { return num_decoding * (depth + 1); }
  int num_rows() const;
  int num_samples() const { return num_decode_rows() + num_last_chunks; }
  int num_sampling() const { return num_decoding + num_last_chunks; }
  int num_scored() const;
};

// The host writes the entries of prefill rows and last chunks, and the device those of decode rows.
struct StepInputs {
  StepInputs(std::byte* base, const StepShape& shape);

  int32_t* sequence_slots;  // [num_sampling], all from the host. The only input of pure decode.
  int32_t* last_rows;       // [num_sampling]
  int32_t* tokens;          // This and the next six: [num_rows]
  int32_t* slots;
  int32_t* positions;
  int32_t* offsets;
  int32_t* next_tokens;
  int32_t* tape_rows;
  int32_t* idle_rows;
  int32_t* sample_rows;     // [num_samples], all from the host
  int32_t* last_positions;  // [num_last_chunks]
  int32_t* unused;          // [2 * num_last_chunks], for results that the host knows already
  size_t bytes;
};

struct StepResults {
  struct Scores {
    int num_top = 0;
    float* logprobs = nullptr;
    int32_t* top_tokens = nullptr;
    float* top_logprobs = nullptr;
  };

  StepResults(std::byte* base, const StepShape& shape);
  StepOutput View() const;

  int32_t* samples;   // [num_samples]
  int32_t* num_kept;  // This and the next: [num_decoding]
  int32_t* num_verified;
  Scores sample_scores;
  Scores prompt_scores;
  size_t bytes;
};

// The device memory of the steps: what slots carry from one to the next, and room for the largest.
struct StepMemory {
  StepMemory(std::byte* base, const StepLimits& limits, int vocab_size);

  SlotProgress progress;
  SlotSampling* settings;  // [slots]
  int32_t* tape_starts;    // These two are as in BuildRowsArgs.
  float* least_chance;
  LogitBias* biases;      // [slots, kMaxLogitBiases]
  Tensor token_counts;    // [slots, vocab_size], i32
  Tensor page_table;      // [slots, pages of the longest sequence], i32
  Tensor logits;          // [rows, vocab_size], f32: of samples, drafts or a tile of the prompt
  Tensor masks;           // [samples, words of the vocabulary], i32
  int32_t* mask_indices;  // [samples]
  std::byte* inputs;
  std::byte* results;
  size_t input_bytes;
  size_t result_bytes;
  size_t bytes;
};

// Stands in for memory that has not been allocated, where only sizes matter.
std::byte* PlaceholderAddress();

// Every position of every step is below this.
int MaxPositions(const StepLimits& limits);

}  // namespace hadal
