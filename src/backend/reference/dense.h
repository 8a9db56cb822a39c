// The definitions of the ops in backend/dense_ops.h, and the parts of them that the CPU back end
// shares. Only Linear and FeedForward allocate.
#pragma once

#include <array>
#include <cstdint>

#include "backend/dense_ops.h"
#include "backend/reference/vectors.h"

namespace hadal::reference {

void Embed(const EmbedArgs& args);
void RmsNorm(const RmsNormArgs& args);
void CopyRows(const CopyRowsArgs& args);
void AddBlocks(const AddBlocksArgs& args);
void Linear(const LinearArgs& args);
void FeedForward(const FeedForwardArgs& args);
void HyperConnect(const HyperConnectArgs& args);

// Copies the first `width` values of a row over the rest of it.
void RepeatFirstBlock(Vector row, int width);

Rows Normalized(const Norm& norm, const Tensor& x);

// x times the transpose of one group of `weight`.
Rows Multiply(const Tensor& x, const Matrix& weight, int group = 0);

// The experts of one token: the routed ones, then the fused shared ones.
struct Routing {
  int count = 0;
  std::array<int32_t, kMaxExpertsPerToken> experts;
  std::array<float, kMaxExpertsPerToken> weights;
};

// `logits` is the row's product with the router's gate.
Routing Route(const FeedForwardArgs& args, int64_t row, ConstVector logits);

// Fills the op's optional results.
void ReportRouting(const FeedForwardArgs& args, int64_t row, const Routing& routing);

// Replaces each expert with its group of args.experts, and drops those that are elsewhere.
void KeepHeldExperts(const FeedForwardArgs& args, int64_t row, Routing& routing);

// The two halves of HyperConnect for one row. `products` are those of its streams with `fn`.
inline constexpr int kMaxFnRows = kStreams * (2 + kStreams);
void HyperPost(const HyperConnectArgs& args, int64_t row);
void HyperPre(const HyperConnectArgs& args, int64_t row, ConstVector products);

}  // namespace hadal::reference
