// Runs a model on the reference back end without the engine. Slots 1 and 2 each own a fixed range
// of pages.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "model/model.h"

namespace hadal {

using Tokens = std::vector<int32_t>;
using LogitRows = std::vector<std::vector<float>>;

std::unique_ptr<Backend> OpenReference();

// Tokens of one sequence, from `position` on.
struct Feed {
  int slot = 1;
  int position = 0;
  std::span<const int32_t> tokens;
  bool decode = false;  // Such feeds come first in a step, and are equally long.
  int needed_from = 0;  // As in RowNotes.
};

// A sequence that has `length` tokens behind it, the last at `last_row` of the latest step.
struct DraftStart {
  int slot = 1;
  int length = 0;
  int last_row = 0;
  int32_t next_token = 0;
};

struct Drafts {
  Tokens tokens;  // Sequence by sequence.
  LogitRows logits;
};

class ModelRunner {
 public:
  static constexpr int kSlots = 3;
  static constexpr int kPagesPerSlot = 9;

  explicit ModelRunner(const ModelOptions& options);

  Model& model() { return model_; }

  // One forward pass. Returns the logits of every row.
  LogitRows Step(const std::vector<Feed>& feeds);
  // A whole sequence in slot 1, in steps of `chunk` tokens.
  LogitRows Score(std::span<const int32_t> tokens, int chunk);

  // These follow a Step.
  void ExtendDrafter(std::span<const int32_t> next_tokens);
  Drafts Draft(const std::vector<DraftStart>& starts, int num_drafts);

 private:
  std::unique_ptr<Backend> backend_;
  Model model_;
  std::vector<Buffer> caches_;
  Tokens page_table_, tokens_, slots_, positions_, offsets_;
  std::vector<Segment> prefills_;
  Batch batch_;
};

float MaxDifference(const LogitRows& a, const LogitRows& b);
double LogProbability(const std::vector<float>& logits, int token);

}  // namespace hadal
