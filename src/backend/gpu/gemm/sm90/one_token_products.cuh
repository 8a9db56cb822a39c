// One warp's product of a slice of weights and a converted input, both in shared memory.
//
// With one token, seven of a matrix instruction's eight columns are free. Here lane 4g + t takes
// sub-block t of two rows. Columns 2t and 2t + 1 hold the input only where that lane's weights meet
// it, and zeros elsewhere, so each lane gets back its own sums. Scales are then applied once to a
// sum, and not to each weight. Block formats stay integers, and the two columns are the input's
// high and low bytes. For floats they are the two halves of the sub-block.
#pragma once

#include "backend/gpu/gemm/sm90/one_token_input.cuh"

namespace hadal::gpu::sm90::one_token {

// d += a * b for 16 x 32 unsigned and 32 x 8 signed bytes, which lie as MmaBf16's operands do with
// two in place of each value.
__device__ inline void MmaBytes(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

struct SliceInShared {
  const std::byte* weights;
  const std::byte* input;
  int units;
  float block_scales[2];  // E4M3
};

__device__ inline int LaneSubBlock() { return LaneIndex() % 4; }
__device__ inline int LaneColumn() { return LaneIndex() / 4 % 2; }
__device__ inline bool BringsInput() { return LaneIndex() / 8 == LaneSubBlock(); }

// A lane's part of the input for one unit. It stays zero in lanes that bring none.
struct LaneInput {
  __device__ void Load(const std::byte* record) {
    const auto* source = reinterpret_cast<const uint4*>(record + LaneSubBlock() * kSubBlockBytes +
                                                        LaneColumn() * kSubBlockBytes / 2);
    if (BringsInput()) pieces[0] = source[0], pieces[1] = source[1];
    header = reinterpret_cast<const SubBlockHeader*>(record + kHeadersOffset)[LaneSubBlock()];
  }
  __device__ uint2 Step(int step) const {
    const uint4& piece = pieces[step / 2];
    return step % 2 == 0 ? uint2{piece.x, piece.y} : uint2{piece.z, piece.w};
  }

  uint4 pieces[2] = {};
  SubBlockHeader header;
};

__device__ inline void LoadWords(const std::byte* source, uint32_t* words) {
  const uint4 piece = *reinterpret_cast<const uint4*>(source);
  words[0] = piece.x, words[1] = piece.y, words[2] = piece.z, words[3] = piece.w;
}

// These return the lane's part of the sums of stored rows g and g + 8.

template <Element kElement>
__device__ HADAL_INLINE float2 MultiplyNarrowFloats(const SliceInShared& slice) {
  constexpr bool kE2m1 = kElement == Element::kE2m1;
  constexpr int kBytes = kElement == Element::kE4m3Small ? kSmallUnitBytes : UnitBytes(kElement);
  float2 sums = {};
  LaneInput x;
#pragma unroll 2
  for (int index = 0; index < slice.units; ++index) {
    const std::byte* unit = slice.weights + index * kBytes;
    x.Load(slice.input + index * kRecordBytes);
    uint32_t pairs[2][kSubBlockPairs];
    float scales[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      uint32_t words[8];
      if constexpr (kE2m1) {
        const int piece = row * kWarpSize + LaneIndex();
        LoadWords(unit + 16 * piece, words);
#pragma unroll
        for (int i = 0; i < 4; ++i) PlaceE2m1(words[i], pairs[row] + 4 * i);
        scales[row] = __uint_as_float(static_cast<uint32_t>(unit[kE2m1ScalesOffset + piece]) << 23);
      } else {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          LoadWords(unit + PieceOffset(8 * row + LaneIndex() / 4, 2 * LaneSubBlock() + i),
                    words + 4 * i);
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          pairs[row][2 * i] = E4m3ToF16<0>(words[i]);
          pairs[row][2 * i + 1] = E4m3ToF16<1>(words[i]);
        }
        scales[row] =
            kElement == Element::kE4m3Small
                ? reinterpret_cast<const float*>(unit + kSmallScalesOffset)[LaneSubBlock()]
            : index == 0 ? slice.block_scales[0]
                         : slice.block_scales[1];
      }
    }
    float halves[2][4] = {};
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const int pair = step % 2 * 8 + step / 2 * 2;
      const uint32_t a[4] = {pairs[0][pair], pairs[1][pair], pairs[0][pair + 1],
                             pairs[1][pair + 1]};
      const uint2 b = x.Step(step / 2);
      if constexpr (kE2m1) {
        MmaBf16(halves[step % 2], a, b.x, b.y);
      } else {
        MmaF16(halves[step % 2], a, b.x, b.y);
      }
    }
    sums.x += (halves[0][0] + halves[1][1]) * scales[0] * x.header.scale;
    sums.y += (halves[0][2] + halves[1][3]) * scales[1] * x.header.scale;
  }
  constexpr float kFactor = kE2m1 ? kE2m1SumFactor : 1;
  return {sums.x * kFactor, sums.y * kFactor};
}

// A unit is half a record, so a lane has half a sub-block.
template <bool kF16>
__device__ HADAL_INLINE float2 MultiplyWideFloats(const SliceInShared& slice) {
  float2 sums = {};
  uint4 x = {};
#pragma unroll 1
  for (int index = 0; index < slice.units; ++index) {
    const std::byte* unit = slice.weights + index * UnitBytes(Element::kBf16);
    if (BringsInput()) {
      x = reinterpret_cast<const uint4*>(
          slice.input)[8 * index + 2 * LaneSubBlock() + LaneColumn()];
    }
    const auto* headers = reinterpret_cast<const SubBlockHeader*>(slice.input + kHeadersOffset);
    const float scale = headers[2 * index + LaneSubBlock() / 2].scale;
    float halves[2][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[2][4];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        LoadWords(unit + PieceOffset(8 * row + LaneIndex() / 4, 2 * LaneSubBlock() + half),
                  pairs[row]);
      }
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const uint32_t a[4] = {pairs[0][i], pairs[1][i], pairs[0][i + 1], pairs[1][i + 1]};
        const uint2 b = i == 0 ? uint2{x.x, x.y} : uint2{x.z, x.w};
        if constexpr (kF16) {
          MmaF16(halves[half], a, b.x, b.y);
        } else {
          MmaBf16(halves[half], a, b.x, b.y);
        }
      }
    }
    sums.x += (halves[0][0] + halves[1][1]) * scale;
    sums.y += (halves[0][2] + halves[1][3]) * scale;
  }
  return sums;
}

// Its rows are logical ones.
template <WeightFormat kFormat>
__device__ HADAL_INLINE float2 MultiplyBlocks(const SliceInShared& slice, const uint32_t* book) {
  constexpr blocks::BlockType kType = blocks::TypeOf(kFormat);
  constexpr int kScales = kType.num_scales();
  constexpr int kBytes = blocks::LayoutOf(kFormat).bytes;
  const ThreadLane lane = {book};
  // Half of the lanes take their rows in the other order, which keeps them in other banks.
  const bool swaps = LaneSubBlock() >= 2;
  const int first_row = LaneIndex() / 4 + (swaps ? 8 : 0);
  float sums[2] = {};
  LaneInput x;
#pragma unroll 1
  for (int index = 0; index < slice.units; ++index) {
    x.Load(slice.input + index * kRecordBytes);
    blocks::SubBlock<uint32_t> subs[2];
    uint32_t codes[2][8];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      subs[row] = blocks::LoadSubBlock<kFormat>(lane, slice.weights + index * kBytes,
                                                first_row ^ 8 * row, LaneSubBlock());
      blocks::DecodeCodes<kFormat>(lane, subs[row], codes[row]);
    }
    float unscaled[2] = {};
#pragma unroll
    for (int part = 0; part < kScales; ++part) {
      const int total = kScales == 2 ? x.header.sums[part] : x.header.sums[0] + x.header.sums[1];
      int d[4] = {};
#pragma unroll
      for (int step = part * 4 / kScales; step < (part + 1) * 4 / kScales; ++step) {
        const uint32_t a[4] = {codes[0][2 * step], codes[1][2 * step], codes[0][2 * step + 1],
                               codes[1][2 * step + 1]};
        MmaBytes(d, a, x.Step(step).x, x.Step(step).y);
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const blocks::Scale<float> scale = blocks::DecodeScale<kFormat>(
            lane, subs[row], blocks::DecodeHead<kFormat>(lane, subs[row].head), part);
        const int dot = 256 * d[2 * row] + d[2 * row + 1] - kType.zero * total;
        unscaled[row] += scale.scale * static_cast<float>(dot);
        if constexpr (kType.has_minimums())
          unscaled[row] += scale.minimum * static_cast<float>(total);
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) sums[row] += unscaled[row] * x.header.scale;
  }
  return swaps ? float2{sums[1], sums[0]} : float2{sums[0], sums[1]};
}

// Writes the sums of the slice's 16 logical rows.
__device__ HADAL_INLINE void MultiplySlice(const Job& job, const SliceInShared& slice,
                                           const std::byte* shared, float* out) {
  const Element element = job.gemm.weight.element;
  float2 sums = {};
  if (element == Element::kE4m3) {
    sums = MultiplyNarrowFloats<Element::kE4m3>(slice);
  } else if (element == Element::kE2m1) {
    sums = MultiplyNarrowFloats<Element::kE2m1>(slice);
  } else if (element == Element::kE4m3Small) {
    sums = MultiplyNarrowFloats<Element::kE4m3Small>(slice);
  } else if (element == Element::kBf16) {
    sums = MultiplyWideFloats<false>(slice);
  } else if (element == Element::kF16) {
    sums = MultiplyWideFloats<true>(slice);
  } else {
    VisitBlocks(job.gemm.weight.format, [&](auto format) {
      sums = MultiplyBlocks<decltype(format)::value>(
          slice, reinterpret_cast<const uint32_t*>(shared + job.book_offset));
    });
  }
  // Odd lanes go on with the second row.
  const bool odd = LaneIndex() % 2 == 1;
  float sum = (odd ? sums.y : sums.x) + __shfl_xor_sync(kAllLanes, odd ? sums.x : sums.y, 1);
  sum += __shfl_xor_sync(kAllLanes, sum, 2);
  const int row = LaneIndex() / 4 + (odd ? 8 : 0);
  if (LaneSubBlock() < 2) out[element == Element::kBlocks ? row : LogicalRow(row)] = sum;
}

}  // namespace hadal::gpu::sm90::one_token
