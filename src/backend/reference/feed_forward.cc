// Routing, and the mixture of experts (DeepSeek-V3 report, 2.1.2).
#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "backend/host/host_store.h"
#include "backend/reference/dense.h"

namespace hadal::reference {
namespace {

void LogitsToScores(RouterScore kind, Vector x) {
  switch (kind) {
    case RouterScore::kSoftmax:
      return Softmax(x);
    case RouterScore::kSigmoid:
      for (float& z : x) z = Sigmoid(z);
      return;
    case RouterScore::kSqrtSoftplus:
      for (float& z : x) z = std::sqrt(z > 20 ? z : std::log1p(std::exp(z)));
      return;
  }
}

// With -infinity rather than 0, because a bias can make keys negative.
void ExcludeWorseGroups(const Router& router, Vector keys) {
  const int group_size = keys.size() / router.n_group;
  const int keys_counted = router.group_rank == GroupRank::kBestKey ? 1 : std::min(2, group_size);
  std::array<float, kMaxRoutedExperts> ranks;
  for (int group = 0; group < router.n_group; ++group) {
    const ConstVector members = Block(keys, group, group_size);
    std::array<int32_t, 2> best;
    FindBest(members, std::span(best).first(keys_counted));
    ranks[group] = members[best[0]] + (keys_counted == 2 ? members[best[1]] : 0);
  }
  std::array<int32_t, kMaxRoutedExperts> order;
  FindBest(std::span(ranks).first(router.n_group), std::span(order).first(router.n_group));
  for (int place = router.topk_group; place < router.n_group; ++place) {
    std::ranges::fill(Block(keys, order[place], group_size), kMinusInfinity);
  }
}

void ChooseExperts(const Router& router, const float* bias, ConstVector scores,
                   std::span<int32_t> chosen) {
  std::array<float, kMaxRoutedExperts> storage;
  const Vector keys = std::span(storage).first(scores.size());
  for (size_t e = 0; e < keys.size(); ++e) keys[e] = scores[e] + (bias ? bias[e] : 0);
  if (router.n_group > 1) ExcludeWorseGroups(router, keys);
  FindBest(keys, chosen);
}

float SwiGlu(float gate, float up, float limit) {
  if (limit > 0) {
    gate = std::min(gate, limit);
    up = std::clamp(up, -limit, limit);
  }
  return gate * Sigmoid(gate) * up;
}

Rows ApplyFfn(const Ffn& ffn, int group, const Tensor& x, float limit) {
  const Rows hidden = Multiply(x, ffn.gate, group);
  const Rows up = Multiply(x, ffn.up, group);
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int i = 0; i < ffn.gate.shape.rows; ++i) {
      hidden[row][i] = SwiGlu(hidden[row][i], up[row][i], limit);
    }
  }
  return Multiply(hidden.tensor(), ffn.down, group);
}

void AddExperts(const FeedForwardArgs& args, const Rows& x, const Rows& sum) {
  struct Visit {
    int64_t row;
    float weight;
  };
  std::vector<std::vector<Visit>> visits_by_expert(args.num_routed_groups() + args.num_fused());
  const Rows logits = Multiply(x.tensor(), args.router.gate);
  std::vector<Routing> routings(x.size());
  for (int64_t row = 0; row < x.size(); ++row) {
    routings[row] = Route(args, row, logits[row]);
    ReportRouting(args, row, routings[row]);
    KeepHeldExperts(args, row, routings[row]);
  }
  std::span<const Ffn> stored;
  if (args.stored() && x.size() > 0)
    stored = static_cast<HostStore*>(args.store)->Fetch(args.store_layer, 0, routings);
  for (int64_t row = 0; row < x.size(); ++row) {
    const Routing& routing = routings[row];
    for (int i = 0; i < routing.count; ++i) {
      visits_by_expert[routing.experts[i]].push_back({row, routing.weights[i]});
    }
  }
  for (size_t expert = 0; expert < visits_by_expert.size(); ++expert) {
    const std::vector<Visit>& visits = visits_by_expert[expert];
    if (visits.empty()) continue;
    const Rows input(visits.size(), args.x.cols);
    for (size_t i = 0; i < visits.size(); ++i)
      std::ranges::copy(x[visits[i].row], input[i].begin());
    const auto [ffn, group] =
        args.stored() ? std::pair(stored[expert], size_t{0}) : std::pair(args.experts, expert);
    const Rows y = ApplyFfn(ffn, group, input.tensor(), args.swiglu_limit);
    for (size_t i = 0; i < visits.size(); ++i)
      AddScaled(visits[i].weight, y[i], sum[visits[i].row]);
  }
}

}  // namespace

Routing Route(const FeedForwardArgs& args, int64_t row, ConstVector logits) {
  const Router& router = args.router;
  std::array<float, kMaxRoutedExperts> storage;
  const Vector scores = std::span(storage).first(logits.size());
  std::ranges::copy(logits, scores.begin());
  LogitsToScores(router.score, scores);

  Routing routing;
  const std::span chosen = std::span(routing.experts).first(router.top_k);
  if (router.hash_table != nullptr) {
    std::copy_n(router.hash_table + int64_t{args.tokens[row]} * router.top_k, router.top_k,
                chosen.begin());
  } else {
    const bool in_image = args.image_bias != nullptr && args.tokens[row] == kImageToken;
    ChooseExperts(router, in_image ? args.image_bias : router.bias, scores, chosen);
  }

  float total = 1e-20F;
  for (const int32_t expert : chosen) total += scores[expert];
  for (const int32_t expert : chosen) {
    routing.weights[routing.count++] =
        scores[expert] / (router.normalize ? total : 1) * router.scale;
  }
  for (int fused = 0; fused < args.num_fused(); ++fused) {
    routing.experts[routing.count] = args.num_routed_groups() + fused;
    routing.weights[routing.count++] = 1;
  }
  return routing;
}

void ReportRouting(const FeedForwardArgs& args, int64_t row, const Routing& routing) {
  const int top_k = args.router.top_k;
  for (int i = 0; i < top_k; ++i) {
    if (args.expert_ids != nullptr) args.expert_ids[row * top_k + i] = routing.experts[i];
    if (args.expert_counts != nullptr) ++args.expert_counts[routing.experts[i]];
  }
}

void KeepHeldExperts(const FeedForwardArgs& args, int64_t row, Routing& routing) {
  const Routing all = std::exchange(routing, {});
  for (int i = 0; i < all.count; ++i) {
    int32_t group = all.experts[i];
    if (i < args.router.top_k && args.expert_groups != nullptr) group = args.expert_groups[group];
    if (i < args.router.top_k && args.IsIdle(row)) group = kElsewhere;
    if (group == kElsewhere) continue;
    routing.experts[routing.count] = group;
    routing.weights[routing.count++] = all.weights[i];
  }
}

void FeedForward(const FeedForwardArgs& args) {
  const Rows x = Normalized(args.norm, args.x);
  const Rows sum = args.shared.absent() ? Rows(x.size(), args.x.cols)
                                        : ApplyFfn(args.shared, 0, x.tensor(), args.swiglu_limit);
  if (!args.experts.absent()) AddExperts(args, x, sum);
  AddBlocks({.x = sum.tensor(),
             .out = args.out,
             .width = static_cast<int>(args.x.cols),
             .keep = args.accumulate ? 1.0F : 0.0F});
}

}  // namespace hadal::reference
