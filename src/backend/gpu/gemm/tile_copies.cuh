// What the kernels of mma_tiles.cuh are given, and how they bring it to shared memory and from
// there.
#pragma once

#include "backend/gpu/gemm/tile_order.cuh"
#include "backend/gpu/gemm/tile_plan.h"

namespace hadal::gpu::tiles {

inline constexpr int kThreads = kMaxWarps * kWarpSize;
// A step's copies and products alternate in this many parts, so that neither waits for the other.
inline constexpr int kParts = 4;

struct Params {
  Gemm gemm;
  Plan plan;
  // The input, if it has been rounded (rounded_input.cuh).
  const std::byte* rounded = nullptr;
  const float* token_scales = nullptr;  // [gemm.out.rows]: what the rounded input lacks.
};

// A warp's two strips.
struct Strips {
  const std::byte* units[2];
  const float* scales[2];  // kE4m3: one for each unit. In a slot it follows the unit.
};

// Where a step goes. A warp that only copies inputs has no slots.
struct Target {
  int step;
  int stage;
  std::byte* inputs;
  std::byte* slots;
};

__device__ inline float ScaleIn(const std::byte* slot) {
  return *reinterpret_cast<const float*>(slot + UnitBytes(Element::kE4m3));
}

// A unit with rows of 128 bytes, as four instructions take it.
__device__ inline void LoadFragments(const std::byte* unit, uint32_t (&a)[4][4]) {
#pragma unroll
  for (int k = 0; k < 4; ++k)
    LoadMatrices(a[k], unit + PieceOffset(LaneIndex() % 16, 2 * k + LaneIndex() / 16));
}

__device__ inline void LoadPiece(const std::byte* piece, uint32_t (&words)[4]) {
  const uint4 loaded = *reinterpret_cast<const uint4*>(piece);
  words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
}

// Quarter t of row g or g + 8 of a unit of kE2m1, for lane 4g + t.
__device__ inline void LoadQuarter(const std::byte* unit, int half, uint32_t (&words)[4]) {
  LoadPiece(unit + (half * kWarpSize + LaneIndex()) * 16, words);
}

// Copies by cp.async. `Inputs` fetches half a step of the tile's tokens. Past the last step they
// write zeros, since a branch would keep their instructions from running between the products.
template <typename Inputs>
class AsyncCopies {
 public:
  static constexpr int kInputBytes = Inputs::kBytes;

  __device__ AsyncCopies(const Params& params, const Tile& tile, const Strips& strips)
      : inputs_(params, tile),
        units_{strips.units[0] + 16 * LaneIndex(), strips.units[1] + 16 * LaneIndex()},
        scale_(LaneIndex() == 0 ? strips.scales[0] : strips.scales[1]) {}

  template <typename Arithmetic, int kRuns, bool kHasSlots>
  __device__ HADAL_INLINE void Fetch(const Params& params, const Target& target, int part) {
    const bool valid = target.step < params.gemm.weight.units_per_strip;
    if (part < 2) {
      inputs_.template Fetch<kRuns>(params, target, part, valid);
    } else if (kHasSlots) {
      const int strip = part - 2;
      if (strip == 0) __syncwarp();  // Every lane has read the slots.
      const int bytes = Arithmetic::UnitBytes(params);
      const int slot_bytes = SlotBytes(Arithmetic::kElement, bytes);
      const std::byte* unit = units_[strip];
      units_[strip] += bytes;
#pragma unroll
      for (int first = 0; first < kLargestSlotBytes; first += 16 * kWarpSize) {
        const int at = first + 16 * LaneIndex();
        if (at < bytes) CopyAsync16(target.slots + strip * slot_bytes + at, unit + first, valid);
      }
      if (Arithmetic::kElement == Element::kE4m3 && strip == 1 && valid && LaneIndex() < 2)
        CopyAsync4(target.slots + LaneIndex() * slot_bytes + bytes, scale_ + target.step);
    }
    if (part == kParts - 1) CommitCopies();
  }

  // For the warp's own copies of the oldest of `depth` steps.
  __device__ void Await(int depth, int /*stage*/) const {
    static_assert(kMaxDepth == 3);
    if (depth == 1) AwaitCopies<0>();
    if (depth == 2) AwaitCopies<1>();
    AwaitCopies<2>();
    __syncwarp();
  }

 private:
  Inputs inputs_;
  const std::byte* units_[2];
  const float* scale_;
};

}  // namespace hadal::gpu::tiles
