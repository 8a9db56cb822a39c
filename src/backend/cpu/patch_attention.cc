// Attention among an image's patches. A task is one head of a tile of queries, which lie in columns
// so that the running softmax works on whole vectors.
#include <algorithm>
#include <array>
#include <cmath>

#include "backend/cpu/ops.h"
#include "backend/reference/vectors.h"
#include "backend/reference/vision.h"

namespace hadal::cpu {
namespace {

constexpr int kPatchQueries = 64;
constexpr int kPatchKeys = 96;

// `keys_values` is [patches, 2 * head_dim], of this head.
void AttendPatchTile(const Kernels& kernels, const Tensor& queries, const Tensor& keys_values,
                     const Tensor& out) {
  const int dim = static_cast<int>(queries.cols);
  const float scale = 1 / std::sqrt(static_cast<float>(dim));
  alignas(64) std::array<float, kMaxPatchHeadDim * kPatchQueries> columns = {}, sums = {};
  alignas(64) std::array<float, kPatchKeys * kPatchQueries> scores;
  alignas(64) std::array<float, kPatchQueries> largest, correction, total = {};
  largest.fill(reference::kMinusInfinity);
  for (int query = 0; query < queries.rows; ++query) {
    for (int i = 0; i < dim; ++i) {
      columns[i * kPatchQueries + query] = scale * queries.Row<float>(query)[i];
    }
  }
  std::array<const float*, std::max(kPatchKeys, kMaxPatchHeadDim)> rows;
  ForEachChunk(static_cast<int>(keys_values.rows), kPatchKeys, [&](int first, int count) {
    for (int key = 0; key < count; ++key) rows[key] = keys_values.Row<float>(first + key);
    kernels.gemm({.rows = count,
                  .cols = kPatchQueries,
                  .depth = dim,
                  .a = rows.data(),
                  .b = columns.data(),
                  .b_stride = kPatchQueries,
                  .c = scores.data(),
                  .c_stride = kPatchQueries});
    kernels.softmax_step(
        {scores.data(), count, kPatchQueries, largest.data(), total.data(), correction.data()});
    for (int i = 0; i < dim; ++i) {
      rows[i] = keys_values.Row<float>(first) + dim + i;
      for (int query = 0; query < kPatchQueries; ++query) {
        sums[i * kPatchQueries + query] *= correction[query];
      }
    }
    kernels.gemm({.rows = dim,
                  .cols = kPatchQueries,
                  .depth = count,
                  .a = rows.data(),
                  .a_step = keys_values.stride,
                  .b = scores.data(),
                  .b_stride = kPatchQueries,
                  .c = sums.data(),
                  .c_stride = kPatchQueries,
                  .accumulate = true});
  });
  for (int query = 0; query < out.rows; ++query) {
    for (int i = 0; i < dim; ++i) {
      out.Row<float>(query)[i] = sums[i * kPatchQueries + query] / total[query];
    }
  }
}

}  // namespace

void PatchAttention(Context context, const PatchAttentionArgs& args) {
  const int64_t patches = args.qkv.rows;
  const int64_t width = args.out.cols;
  const int dim = args.head_dim;
  // Every task reads all of a head's keys and values, so they are brought together first.
  const Tensor keys_values = context.TakeRows(patches, 2 * dim);
  if (context.scratch.measuring()) return;
  context.pool.ParallelFor(patches,
                           [&](int64_t patch, int) { reference::RotatePatch(args, patch); });
  for (int64_t col = 0; col < width; col += dim) {
    context.pool.ParallelFor(patches, [&](int64_t patch, int) {
      const float* row = args.qkv.Row<float>(patch) + col;
      std::copy_n(row + width, dim, keys_values.Row<float>(patch));
      std::copy_n(row + 2 * width, dim, keys_values.Row<float>(patch) + dim);
    });
    context.pool.ParallelFor(CeilDiv(patches, kPatchQueries), [&](int64_t tile, int) {
      const int64_t first = tile * kPatchQueries;
      const int64_t count = std::min<int64_t>(kPatchQueries, patches - first);
      AttendPatchTile(context.kernels, args.qkv.Rows(first, count).Cols(col, dim), keys_values,
                      args.out.Rows(first, count).Cols(col, dim));
    });
  }
}

}  // namespace hadal::cpu
