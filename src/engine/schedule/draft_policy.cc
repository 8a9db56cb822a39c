#include "engine/schedule/draft_policy.h"

#include <algorithm>
#include <cmath>

namespace hadal {
namespace {

// Observations fade towards this guess, so a depth that was given up is tried again now and then.
constexpr double kGuessedAcceptance = 0.8;
constexpr double kGuessWeight = 2;
constexpr double kKeptEachStep = 0.99;
constexpr double kKeptAtRest = 0.997;  // A try brings the drafter's experts back, so it is dear.

// Consecutive tokens share experts: n of them touch as many as n to this power that are unrelated.
constexpr double kSharingExponent = 0.75;

// A step after a change of depth verifies stale drafts, so a change must promise this much.
constexpr double kGainToChange = 1.03;

}  // namespace

double StepCost::Of(int num_sequences, int depth, double verified) const {
  const double rows = num_sequences * (depth + 1.0);
  const double routed_rows = num_sequences * (verified + 1);
  const double unrelated = num_sequences * std::pow(verified + 1, kSharingExponent);
  // The experts that miss are the rare ones, which tokens do not share.
  const double read = dense_bytes + expert_bytes * (1 - std::pow(1 - expert_share, unrelated)) +
                      miss_bytes * routed_rows;
  const double arithmetic =
      (dense_bytes * rows + expert_bytes * expert_share * routed_rows) / balance_rows;
  if (depth == 0) return read + arithmetic;
  return read + arithmetic +
         (Of(num_sequences, 0, 0) - miss_bytes * num_sequences) *
             (first_draft + further_draft * (depth - 1));
}

DraftPolicy::DraftPolicy(const StepCost& cost, std::optional<int> fixed_depth)
    : cost_(cost), fixed_depth_(fixed_depth) {}

int DraftPolicy::ChooseDepth(int num_sequences, int max_depth) {
  if (fixed_depth_) return *fixed_depth_;
  if (max_depth == 0) return 0;
  const double kept = depth_ > 0 ? kKeptEachStep : kKeptAtRest;
  for (auto* counts : {&reached_, &accepted_, &made_, &dropped_}) {
    for (double& count : *counts) count *= kept;
  }

  const auto speed = [&](int depth) {
    return TokensPerStep(depth) / cost_.Of(num_sequences, depth, VerifiedPerStep(depth));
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

// Tokens per second are greatest when the last row that is taken adds them at the mean rate.
float DraftPolicy::LeastChance(int num_sequences, int depth) const {
  constexpr double kSteps = 32;  // So that it seldom changes, since a change is an upload.
  if (fixed_depth_ || !cost_.rated || depth == 0) return 0;
  const double verified = VerifiedPerStep(depth);
  const double cost = cost_.Of(num_sequences, depth, verified);
  const double further_row = cost_.Of(num_sequences, depth, verified + 1) - cost;
  return static_cast<float>(std::floor(TokensPerStep(depth) * further_row / cost * kSteps) /
                            kSteps);
}

void DraftPolicy::Observe(int num_drafted, int num_verified, int num_accepted) {
  for (int i = 0; i < num_drafted; ++i) ++made_[i];
  for (int i = num_verified; i < num_drafted; ++i) ++dropped_[i];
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

double DraftPolicy::VerifiedPerStep(int depth) const {
  double verified = 0;
  double share = 1;
  for (int i = 0; i < depth; ++i) {
    share = (made_[i] - dropped_[i] + kGuessWeight * share) / (made_[i] + kGuessWeight);
    verified += share;
  }
  return verified;
}

}  // namespace hadal
