// Chooses how many tokens to draft, from how many are being accepted and what they cost at this
// load. It belongs to the scheduler.
#pragma once

#include <array>
#include <optional>

#include "backend/batch.h"

namespace hadal {

// What a decode step costs, in bytes of weights read.
struct StepCost {
  double dense_bytes = 1;    // Read once, however many rows there are.
  double expert_bytes = 0;   // All routed experts.
  double expert_share = 0;   // Of those, the part that one row reads.
  double balance_rows = 1;   // The rows whose arithmetic takes as long as reading their weights.
  double miss_bytes = 0;     // What each row costs in experts that are not on the device.
  double first_draft = 0;    // What drafting one token adds, as a share of a plain step,
  double further_draft = 0;  // and each token after it.
  bool rated = false;        // The drafter says how likely each draft is.

  // `verified` is the mean number of a sequence's drafts that take their experts.
  double Of(int num_sequences, int depth, double verified) const;
};

class DraftPolicy {
 public:
  // With `fixed_depth` it always answers that.
  DraftPolicy(const StepCost& cost, std::optional<int> fixed_depth);

  void SetMissBytes(double bytes) { cost_.miss_bytes = bytes; }

  // Called once for each step.
  int ChooseDepth(int num_sequences, int max_depth);
  // As Step::least_chance: a draft is verified if the tokens that it promises are worth its row.
  float LeastChance(int num_sequences, int depth) const;
  // One sequence has had a step with drafts.
  void Observe(int num_drafted, int num_verified, int num_accepted);

 private:
  double TokensPerStep(int depth) const;
  double VerifiedPerStep(int depth) const;

  StepCost cost_;
  std::optional<int> fixed_depth_;
  int depth_ = 0;
  // For each draft: how often all those before it were accepted, and how often it was too.
  std::array<double, kMaxDecodeRows> reached_{};
  std::array<double, kMaxDecodeRows> accepted_{};
  // How often it was made, and how often it was then too unlikely to be verified.
  std::array<double, kMaxDecodeRows> made_{};
  std::array<double, kMaxDecodeRows> dropped_{};
};

}  // namespace hadal
