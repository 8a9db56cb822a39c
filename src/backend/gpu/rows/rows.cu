// The small ops on rows of activations. Each gives a row to a block, and is bound by its launch in
// decode and by memory in prefill.
#include <algorithm>

#include "backend/gpu/attention/entries.cuh"
#include "backend/gpu/core/device.cuh"
#include "backend/gpu/ops.h"

namespace hadal::gpu {
namespace {

constexpr int kRowThreads = 512;

LaunchShape BlockPerRow(int64_t rows, int64_t pieces_per_row) {
  return {dim3(rows),
          dim3(std::clamp<int64_t>(RoundUp(pieces_per_row, kWarpSize), kWarpSize, kRowThreads))};
}

__global__ void __launch_bounds__(kRowThreads) RmsNormKernel(RmsNormArgs args) {
  const int width = args.x.cols;
  const int first = 8 * threadIdx.x;
  const int step = 8 * blockDim.x;
  const float* gain = args.norm.absent() ? nullptr : args.norm.gain;
  if (gain != nullptr) {
    for (int column = first; column < width; column += step) Prefetch(gain + column);
  }
  BeginKernel();
  const Bf16* x = args.x.Row<Bf16>(blockIdx.x);
  float squares = 0;
  for (int column = first; column < width; column += step) {
    float values[8];
    Load8(x + column, values);
    for (const float value : values) squares += value * value;
  }
  const float factor = args.norm.absent() ? 1 : rsqrtf(BlockSum(squares) / width + args.norm.eps);
  for (int column = first; column < width; column += step) {
    float values[8];
    float gains[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    Load8(x + column, values);
    if (gain != nullptr) Load8(gain + column, gains);
    for (int i = 0; i < 8; ++i) values[i] *= factor * gains[i];
    Store8(args.out.Row<Bf16>(blockIdx.x) + column, values);
  }
}

template <typename Piece>
__global__ void CopyRowsKernel(CopyRowsArgs args, int pieces) {
  BeginKernel();
  const int64_t element_bytes = ElementBytes(args.x.dtype);
  const auto row = [&](const Tensor& tensor, const int32_t* rows) {
    const int64_t index = rows == nullptr ? blockIdx.x : rows[blockIdx.x];
    return reinterpret_cast<Piece*>(tensor.Row<std::byte>(index * element_bytes));
  };
  const Piece* source = row(args.x, args.x_rows);
  Piece* destination = row(args.out, args.out_rows);
  for (int i = threadIdx.x; i < pieces; i += blockDim.x) destination[i] = source[i];
}

template <typename Piece>
void CopyRowsInPieces(Stream& stream, const CopyRowsArgs& args) {
  const int pieces = args.x.cols * ElementBytes(args.x.dtype) / sizeof(Piece);
  stream.Launch(CopyRowsKernel<Piece>, BlockPerRow(args.count, pieces), args, pieces);
}

bool HasAlignedRows(const Tensor& tensor) {
  const int64_t element_bytes = ElementBytes(tensor.dtype);
  return (reinterpret_cast<uintptr_t>(tensor.data) | tensor.stride * element_bytes |
          tensor.cols * element_bytes) %
             sizeof(uint4) ==
         0;
}

__global__ void AddBlocksKernel(AddBlocksArgs args) {
  BeginKernel();
  const Bf16* x = args.x.Row<Bf16>(blockIdx.x);
  Bf16* out = args.out.Row<Bf16>(blockIdx.x);
  for (int first = 8 * threadIdx.x; first < args.width; first += 8 * blockDim.x) {
    float sum[8] = {};
    for (int column = first; column < args.x.cols; column += args.width) {
      float values[8];
      Load8(x + column, values);
      for (int i = 0; i < 8; ++i) sum[i] += values[i];
    }
    for (int column = first; column < args.out.cols; column += args.width) {
      float values[8] = {};
      if (args.keep != 0) Load8(out + column, values);
      for (int i = 0; i < 8; ++i) values[i] = args.keep * values[i] + args.scale * sum[i];
      Store8(out + column, values);
    }
  }
}

constexpr int kRoundedHeadsPerBlock = 4;

// One warp for each head.
__global__ void RoundHeadsKernel(Tensor x) {
  BeginKernel();
  const int first = (blockIdx.y * kRoundedHeadsPerBlock + WarpIndex()) * kLatentDim;
  if (first >= x.cols) return;
  Bf16* head = x.Row<Bf16>(blockIdx.x) + first;
  WarpVector vector = WarpVector::Load(head);
#pragma unroll
  for (auto& run : vector.values) RoundLikeWindowFp8(run);
  vector.Store(head);
}

}  // namespace

void RmsNorm(Stream& stream, const RmsNormArgs& args) {
  stream.Launch(RmsNormKernel, BlockPerRow(args.x.rows, args.x.cols / 8), args);
}

void CopyRows(Stream& stream, const CopyRowsArgs& args) {
  if (HasAlignedRows(args.x) && HasAlignedRows(args.out)) {
    CopyRowsInPieces<uint4>(stream, args);
  } else {
    CopyRowsInPieces<uint16_t>(stream, args);
  }
}

void AddBlocks(Stream& stream, const AddBlocksArgs& args) {
  stream.Launch(AddBlocksKernel, BlockPerRow(args.x.rows, args.width / 8), args);
}

void RoundHeads(Stream& stream, const Tensor& x) {
  stream.Launch(RoundHeadsKernel,
                {dim3(x.rows, CeilDiv(x.cols / kLatentDim, kRoundedHeadsPerBlock)),
                 kRoundedHeadsPerBlock * kWarpSize},
                x);
}

}  // namespace hadal::gpu
