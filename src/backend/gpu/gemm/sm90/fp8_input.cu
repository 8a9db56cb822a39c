// Rounds the input of a product to E4M3, with a scale for each token and block of columns.
//
// A thread converts 16 values of a row, so eight lanes share a scale. Bound by memory.
#include <algorithm>
#include <bit>

#include "backend/gpu/gemm/elements.cuh"
#include "backend/gpu/gemm/sm90/fp8.h"
#include "backend/gpu/gemm/sm90/tile.cuh"
#include "base/numeric.h"

namespace hadal::gpu::sm90 {
namespace {

constexpr int kThreads = 128;
constexpr int kThreadValues = 16;
constexpr int kUnitLanes = kFp8BlockSize / kThreadValues;

// Leaves the rounding error in `values`.
__device__ uint4 TakeTerm(float (&values)[2][8]) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float* v = values[i / 2] + i % 2 * 4;
    words[i] = PackE4m3(v[0], v[1], v[2], v[3]);
    const float2 low = UnpackE4m3(words[i]);
    const float2 high = UnpackE4m3(words[i] >> 16);
    v[0] -= low.x, v[1] -= low.y, v[2] -= high.x, v[3] -= high.y;
  }
  return {words[0], words[1], words[2], words[3]};
}

// The grid is [columns, tokens of a tile, tiles].
template <int kTerms>
__global__ void __launch_bounds__(kThreads)
    ConvertKernel(const __grid_constant__ Gemm gemm, Fp8Input input) {
  BeginKernel();
  const int token = blockIdx.y;
  const Tile tile = TileAt(gemm, blockIdx.z, 0);
  if (token >= tile.tokens) return;
  int row = tile.first_token + token;
  if (gemm.routing.x_rows != nullptr) row = gemm.routing.x_rows[row];
  const Bf16* x = gemm.x.Row<Bf16>(row) + tile.io_group * gemm.x_group_stride;
  const int piece = blockIdx.x * kThreads + threadIdx.x;

  float values[2][8] = {};
  float largest = 1e-4F;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int col = piece * kThreadValues + half * 8;
    if (col < gemm.weight.cols) Load8(x + col, values[half]);
    for (const float value : values[half]) largest = fmaxf(largest, fabsf(value));
  }
  largest = WarpMax<kUnitLanes>(largest);
  if (piece / kUnitLanes >= input.units) return;
  // Only a power of two keeps a value's eight bits within two terms.
  const float scale = kTerms == 1 ? largest / kE4m3Max
                                  : __uint_as_float(__float_as_uint(largest) & 0x7f800000U) / 128;
  const float inverse = 1 / scale;
  for (auto& half : values) {
    for (float& value : half) value *= inverse;
  }
  std::byte* block = input.Block(blockIdx.z, piece / kUnitLanes);
#pragma unroll
  for (int term = 0; term < kTerms; ++term) {
    const int offset = PieceOffset(term * input.tile_tokens + token, piece % kUnitLanes);
    *reinterpret_cast<uint4*>(block + offset) = TakeTerm(values);
  }
  if (piece % kUnitLanes == 0) reinterpret_cast<float*>(block + input.value_bytes())[token] = scale;
}

}  // namespace

Fp8Input ConvertToFp8(Stream& stream, Scratch& scratch, const Gemm& gemm) {
  const bool few = !gemm.routed() && gemm.x.rows <= kMaxStreamedTokens;
  const int tokens = few ? static_cast<int>(gemm.x.rows) : kTileTokens;
  Fp8Input input = {.tile_tokens = std::max<int>(8, std::bit_ceil<unsigned>(tokens)),
                    .terms = few ? 2 : 1,
                    .units = gemm.weight.units_per_strip};
  const int tiles = TokenTiles(gemm);
  input.data = scratch.Take<std::byte>(int64_t{tiles} * input.units * input.block_bytes());
  stream.Launch(
      few ? ConvertKernel<2> : ConvertKernel<1>,
      {.grid = dim3(CeilDiv(input.units * kUnitLanes, kThreads), tokens, tiles), .block = kThreads},
      gemm, input);
  return input;
}

}  // namespace hadal::gpu::sm90
