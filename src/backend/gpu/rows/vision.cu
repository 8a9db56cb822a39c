// The vision tower's own kernels. Nearly all its time goes to the products and to flash attention.
#include <cmath>
#include <numbers>

#include "backend/gpu/attention/entries.cuh"
#include "backend/gpu/attention/flash.h"
#include "backend/gpu/rows/vision.h"
#include "base/error.h"

namespace hadal::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpPatches = 16;
constexpr int kWarpBlocks = 16;  // Of eight channels.

// A warp takes 16 patches and 128 channels, with both operands straight from the caches. It is
// bound by those loads, and does a three-thousandth of the tower's arithmetic.
__global__ void __launch_bounds__(kThreads) EmbedPatchesKernel(EmbedPatchesArgs args) {
  BeginKernel();
  const int size = args.patch_size;
  const int count = 3 * size * size;
  const int line_bytes = 3 * args.across * size;
  const int patches = args.out.rows;
  const int width = args.out.cols;
  const int upper_patch = (blockIdx.x * kWarps + WarpIndex()) * kWarpPatches + LaneIndex() / 4;
  const int first_channel = blockIdx.y * kWarpBlocks * 8;
  const int own = 2 * (LaneIndex() % 4);
  if (upper_patch - LaneIndex() / 4 >= patches) return;

  const auto pixel = [&](int half, int index) -> float {
    if (index >= count) return 0;
    const int patch = min(upper_patch + 8 * half, patches - 1);
    const int64_t y = patch / args.across * size + index / size % size;
    const int x = patch % args.across * size + index % size;
    const float byte = args.pixels[y * line_bytes + 3 * x + index / (size * size)];
    return (byte / 255 - 0.5F) / 0.5F;
  };
  float sums[kWarpBlocks][4] = {};
  for (int first = own; first - own < count; first += 16) {
    uint32_t values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int index = first + i / 2 * 8;
      values[i] = PackBf16(pixel(i % 2, index), pixel(i % 2, index + 1));
    }
#pragma unroll
    for (int block = 0; block < kWarpBlocks; ++block) {
      const int64_t channel = min(first_channel + 8 * block + LaneIndex() / 4, width - 1);
      const auto weight = [&](int index) {
        return index < count ? args.weight[channel * count + index] : 0;
      };
      MmaBf16(sums[block], values, PackBf16(weight(first), weight(first + 1)),
              PackBf16(weight(first + 8), weight(first + 9)));
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kWarpBlocks; ++i) {
    const int patch = upper_patch + i % 2 * 8;
    const int channel = first_channel + i / 2 * 8 + own;
    if (patch >= patches || channel >= width) continue;
    *reinterpret_cast<uint32_t*>(args.out.Row<Bf16>(patch) + channel) =
        PackBf16(sums[i / 2][i % 2 * 2] + args.bias[channel],
                 sums[i / 2][i % 2 * 2 + 1] + args.bias[channel + 1]);
  }
}

// A block rotates the queries and keys of one patch, two pairs to a thread. Bound by memory.
__global__ void __launch_bounds__(kThreads) RotatePatchesKernel(PatchAttentionArgs args) {
  __shared__ Turn turns[kMaxPatchHeadDim / 2];
  BeginKernel();
  const int patch = blockIdx.x;
  const int pairs = args.head_dim / 2;
  if (const int pair = threadIdx.x; pair < pairs) {
    const int place = pair < pairs / 2 ? patch / args.across : patch % args.across;
    turns[pair] = TurnOf({args.frequencies}, place, pair % (pairs / 2));
  }
  __syncthreads();
  for (int first = 2 * threadIdx.x; first < args.out.cols; first += 2 * kThreads) {
    const int pair = first % pairs;
    auto* words = reinterpret_cast<uint32_t*>(args.qkv.Row<Bf16>(patch) + 2 * first - pair);
    float2 x = UnpackBf16(words[0]);
    float2 y = UnpackBf16(words[pairs / 2]);
    turns[pair].Apply(x.x, y.x);
    turns[pair + 1].Apply(x.y, y.y);
    words[0] = PackBf16(x.x, x.y);
    words[pairs / 2] = PackBf16(y.x, y.y);
  }
}

// One block for each cell.
__global__ void __launch_bounds__(kThreads) GatherCellsKernel(GatherCellsArgs args) {
  BeginKernel();
  const int side = args.side;
  const int columns = CeilDiv(args.across, side);
  const int down = args.x.rows / args.across;
  for (int i = threadIdx.x; i < args.out.cols; i += kThreads) {
    const int y = blockIdx.x / columns * side + i / side % side;
    const int x = blockIdx.x % columns * side + i % side;
    args.out.Row<uint16_t>(blockIdx.x)[i] =
        y < down && x < args.across ? args.x.Row<uint16_t>(y * args.across + x)[i / (side * side)]
                                    : 0;
  }
}

// One block for each row.
__global__ void __launch_bounds__(kThreads) GeluKernel(Tensor x) {
  BeginKernel();
  for (int column = 8 * threadIdx.x; column < x.cols; column += 8 * kThreads) {
    float values[8];
    Load8(x.Row<Bf16>(blockIdx.x) + column, values);
    for (float& z : values) z *= 0.5F * (1 + erff(z * (std::numbers::sqrt2_v<float> / 2)));
    Store8(x.Row<Bf16>(blockIdx.x) + column, values);
  }
}

}  // namespace

void GpuVision::EmbedPatches(const EmbedPatchesArgs& args) {
  const dim3 grid(CeilDiv(args.out.rows, kWarps * kWarpPatches),
                  CeilDiv(args.out.cols, kWarpBlocks * 8));
  stream_.Launch(EmbedPatchesKernel, {grid, kThreads}, args);
}

void GpuVision::PatchAttention(const PatchAttentionArgs& args) {
  if (args.head_dim % 8 != 0) {
    Fail(ErrorCode::kUnsupported,
         "on a GPU the heads of a vision tower must be a multiple of 8 wide, not {}",
         args.head_dim);
  }
  stream_.Launch(RotatePatchesKernel, {dim3(args.qkv.rows), kThreads}, args);
  const auto part = [&](int index) {
    return HeadVectors{args.qkv.Row<Bf16>(0) + index * args.out.cols, args.qkv.stride,
                       args.head_dim};
  };
  FlashUnmasked(stream_, {.kv_heads = static_cast<int>(args.out.cols / args.head_dim),
                          .head_dim = args.head_dim,
                          .scale = 1 / std::sqrt(static_cast<float>(args.head_dim)),
                          .q = part(0),
                          .keys = part(1),
                          .values = part(2),
                          .out = args.out});
}

void GpuVision::GatherCells(const GatherCellsArgs& args) {
  stream_.Launch(GatherCellsKernel, {dim3(args.out.rows), kThreads}, args);
}

void GpuVision::Gelu(const Tensor& x) { stream_.Launch(GeluKernel, {dim3(x.rows), kThreads}, x); }

}  // namespace hadal::gpu
