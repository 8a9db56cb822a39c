// Arguments of the ops that read and write a sequence's cache. `reference/` defines what they
// compute, and dense_ops.h has the conventions.
//
// Every op stores its batch's entries before any of them is used, so a token sees the same rounded
// entries however the prompt was cut. No op changes its inputs.
#pragma once

#include <cstdint>

#include "backend/batch.h"
#include "backend/dense_ops.h"
#include "backend/matrix.h"
#include "base/tensor.h"

namespace hadal {

// Pair i turns by the f32 product position * frequencies[i].
struct Rope {
  const float* frequencies = nullptr;  // [rotary width / 2]
  float magnitude = 1;                 // Multiplies cosine and sine.
};

// Causal grouped-query attention of the dense models, with half-split RoPE over the whole head.
struct GqaAttentionArgs {
  Tensor q;          // [T, heads * head_dim], act
  Tensor k;          // [T, kv_heads * head_dim], act
  Tensor v;          // [T, kv_heads * head_dim], act
  int head_dim = 0;  // A multiple of 16, at most 128.
  Rope rope;
  float scale = 0;
  PagedCache cache;  // Width 2 * kv_heads * head_dim, kF32 or kBf16.
  Tensor out;        // [T, heads * head_dim], act
};

// What makes each head's keys and values from a latent: kv_b_proj, or its halves as a GGUF has
// them.
struct LatentUp {
  Matrix whole;   // `heads` groups of [2 * kNopeDim, kLatentDim], MatrixUse::kLatentUp
  Matrix keys;    // Without `whole`: groups of [kLatentDim, kNopeDim], MatrixUse::kLatentKeys
  Matrix values;  // Without `whole`: groups of [kNopeDim, kLatentDim]

  bool split() const { return whole.absent(); }
  int heads() const { return (split() ? keys : whole).shape.groups; }
};

// Causal multi-head latent attention (V2 to V3.2), with interleaved RoPE.
struct MlaAttentionArgs {
  Tensor q;      // [T, heads * (kNopeDim + kRopeDim)], act, not rotated
  Tensor kv;     // [T, kLatentDim + kRopeDim], act, neither normalised nor rotated
  Norm kv_norm;  // Of the latent.
  LatentUp kv_b;
  Rope rope;
  float scale = 0;
  PagedCache cache;  // Width kLatentDim + kRopeDim: kF32, kBf16 or kLatentFp8.
  Tensor selection;  // From SelectEntries. Absent: every position so far.
  Tensor out;        // [T, heads * kNopeDim], act
};

// V3.2's index keys: LayerNorm, then half-split RoPE on the first kRopeDim values.
struct StoreIndexKeysArgs {
  Tensor k;                     // [T, kIndexDim], act
  const float* gain = nullptr;  // [kIndexDim]
  const float* bias = nullptr;  // [kIndexDim]
  float eps = 0;
  Rope rope;
  PagedCache cache;  // kF32, kBf16 or kIndexFp8
};

// The compressor. Each token that completes a group of cache.ratio tokens stores one entry. With
// ratio 4 the groups overlap and W = 2 * cache.width; otherwise W = cache.width.
//
// V4.1's has no `ape`. If it has no gates either, then nothing is pooled: an entry is made from
// the values of the token that completes its group, and `rows` is not used.
struct CompressArgs {
  Tensor values;               // [T, W], f32, rows on 16-byte boundaries
  Tensor gates;                // [T, W], likewise; before `ape` is added
  const float* ape = nullptr;  // [ratio, W]
  Norm norm;
  Rope rope;       // Interleaved, on the last kRopeDim values.
  RingCache rows;  // kF32, width 2 * W. A token reads back 8 positions with ratio 4, else `ratio`.
  PagedCache cache;  // Width kLatentDim or kIndexDim.
  // Optional result without `ape`, [T, cache.width], act: the entry that a token completes, after
  // its norm and before its rotation, or else zeros.
  Tensor latents;
};

enum class IndexRope {
  kHalfSplitFirst,   // V3.2
  kInterleavedLast,  // V4
};

// V4.1 selects in two levels. One layer ranks blocks of entries by their best score, and later ones
// select only inside the best blocks.
inline constexpr int kCandidateBlock = 8;
enum class CandidateUse { kNone, kChoose, kKeepTo };

// The lightning indexer. An entry scores sum_j weights[j] * relu(q_j . key) / sqrt(heads *
// kIndexDim), with q rotated and then, in the packed formats, rounded like the keys.
struct SelectEntriesArgs {
  Tensor q;        // [T, heads * kIndexDim], act; at most 64 heads
  Tensor weights;  // [T, heads], f32
  Rope rope;
  IndexRope rope_kind = IndexRope::kHalfSplitFirst;
  PagedCache keys;
  // [T, top_k], i32. A row starts with the min(top_k, visible) best entries of its sequence in
  // ascending order, the lower index winning a tie. The rest of the row holds anything.
  Tensor selection;
  CandidateUse candidate_use = CandidateUse::kNone;
  // [T, n], i32, with (n - 1) * kCandidateBlock >= top_k. For a row that sees more than n blocks:
  // the n - 1 best of the older ones in ascending order, and then the newest. Other rows may select
  // anywhere, and hold anything here.
  Tensor candidates;
};

enum class WindowMode {
  kCausal,     // Store the rows; each sees the `window` positions that end at its own.
  kStoreOnly,  // Store the rows and compute nothing. For DSpark's context.
  kBlock,  // Store nothing; decode rows only. Each sees all rows of its sequence, rounded like the
           // ring, and the `window` positions before the first. For DSpark's drafts.
};

// V4's attention. An entry is both key and value. RoPE is interleaved, on the last kRopeDim values,
// and is undone on the output. The softmax scale is kLatentDim^-1/2.
struct WindowAttentionArgs {
  WindowMode mode = WindowMode::kCausal;
  Tensor q;   // [T, heads * kLatentDim], act
  Tensor kv;  // [T, kLatentDim], act, neither normalised nor rotated
  Norm kv_norm;
  Rope rope;
  const float* sinks = nullptr;  // [heads]
  int window = 0;
  RingCache recent;       // kF32, kBf16, kEntryFp8 or kWindowFp8
  PagedCache compressed;  // Optional; kEntryFp4 beside kWindowFp8, else in the same format.
  Tensor selection;       // From SelectEntries. Absent: every visible compressed entry.
  Tensor out;             // [T, heads * kLatentDim], act
  bool normalizes_queries = true;  // Each head of q first, with kv_norm.eps and no gain.
  bool rounds_output = false;      // Each head of `out` at last, like a kWindowFp8 entry.
  // A FeedForward with routed experts has come since `compressed` and `selection` were written.
  bool reads_earlier_layer = false;
};

}  // namespace hadal
