#include "engine/schedule/draft_policy.h"

#include <algorithm>
#include <cmath>

namespace hadal {
namespace {

// Observations fade towards this guess, so a depth that was given up is tried again now and then.
constexpr double kGuessedAcceptance = 0.8;
constexpr double kGuessWeight = 2;
constexpr double kKeptEachStep = 0.99;

// A step after a change of depth verifies stale drafts, so a change must promise this much.
constexpr double kGainToChange = 1.03;

}  // namespace

double StepCost::Of(int num_sequences, int depth) const {
  const double rows = num_sequences * (depth + 1.0);
  const double read = dense_bytes + expert_bytes * (1 - std::pow(1 - expert_share, rows));
  const double arithmetic = (dense_bytes + expert_bytes * expert_share) * rows / balance_rows;
  if (depth == 0) return read + arithmetic;
  return read + arithmetic + Of(num_sequences, 0) * (first_draft + further_draft * (depth - 1));
}

DraftPolicy::DraftPolicy(const StepCost& cost, std::optional<int> fixed_depth)
    : cost_(cost), fixed_depth_(fixed_depth) {}

int DraftPolicy::ChooseDepth(int num_sequences, int max_depth) {
  if (fixed_depth_) return *fixed_depth_;
  if (max_depth == 0) return 0;
  for (double& count : reached_) count *= kKeptEachStep;
  for (double& count : accepted_) count *= kKeptEachStep;

  const auto speed = [&](int depth) {
    return TokensPerStep(depth) / cost_.Of(num_sequences, depth);
  };
  depth_ = std::min(depth_, max_depth);
  double best = speed(depth_) * kGainToChange;
  for (int depth = 0; depth <= max_depth; ++depth) {
    if (const double candidate = speed(depth); candidate > best) {
      best = candidate;
      depth_ = depth;
    }
  }
  return depth_;
}

void DraftPolicy::Observe(int num_drafted, int num_accepted) {
  for (int i = 0; i < std::min(num_drafted, num_accepted + 1); ++i) ++reached_[i];
  for (int i = 0; i < num_accepted; ++i) ++accepted_[i];
}

double DraftPolicy::TokensPerStep(int depth) const {
  double tokens = 1;
  double all_accepted = 1;
  double acceptance = kGuessedAcceptance;
  for (int i = 0; i < depth; ++i) {
    // A draft that has not been tried is guessed to do as well as the one before it.
    acceptance = (accepted_[i] + kGuessWeight * acceptance) / (reached_[i] + kGuessWeight);
    all_accepted *= acceptance;
    tokens += all_accepted;
  }
  return tokens;
}

}  // namespace hadal
