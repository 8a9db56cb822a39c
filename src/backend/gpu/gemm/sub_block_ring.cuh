// WeightRing's pipeline for launches in which some matrix has sub-blocks.
#pragma once

#include "backend/gpu/gemm/sub_blocks.cuh"
#include "backend/gpu/gemm/weight_ring.cuh"

namespace hadal::gpu {

// Smaller units get more stages, so that about as many bytes are on their way.
template <int kStrips>
struct SubBlockRing : WeightRing<kStrips> {
  using Plain = WeightRing<kStrips>;
  static constexpr bool kHasBook = true;

  __device__ static constexpr int SlotBytes(int bytes) {
    constexpr int kLargest = blocks::kLargestUnitBytes;
    return bytes > kLargest / 2                   ? kLargest
           : bytes > kLargest / 4 || kStrips == 1 ? kLargest / 2
                                                  : kLargest / 4;
  }
  __device__ static constexpr int StagesOf(int bytes) {
    return kRingBytes / kStrips / SlotBytes(bytes);
  }
  __device__ std::byte* Slot(int bytes, int index, int strip) const {
    return this->ring + ((index & (StagesOf(bytes) - 1)) * kStrips + strip) * SlotBytes(bytes);
  }

  __device__ void FetchBytes(int bytes, int index) const {
    if (index < this->count) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        std::byte* slot = Slot(bytes, index, strip) + LaneIndex() * 16;
        const std::byte* unit = this->units[strip] + index * this->step * bytes + LaneIndex() * 16;
#pragma unroll
        for (int offset = 0; offset < blocks::kLargestUnitBytes; offset += kWarpSize * 16) {
          if (offset + kWarpSize * 16 <= bytes ||
              (offset < bytes && offset + LaneIndex() * 16 < bytes)) {
            CopyAsync16With(this->cache_policy, slot + offset, unit + offset);
          }
        }
      }
    }
    CommitCopies();
  }

  __device__ void Start(const PackedMatrix& matrix) const {
    if (!HasSubBlocks(matrix.element)) return Plain::Start(matrix);
#pragma unroll 1
    for (int stage = 0; stage < StagesOf(matrix.unit_bytes); ++stage)
      FetchBytes(matrix.unit_bytes, stage);
  }

  __device__ void PrefetchNext(const PackedMatrix& matrix, int bytes) const {
    const int stages =
        HasSubBlocks(matrix.element) ? StagesOf(matrix.unit_bytes) : Plain::Stages(matrix.element);
    this->PrefetchFrom(stages, matrix.unit_bytes, bytes);
  }

  __device__ void AwaitFirstStage(const PackedMatrix& matrix) const {
    if (!HasSubBlocks(matrix.element)) return Plain::AwaitFirstStage(matrix);
    constexpr int kFewest = StagesOf(blocks::kLargestUnitBytes);
    const int stages = StagesOf(matrix.unit_bytes);
    if (stages == kFewest) return AwaitCopies<kFewest - 1>();
    if (stages == 2 * kFewest) return AwaitCopies<2 * kFewest - 1>();
    AwaitCopies<4 * kFewest - 1>();
  }

  // A lane has sub-block lane % 4 of two rows.
  template <WeightFormat kFormat, int kRuns>
  __device__ HADAL_INLINE void MultiplyAs(int first_unit, const LaneInputs<kRuns>& inputs,
                                          const uint32_t* book,
                                          float (&sums)[kStrips][kRuns][4]) const {
    constexpr int kBytes =
        kFormat == WeightFormat::kFp8SmallBlock ? kSmallUnitBytes : blocks::LayoutOf(kFormat).bytes;
    constexpr int kStages = StagesOf(kBytes);
    const int row = LogicalRow(LaneIndex() / 4);
#pragma unroll 1
    for (int index = 0; index < this->count; ++index) {
      const int col = (first_unit + index * this->step) * blocks::kUnitCols +
                      LaneIndex() % 4 * blocks::kSubBlockCols;
      uint32_t x[kRuns][kSubBlockPairs];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        Fragment<Element::kE2m1>::LoadInput(inputs.rows[run], col, inputs.end[run], x[run]);
      }

      AwaitCopies<kStages - 1>();
      __syncwarp();  // Lanes read what other lanes copied.
      SubBlockWeights<kFormat> weights[kStrips][2];
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        weights[i / 2][i % 2].Load(Slot(kBytes, index, i / 2), row + i % 2 * LogicalRow(8),
                                   LaneIndex() % 4);
      }
      __syncwarp();
      FetchBytes(kBytes, index + kStages);

#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        uint32_t low[kSubBlockPairs], high[kSubBlockPairs];
        weights[strip][0].Widen(book, low);
        weights[strip][1].Widen(book, high);
#pragma unroll
        for (int i = 0; i < kSubBlockPairs; i += 2) {
          const uint32_t a[4] = {low[i], high[i], low[i + 1], high[i + 1]};
#pragma unroll
          for (int run = 0; run < kRuns; ++run)
            MmaBf16(sums[strip][run], a, x[run][i], x[run][i + 1]);
        }
      }
    }
  }

  template <int kRuns>
  __device__ HADAL_INLINE void Multiply(const PackedMatrix& matrix, int first_unit,
                                        const LaneInputs<kRuns>& inputs, const uint32_t* book,
                                        float (&sums)[kStrips][kRuns][4]) const {
    if (!HasSubBlocks(matrix.element))
      return Plain::Multiply(matrix, first_unit, inputs, book, sums);
    VisitSubBlocks(matrix.format, [&](auto format) {
      this->template MultiplyAs<decltype(format)::value>(first_unit, inputs, book, sums);
    });
  }
};

}  // namespace hadal::gpu
