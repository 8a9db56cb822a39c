// What the scheduler and the step runner say to each other. Neither side's state shows here.
#pragma once

#include <algorithm>
#include <climits>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/request.h"

namespace hadal {

// The sizes that no step exceeds. The memory plan fixes them.
struct StepLimits {
  int context_length = 0;
  int max_sequences = 0;
  int max_prefill_tokens = 0;
  int max_decode_rows = 0;  // At least max_sequences.
  int max_drafts = 0;
  bool verifies_all_drafts = false;  // Then nobody needs their confidences.
  bool skips_upper_layers = false;   // The model has ModelPlan::tail_tokens.
  double slow_step_seconds = 0.25;   // As in EngineOptions.
  int most_beside_others = INT_MAX;  // Prompt tokens of a step, while there are several requests.

  // The most sequences that may draw samples in one step of this depth.
  int MaxSampling(int depth) const {
    return std::min(max_sequences, max_decode_rows / (depth + 1));
  }
};

// How far past the context length a sequence may write. Its end is seen one step late, and both
// steps verify drafts, and the second makes more.
inline constexpr int kOvershootTokens = 32;

// A sequence moves into a slot.
struct SlotStart {
  int slot = 0;
  const Request* request = nullptr;  // With a seed, and all that stops it in stop_token_ids.
  std::span<const int32_t> tokens;   // The prompt, then any output from before a preemption.
};

struct PageUpdate {
  int slot = 0;
  int first = 0;
  std::span<const int32_t> pages;
};

struct PrefillChunk {
  int slot = 0;
  int first_position = 0;
  int num_tokens = 0;
  std::span<const int32_t> tokens;  // The whole sequence.
  int first_scored = 0;             // These of the chunk's rows score the token after them.
  int num_scored = 0;
  int needed_from = 0;  // As in RowNotes.

  // The last chunk also draws a token.
  bool is_last() const { return first_position + num_tokens == std::ssize(tokens); }
};

// One attention group's part in a step of several ranks.
struct GroupLoad {
  int num_decoding = 0;
  int num_prefill_tokens = 0;
  int num_last_chunks = 0;
};

// It borrows from the scheduler, until the scheduler is next called.
struct Step {
  std::vector<SlotStart> starts;
  std::vector<PageUpdate> page_updates;
  std::vector<int32_t> decode_slots;
  std::vector<PrefillChunk> chunks;
  int depth = 0;  // Drafts that each decoding sequence verifies, and that each one then makes.
  float least_chance = 0;  // A draft that is less likely to be kept is not verified.
  int position_limit = 0;
  std::optional<int> logprobs;  // The most that any sample asks for.
  int prompt_logprobs = 0;
  bool constrained = false;       // It must have SampleMasks before it draws its samples.
  std::vector<GroupLoad> groups;  // With data-parallel attention: all of them, its own included.

  bool empty() const { return decode_slots.empty() && chunks.empty(); }
  int num_prefill_tokens() const {
    int count = 0;
    for (const PrefillChunk& chunk : chunks) count += chunk.num_tokens;
    return count;
  }
};

// The tokens that a step's samples may be, as SampleArgs takes them.
struct SampleMasks {
  std::span<uint32_t> words;  // Room for a mask for each sample.
  int words_per_mask = 0;
  int num_masks = 0;
  std::vector<int32_t> indices;  // For each sample: a mask, or kNoMask.
};

struct ScoreTable {
  int num_top = 0;
  const float* logprobs = nullptr;      // [rows]
  const int32_t* top_tokens = nullptr;  // [rows, num_top]
  const float* top_logprobs = nullptr;  // [rows, num_top]
};

// Some rows of a step have wrong results, through no fault of the engine.
struct StepFailure {
  std::string message;
  std::optional<std::vector<int32_t>> rows;  // Nothing: any of them.

  // Adds another rank's.
  static void Merge(std::optional<StepFailure>& all, const std::optional<StepFailure>& other) {
    if (!all || !other) {
      if (other) all = other;
    } else if (all->rows && other->rows) {
      all->rows->insert(all->rows->end(), other->rows->begin(), other->rows->end());
    } else {
      all->rows.reset();
    }
  }
};

// Host memory. A decoding sequence has depth + 1 samples, and a last chunk has one, after those.
struct StepOutput {
  const int32_t* samples = nullptr;
  const int32_t* num_kept = nullptr;  // For each decoding sequence.
  ScoreTable sample_scores;
  ScoreTable prompt_scores;  // The scored rows of all chunks, in order.
  // [slots, kMaxDecodeRows], as in SlotProgress. Only after a constrained step, with a drafter.
  const int32_t* pending = nullptr;
  const int32_t* num_verified = nullptr;  // Of each decoding sequence's drafts, if any; null: all.
  std::optional<StepFailure> failure;
  double seconds = 0;  // For which the device had this step.
};

}  // namespace hadal
