// One warp's pipeline from global memory to the tensor cores. The weights are the 16-row operand
// and the tokens the 8-column one, so up to 8 tokens cost the same as one.
#pragma once

#include "backend/gpu/gemm/elements.cuh"

namespace hadal::gpu {

inline constexpr int kTokensPerMma = 8;
inline constexpr int kRingBytes = (kMaxSharedBytes > 64 << 10 ? 8 : 4) * UnitBytes(Element::kE2m1);

// A lane's tokens, one in each run of kTokensPerMma. A token that is not there has `end` 0.
template <int kRuns>
struct LaneInputs {
  const Bf16* rows[kRuns];
  int end[kRuns];
};

// Copies units of kStrips strips into a ring in shared memory, as far ahead as the ring holds.
// The warp takes `count` units of each strip, `step` apart.
template <int kStrips>
struct WeightRing {
  static constexpr bool kHasBook = false;
  static constexpr bool kInF16 = false;  // As in f16_ring.cuh.

  std::byte* ring;
  const std::byte* units[kStrips];
  const float* scales[kStrips];
  int step;
  int count;
  uint64_t cache_policy;

  // A slot of an E4M3 unit has the unit's scale after it.
  HADAL_HOST_DEVICE static constexpr int SlotBytes(Element element) {
    return (element == Element::kE2m1 ? 1 : 2) * UnitBytes(Element::kE2m1);
  }
  HADAL_HOST_DEVICE static constexpr int Stages(Element element) {
    return kRingBytes / SlotBytes(element) / kStrips;
  }
  __device__ std::byte* Slot(Element element, int index, int strip) const {
    return ring + ((index & (Stages(element) - 1)) * kStrips + strip) * SlotBytes(element);
  }

  // Commits one group of copies, empty past the end, so that waits can count groups.
  __device__ void Fetch(Element element, int index) const {
    if (index < count) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        std::byte* slot = Slot(element, index, strip);
        const std::byte* unit = units[strip] + index * step * UnitBytes(element);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int offset = (i * kWarpSize + LaneIndex()) * 16;
          if (i < 2 || element != Element::kE2m1 || (i == 2 && offset < UnitBytes(element))) {
            CopyAsync16With(cache_policy, slot + offset, unit + offset);
          }
        }
        if (element == Element::kE4m3 && LaneIndex() == 0) {
          CopyAsync4(slot + UnitBytes(element), scales[strip] + index * step);
        }
      }
    }
    CommitCopies();
  }

  // Fetches every stage once.
  __device__ void Start(const PackedMatrix& matrix) const {
    const Element element = matrix.element;
#pragma unroll 1
    for (int stage = 0; stage < Stages(element); ++stage) Fetch(element, stage);
  }

  __device__ void PrefetchFrom(int first_index, int unit_bytes, int bytes) const {
    const int end = min(count, first_index + bytes / (kStrips * unit_bytes));
    const int offset = min(LaneIndex() * 64, unit_bytes - 1);
#pragma unroll 1
    for (int index = first_index; index < end; ++index) {
      for (const std::byte* first : units) Prefetch(first + index * step * unit_bytes + offset);
    }
  }

  // Asks L2 for up to `bytes` of what follows the first round of stages.
  __device__ void PrefetchNext(const PackedMatrix& matrix, int bytes) const {
    PrefetchFrom(Stages(matrix.element), UnitBytes(matrix.element), bytes);
  }

  // After Start().
  __device__ void AwaitFirstStage(const PackedMatrix& matrix) const {
    if (matrix.element == Element::kE2m1) {
      AwaitCopies<Stages(Element::kE2m1) - 1>();
    } else {
      AwaitCopies<Stages(Element::kBf16) - 1>();
    }
  }

  // Adds the products of all of the ring's units to `sums`, after Start(). Its first unit is number
  // `first_unit` of the strip.
  template <int kRuns>
  __device__ void Multiply(const PackedMatrix& matrix, int first_unit,
                           const LaneInputs<kRuns>& inputs, const uint32_t* book,
                           float (&sums)[kStrips][kRuns][4]) const;
};

// A lane's share of a unit: for each of its two rows, kPieces pieces of 16 bytes. A dot product
// does not care about the order of its terms, so a piece's adjacent columns simply meet the same
// adjacent columns of the input, whatever positions the instruction gives them.
template <Element kElement>
struct Fragment {
  static constexpr int kPieces = kElement == Element::kE2m1 ? 1 : 2;
  static constexpr int kPieceCols = UnitCols(kElement) / 4 / kPieces;
  static constexpr int kPiecePairs = kElement == Element::kSplitF32 ? 4 : kPieceCols / 2;

  uint4 pieces[2][kPieces];
  uint32_t row_scales[2];  // E2M1
  float block_scale;       // E4M3

  __device__ void Load(const std::byte* slot) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (kElement == Element::kE2m1) {
        const int piece = half * kWarpSize + LaneIndex();
        pieces[half][0] = reinterpret_cast<const uint4*>(slot)[piece];
        row_scales[half] = static_cast<uint32_t>(slot[kE2m1ScalesOffset + piece]);
      } else {
#pragma unroll
        for (int p = 0; p < kPieces; ++p) {
          pieces[half][p] = *reinterpret_cast<const uint4*>(
              slot + PieceOffset(half * 8 + LaneIndex() / 4, p * 4 + LaneIndex() % 4));
        }
      }
    }
    if constexpr (kElement == Element::kE4m3) {
      block_scale = *reinterpret_cast<const float*>(slot + UnitBytes(kElement));
    }
  }

  __device__ void Decode(int half, int piece, uint32_t (&pairs)[kPiecePairs]) const {
    const uint4 packed = pieces[half][piece];
    const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kElement == Element::kE2m1) {
        WidenE2m1(words[i], row_scales[half], pairs + 4 * i);
      } else if constexpr (kElement == Element::kE4m3) {
        pairs[2 * i] = MultiplyBf16(WidenE4m3<0>(words[i]), kE4m3Correction);
        pairs[2 * i + 1] = MultiplyBf16(WidenE4m3<1>(words[i]), kE4m3Correction);
      } else {
        static_assert(kElement == Element::kBf16 || kElement == Element::kF16 ||
                      kElement == Element::kSplitF32);
        pairs[i] = words[i];
      }
    }
  }

  // The input values that meet a piece, from column `col`; zeros from column `end` on.
  __device__ static void LoadInput(const Bf16* x, int col, int end,
                                   uint32_t (&pairs)[kPiecePairs]) {
    if constexpr (kElement == Element::kSplitF32) {
      const uint2 values = col < end ? *reinterpret_cast<const uint2*>(x + col) : uint2{};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = __byte_perm(values.x, values.y, 0x1010 + 0x2222 * i);  // Value i, twice.
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPieceCols / 8; ++i) {
        const uint4 values =
            col + 8 * i < end ? *reinterpret_cast<const uint4*>(x + col + 8 * i) : uint4{};
        pairs[4 * i] = values.x, pairs[4 * i + 1] = values.y;
        pairs[4 * i + 2] = values.z, pairs[4 * i + 3] = values.w;
      }
    }
    if constexpr (kElement == Element::kF16) {
#pragma unroll
      for (uint32_t& pair : pairs) pair = PackF16(UnpackBf16(pair).x, UnpackBf16(pair).y);
    }
  }
};

template <Element kElement, int kRuns, int kStrips>
__device__ void MultiplyRing(const WeightRing<kStrips>& ring, int first_unit,
                             const LaneInputs<kRuns>& inputs, float (&sums)[kStrips][kRuns][4]) {
  using Weights = Fragment<kElement>;
  constexpr int kStages = WeightRing<kStrips>::Stages(kElement);
  constexpr bool kScaled = kElement == Element::kE4m3;
#pragma unroll 1
  for (int index = 0; index < ring.count; ++index) {
    const int col = (first_unit + index * ring.step) * UnitCols(kElement);
    uint32_t x[kRuns][Weights::kPieces][Weights::kPiecePairs];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int p = 0; p < Weights::kPieces; ++p) {
        Weights::LoadInput(inputs.rows[run], col + (p * 4 + LaneIndex() % 4) * Weights::kPieceCols,
                           inputs.end[run], x[run][p]);
      }
    }

    AwaitCopies<kStages - 1>();
    __syncwarp();  // Lanes read what other lanes copied.
    Weights weights[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      weights[strip].Load(ring.Slot(kElement, index, strip));
    __syncwarp();
    ring.Fetch(kElement, index + kStages);

#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      float unscaled[kRuns][4] = {};
#pragma unroll
      for (int p = 0; p < Weights::kPieces; ++p) {
        uint32_t low[Weights::kPiecePairs], high[Weights::kPiecePairs];
        weights[strip].Decode(0, p, low);
        weights[strip].Decode(1, p, high);
#pragma unroll
        for (int i = 0; i < Weights::kPiecePairs; i += 2) {
          const uint32_t a[4] = {low[i], high[i], low[i + 1], high[i + 1]};
#pragma unroll
          for (int run = 0; run < kRuns; ++run) {
            if constexpr (kElement == Element::kF16) {
              MmaF16(sums[strip][run], a, x[run][p][i], x[run][p][i + 1]);
            } else {
              MmaBf16(kScaled ? unscaled[run] : sums[strip][run], a, x[run][p][i],
                      x[run][p][i + 1]);
            }
          }
        }
      }
      if constexpr (kScaled) {
#pragma unroll
        for (int i = 0; i < kRuns * 4; ++i) {
          sums[strip][i / 4][i % 4] += unscaled[i / 4][i % 4] * weights[strip].block_scale;
        }
      }
    }
  }
}

template <int kStrips>
template <int kRuns>
__device__ void WeightRing<kStrips>::Multiply(const PackedMatrix& matrix, int first_unit,
                                              const LaneInputs<kRuns>& inputs,
                                              const uint32_t* /*book*/,
                                              float (&sums)[kStrips][kRuns][4]) const {
  switch (matrix.element) {
    case Element::kBf16:
      return MultiplyRing<Element::kBf16>(*this, first_unit, inputs, sums);
    case Element::kF16:
      return MultiplyRing<Element::kF16>(*this, first_unit, inputs, sums);
    case Element::kSplitF32:
      return MultiplyRing<Element::kSplitF32>(*this, first_unit, inputs, sums);
    case Element::kE4m3:
      return MultiplyRing<Element::kE4m3>(*this, first_unit, inputs, sums);
    case Element::kE2m1:
      return MultiplyRing<Element::kE2m1>(*this, first_unit, inputs, sums);
    case Element::kE4m3Small:
    case Element::kBlocks:
      return;  // SubBlockRing takes these.
  }
}

}  // namespace hadal::gpu
