// Arguments of the ops that treat each token alone. `reference/` defines what they compute.
//
// In all op arguments, pointers and tensors are in the back end's memory, T is the number of rows,
// and "act" is BackendInfo::activation_dtype. Rows of act tensors start on 16-byte boundaries.
#pragma once

#include <cstdint>
#include <span>

#include "backend/matrix.h"
#include "base/tensor.h"

namespace hadal {

class ExpertStore;

// gain * x / sqrt(mean(x^2) + eps). An eps of 0 means that there is no norm.
struct Norm {
  const float* gain = nullptr;
  float eps = 0;

  HADAL_HOST_DEVICE bool absent() const { return eps == 0; }
};

// The token of a row whose input comes from an image. Embed leaves the row alone.
// LookUpNgrams gives it zeros, and later n-grams find padding at it and before it.
inline constexpr int32_t kImageToken = -1;

struct EmbedArgs {
  Matrix table;                     // [vocabulary, d] in F32, BF16 or F16
  const int32_t* tokens = nullptr;  // [T]
  Tensor out;                       // [T, n * d], act: n copies of each token's row
};

struct RmsNormArgs {
  Tensor x;  // [T, d], act
  Norm norm;
  Tensor out;  // [T, d], act; may be x
};

// out[out_rows[i]] = x[x_rows[i]] for i < count. A null list means i itself.
struct CopyRowsArgs {
  Tensor x;
  Tensor out;  // The same type and width: act, f32 or i32, at any alignment.
  int count = 0;
  const int32_t* x_rows = nullptr;
  const int32_t* out_rows = nullptr;
};

// out[:, j] = keep * out[:, j] + scale * (the sum of x's blocks), for each block j of `width`
// columns. With `keep` 0, out is not read.
struct AddBlocksArgs {
  Tensor x;    // [T, m * width], act
  Tensor out;  // [T, n * width], act
  int width = 0;
  float scale = 1;
  float keep = 1;
};

// With several groups, group g maps columns [g * cols, (g + 1) * cols) of the input to columns
// [g * rows, (g + 1) * rows) of the output.
struct Projection {
  Matrix weight;
  Tensor out;  // [T, groups * rows], act or f32 (at any alignment); never the input
  const float* bias = nullptr;  // [groups * rows]
  bool accumulate = false;      // Add to `out`.
};

inline constexpr int kMaxProjections = 8;

// Several projections of one input.
struct LinearArgs {
  Tensor x;                                 // [T, groups * cols], act
  Norm norm;                                // Applied to x first; only with one group.
  std::span<const Projection> projections;  // Host memory, read during the call.
};

// down(silu(gate(x)) * up(x)). `gate` and `up` have the same format.
struct Ffn {
  Matrix gate;  // [width, d]
  Matrix up;    // [width, d]
  Matrix down;  // [d, width]

  bool absent() const { return gate.absent(); }
};

enum class RouterScore { kSoftmax, kSigmoid, kSqrtSoftplus };
enum class GroupRank { kBestKey, kSumOfTwoBestKeys };

inline constexpr int kMaxRoutedExperts = 512;
inline constexpr int kMaxExpertsPerToken = 16;  // Fused shared experts included.

// Experts are chosen by key = score + bias, and weighted by score. The lower index wins a tie.
struct Router {
  Matrix gate;  // [n_routed_experts, d]
  RouterScore score = RouterScore::kSoftmax;
  const float* bias = nullptr;  // [n_routed_experts]
  int top_k = 0;
  int n_group = 1;  // At most 32.
  int topk_group = 1;
  GroupRank group_rank = GroupRank::kBestKey;
  bool normalize = false;               // Divide the weights by their sum plus 1e-20.
  float scale = 1;                      // routed_scaling_factor
  const int32_t* hash_table = nullptr;  // [vocabulary, top_k]: replaces the choice; may repeat.
};

// Stands for the group of a routed expert that someone else computes.
inline constexpr int32_t kElsewhere = -1;

// The weighted sum of each token's routed experts, plus the shared FFN. A dense layer has only
// `shared`. Groups of `experts` past the routed ones are fused shared experts: every token takes
// them with weight 1.
struct FeedForwardArgs {
  Tensor x;  // [T, d], act
  Norm norm;
  Router router;
  Ffn experts;
  // If not -1, `experts` has only shapes, none is fused, and their weights are this layer of
  // `store`, which may be null while scratch is measured.
  int store_layer = -1;
  ExpertStore* store = nullptr;
  // The step has a prompt and is not captured, so the op may wait for the device and for copies.
  bool may_wait = false;
  Ffn shared;
  float swiglu_limit = 0;           // 0: none.
  const int32_t* tokens = nullptr;  // [T], for the hash table and `image_bias`
  Tensor out;                       // [T, d], act; may be x
  bool accumulate = false;
  int32_t* expert_ids = nullptr;     // Optional result, [T, top_k], best first or in table order.
  int32_t* expert_counts = nullptr;  // Optional, [n_routed_experts]: each choice adds 1.
  // Optional, [n_routed_experts]: each expert's group of `experts`. The `num_elsewhere` that have
  // kElsewhere are chosen and reported like the others, and add nothing to the sum.
  const int32_t* expert_groups = nullptr;
  int num_elsewhere = 0;
  // Optional, [T]. A row that has 1 here is of no use, and takes all its experts to be elsewhere.
  const int32_t* idle_rows = nullptr;
  // Optional, [n_routed_experts]: replaces the router's bias in the rows of kImageToken.
  const float* image_bias = nullptr;

  bool IsIdle(int64_t row) const { return idle_rows != nullptr && idle_rows[row] != 0; }
  int num_routed_groups() const { return router.gate.shape.rows - num_elsewhere; }
  int num_fused() const { return experts.gate.shape.groups - num_routed_groups(); }
  bool stored() const { return store_layer >= 0; }
};

// One row of HyperConnectArgs::mix: post[j], then M[i][j] for source i and destination j.
inline constexpr int kHyperMixWidth = 20;

// Which weights collapse the streams. V4.1 delays them: each hc_pre makes those of the next.
enum class PreWeights {
  kOwn,
  kFirstStream,  // (1, 0, 0, 0)
  kCarried,      // With these the streams are collapsed even if there is no `fn`.
};

// mHC between two sublayers: hc_post of the one that ended, then hc_pre and the input norm of the
// next. Either half may be absent.
struct HyperConnectArgs {
  Tensor streams;  // [T, 4 * d], act, contiguous; hc_post updates it in place
  Tensor mix;      // [T, kHyperMixWidth], f32, contiguous; hc_post reads it, then hc_pre writes it
  Tensor y;        // [T, d], act: the sublayer's output. Absent: no hc_post.

  int fn_rows = 0;               // 24 for hc_pre; 4 for hc_head, which leaves `mix` alone; 0: none.
  const float* fn = nullptr;     // [fn_rows, 4 * d]
  const float* base = nullptr;   // [fn_rows]
  const float* scale = nullptr;  // [3], or [1] for hc_head
  float hc_eps = 0;
  int sinkhorn_iters = 0;
  Norm norm;               // Of the collapsed streams. Its eps also serves the norm before `fn`.
  Tensor out;              // [T, d], act; may be y
  bool normalizes = true;  // Otherwise `out` gets the collapsed streams as they are.

  PreWeights pre_weights = PreWeights::kOwn;
  Tensor carried;  // [T, kStreams], f32, contiguous. Unless kOwn, hc_pre leaves its own here.

  bool collapses() const { return fn_rows > 0 || pre_weights == PreWeights::kCarried; }
};

}  // namespace hadal
