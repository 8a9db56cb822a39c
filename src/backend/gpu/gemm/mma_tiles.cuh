// The frame of the kernels for many tokens on mma.sync, which differ in their Arithmetic and in how
// they copy.
//
// Work split: a block takes up to 128 tokens by up to 256 rows, in steps of one unit's columns. A
// warp multiplies two strips, which in a gated product are the same one of the gate and of `up`, by
// all of the tokens. So each weight is decoded once, in the registers of the lane that uses it.
//
// Speed: bound by memory up to about 48 tokens, and then by the tensor cores. The copies run as far
// ahead as shared memory allows, which for a full tile on a workstation's card is one step.
#pragma once

#include <type_traits>

#include "backend/gpu/gemm/epilogue.cuh"
#include "backend/gpu/gemm/tile_copies.cuh"

namespace hadal::gpu::tiles {

// Lets the compiler keep what follows from `value` in the registers that a warp shares.
__device__ inline int SameInWarp(int value) { return __shfl_sync(kAllLanes, value, 0); }

template <int kRuns>
using Sums = float[2][kRuns][4];

// An Arithmetic has these, or its own in their place, and
//   Copies                               like AsyncCopies
//   Load<runs>(params, slots, sums)      takes a step's two units into registers
//   Multiply<runs>(inputs, part, sums)   adds their products, a part at a time
template <Element kStored>
struct ArithmeticOf {
  static constexpr Element kElement = kStored;
  static constexpr int kSlotBytes = SlotBytes(kElement, hadal::UnitBytes(kElement));
  static constexpr int kMaxRuns = kTileTokens / kRunTokens;  // With half, two blocks share an SM.
  static constexpr bool kFewLoops = false;                   // See RunsFor().
  static constexpr bool kScalesTokens = false;               // By Params::token_scales.

  __device__ static int UnitBytes(const Params& /*params*/) { return hadal::UnitBytes(kElement); }
  // The whole block calls this first. What it copies is there by the first Load().
  __device__ static void Begin(const Params& /*params*/, std::byte* /*book*/) {}
  // Half way through a step. Only with AsyncCopies are the units still there.
  __device__ static void LoadRest(const std::byte* /*slots*/) {}
  // What the sums lack at the end, besides that of FinishSums.
  __device__ static float Factor(int /*strip*/) { return 1; }
};

template <typename Arithmetic>
class Block {
 public:
  __device__ Block(const Params& params, const Tile& tile)
      : params_(params), gemm_(params.gemm), tile_(tile), warp_(SameInWarp(WarpIndex())) {}

  __device__ HADAL_INLINE void Run() {
    Strips strips;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const PackedMatrix& matrix = i == 1 && gemm_.gated() ? gemm_.up : gemm_.weight;
      strips.units[i] = matrix.Units(tile_.group, StripOf(i));
      strips.scales[i] = matrix.BlockScales(tile_.group, StripOf(i));
    }
    Copies copies(params_, tile_, strips);
    Arithmetic arithmetic;
    arithmetic.Begin(params_, DynamicShared<std::byte>() + params_.plan.ring_bytes);
    Sums<kMaxRuns> sums = {};
    const bool multiplies = warp_ < params_.plan.warps && StripOf(0) < gemm_.weight.strips();
    RunSteps(multiplies, copies, arithmetic, sums);
    AwaitCopies<0>();
    __syncthreads();  // The sums take the place of the rings.
    if (multiplies) Store(sums, arithmetic.Factor(0), arithmetic.Factor(1));
  }

 private:
  using Copies = typename Arithmetic::Copies;
  static constexpr int kMaxRuns = Arithmetic::kMaxRuns;

  __device__ int StripOf(int which) const {
    const int pair = tile_.row_tile * params_.plan.warps + warp_;
    return gemm_.gated() ? pair : 2 * pair + which;
  }

  // Each count of runs has its own loop, so that a step has no branches.
  template <int kRuns = RunsFor(1, Arithmetic::kFewLoops)>
  __device__ HADAL_INLINE void RunSteps(bool multiplies, Copies& copies, Arithmetic& arithmetic,
                                        Sums<kMaxRuns>& sums) const {
    if constexpr (kRuns < kMaxRuns) {
      constexpr int kNext = RunsFor(kRuns * kRunTokens + 1, Arithmetic::kFewLoops);
      if (tile_.tokens > kRuns * kRunTokens)
        return RunSteps<kNext>(multiplies, copies, arithmetic, sums);
    }
    if (multiplies) return Loop<kRuns, true>(copies, arithmetic, sums);
    Loop<kRuns, false>(copies, arithmetic, sums);
  }

  // Weights leave their slot within a step and inputs at its end, so these have one stage more.
  template <int kRuns, bool kMultiplies>
  __device__ HADAL_INLINE void Loop(Copies& copies, Arithmetic& arithmetic,
                                    Sums<kMaxRuns>& sums) const {
    constexpr int kStageBytes = kRuns * kRunTokens * Copies::kInputBytes;
    const int warp_bytes = 2 * SlotBytes(Arithmetic::kElement, Arithmetic::UnitBytes(params_));
    const int weight_bytes = params_.plan.warps * warp_bytes;
    const int depth = DepthFor(params_.plan.ring_bytes, kStageBytes, weight_bytes);
    std::byte* inputs = DynamicShared<std::byte>();
    Target target = {0, 0, inputs, inputs + (depth + 1) * kStageBytes + warp_ * warp_bytes};
#pragma unroll 1
    for (; target.step < depth; ++target.step, ++target.stage) {
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        copies.template Fetch<Arithmetic, kRuns, kMultiplies>(params_, target, part);
      target.inputs += kStageBytes;
      target.slots += weight_bytes;
    }
    target.slots -= depth * weight_bytes;
    const int end = gemm_.weight.units_per_strip + depth;
#pragma unroll 1
    for (int stage = 0, slot = 0; target.step < end; ++target.step) {
      copies.Await(depth, stage);
      if constexpr (kMultiplies) arithmetic.template Load<kRuns>(params_, target.slots, sums);
      __syncthreads();  // This step's inputs are here, and every warp has left the last's.
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (kMultiplies && part == kParts / 2) arithmetic.LoadRest(target.slots);
        copies.template Fetch<Arithmetic, kRuns, kMultiplies>(params_, target, part);
        if constexpr (kMultiplies) arithmetic.template Multiply<kRuns>(inputs, part, sums);
      }
      target.inputs = inputs;
      target.stage = stage;
      inputs += stage == depth ? -depth * kStageBytes : kStageBytes;
      stage = stage == depth ? 0 : stage + 1;
      slot = slot + 1 == depth ? 0 : slot + 1;
      target.slots += slot == 0 ? (1 - depth) * weight_bytes : weight_bytes;
    }
  }

  // The sums pass through shared memory, after which a lane has the same four rows of every token.
  __device__ HADAL_INLINE void Store(const Sums<kMaxRuns>& sums, float first_factor,
                                     float second_factor) const {
    constexpr int kRuns = kStoredTokens / kRunTokens;
    float* const staged = DynamicShared<float>() + warp_ * kStoredTokens * kStoredStride;
    float* const own = staged + LaneIndex() % 4 * 2 * kStoredStride + LogicalRow(LaneIndex() / 4);
    const int quad_bits = gemm_.gated() ? 2 : 3;
    const int quad = LaneIndex() & ((1 << quad_bits) - 1);
    const int row = StripOf(0) * kStripRows + 4 * quad;
    const bool inside = row < gemm_.weight.rows;
    const auto factors = [&](const PackedMatrix& matrix, float factor) {
      return FinishSums(matrix, tile_.group, inside ? row : 0, {factor, factor, factor, factor});
    };
    const float4 scales = factors(gemm_.weight, quad < 4 ? first_factor : second_factor);
    const float4 up_scales = factors(gemm_.up, second_factor);
    const int stride = kWarpSize >> quad_bits;
    Bf16* const out =
        gemm_.out.Row<Bf16>(tile_.first_token) + tile_.io_group * gemm_.out_group_stride + row;
    const bool plain = gemm_.out.dtype == DType::kBf16 && gemm_.bias == nullptr &&
                       row + 4 <= gemm_.weight.rows && gemm_.out.stride % 4 == 0 &&
                       reinterpret_cast<uintptr_t>(out) % 8 == 0;
#pragma unroll 1
    for (int first = 0; first < tile_.tokens; first += kStoredTokens) {
      __syncwarp();
#pragma unroll
      for (int from = 0; from < kMaxRuns; from += kRuns) {
        if (from * kRunTokens != first) continue;
#pragma unroll
        for (int i = 0; i < 8 * kRuns; ++i) {
          own[(i / 8 * kRunTokens + i % 2) * kStoredStride + i / 4 % 2 * kStripRows +
              LogicalRow(i / 2 % 2 * 8)] = sums[i / 4 % 2][from + i / 8][i % 4];
        }
      }
      __syncwarp();
      const int end = inside ? min(first + kStoredTokens, tile_.tokens) : 0;
      const int start = first + (LaneIndex() >> quad_bits);
      const auto scaled = [&](int token, int at, float4 by) {
        float4 v = reinterpret_cast<const float4*>(staged + (token - first) * kStoredStride)[at];
        if constexpr (Arithmetic::kScalesTokens) {
          const float scale =
              params_.token_scales[tile_.first_token + min(token, tile_.tokens - 1)];
          v = {v.x * scale, v.y * scale, v.z * scale, v.w * scale};
        }
        return float4{v.x * by.x, v.y * by.y, v.z * by.z, v.w * by.w};
      };
      const auto gated = [&](int token) {
        return SwiGlu(scaled(token, quad, scales), scaled(token, quad + 4, up_scales),
                      gemm_.swiglu_limit);
      };
      // With one block on an SM nothing hides the end, so the usual outputs have quick loops.
      const auto store_plain = [&](auto steps, const auto& values_of) {
        constexpr int kSteps = decltype(steps)::value;
        float4 values[kSteps];
#pragma unroll
        for (int i = 0; i < kSteps; ++i) values[i] = values_of(start + i * stride);
#pragma unroll
        for (int i = 0; i < kSteps; ++i) {
          const int token = start + i * stride;
          if (token < end) StoreBf16x4(out + token * gemm_.out.stride, values[i], gemm_.accumulate);
        }
      };
      if (plain && gemm_.gated()) {
        store_plain(std::integral_constant<int, kStoredTokens / 8>(), gated);
      } else if (plain) {
        store_plain(std::integral_constant<int, kStoredTokens / 4>(),
                    [&](int token) { return scaled(token, quad, scales); });
      } else {
#pragma unroll 1
        for (int token = start; token < end; token += stride) {
          StoreOutputs(gemm_, tile_.first_token + token, tile_.io_group, row,
                       gemm_.gated() ? gated(token) : scaled(token, quad, scales));
        }
      }
    }
  }

  const Params& params_;
  const Gemm& gemm_;
  const Tile tile_;
  const int warp_;
};

// For a routed product this must follow AwaitInputs().
__device__ inline Tile TileOfBlock(const Gemm& gemm, const Plan& plan) {
  const int2 place = PlaceInBands(blockIdx.x, plan.token_tiles, plan.row_tiles);
  if (gemm.routed()) return TileAt(gemm, place.x, place.y);
  const int tokens = gemm.x.rows;
  const int group = place.x / CeilDiv(tokens, plan.tokens);
  const int first = place.x % CeilDiv(tokens, plan.tokens) * plan.tokens;
  return {group, group, first, min(plan.tokens, tokens - first), place.y};
}

template <typename Arithmetic>
__global__ void __launch_bounds__(kThreads, kTileTokens / kRunTokens / Arithmetic::kMaxRuns)
    MmaTilesKernel(const __grid_constant__ Params params) {
  BeginKernel();
  Tile tile = TileOfBlock(params.gemm, params.plan);
  tile.group = SameInWarp(tile.group);
  tile.tokens = SameInWarp(tile.tokens);
  if (tile.tokens > 0) Block<Arithmetic>(params, tile).Run();
}

// Adds the plan to `params`.
template <typename Arithmetic>
void Launch(Stream& stream, Params params) {
  params.plan =
      PlanTiles(CardOf(stream), params.gemm,
                {Arithmetic::Copies::kInputBytes, Arithmetic::kMaxRuns, Arithmetic::kFewLoops});
  stream.Launch(
      MmaTilesKernel<Arithmetic>,
      {.grid = dim3(params.plan.token_tiles * params.plan.row_tiles),
       .block = kThreads,
       .shared_bytes = static_cast<size_t>(params.plan.ring_bytes + params.plan.book_bytes),
       .stage = params.gemm.stage()},
      params);
}

}  // namespace hadal::gpu::tiles
