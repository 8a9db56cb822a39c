// Turns 32 columns of a row into BF16, for the elements with sub-blocks.
//
// A code of 8 bits with a zero byte above it is a BF16 of the code times 2^-133, subnormal or not.
// So one multiply-add applies a scale to two codes, and takes their zero away or adds their
// minimum. The scale is rounded to BF16, and so is the result.
#pragma once

#include "backend/blocks/units.h"
#include "backend/gpu/gemm/elements.cuh"
#include "checkpoint/blocks/codebooks.h"

namespace hadal::gpu {

inline constexpr int kSubBlockPairs = blocks::kSubBlockCols / 2;

// Each source that includes this has a copy.
static __device__ const blocks::Codebooks kDeviceCodebooks = blocks::SpreadCodebooks();

__device__ inline const uint32_t* DeviceBook(int start) { return kDeviceCodebooks.entries + start; }

// The entries of a matrix's codebook, among all. Most have none.
struct BookRange {
  static BookRange Of(const PackedMatrix& matrix) {
    if (matrix.element != Element::kBlocks) return {};
    const blocks::Book book = blocks::TypeOf(matrix.format).book;
    return {blocks::BookStart(book), blocks::BookSize(book)};
  }

  // The whole block calls this, and must then commit and await the copies.
  __device__ void CopyTo(uint32_t* shared) const {
    for (int i = 4 * threadIdx.x; i < size; i += 4 * blockDim.x)
      CopyAsync16(shared + i, DeviceBook(start) + i);
  }

  int start = 0;
  int size = 0;
};

// A thread's Lanes (blocks/units.h).
struct ThreadLane {
  using Word = uint32_t;
  using Float = float;

  __device__ static float ToFloat(uint32_t word) { return static_cast<int32_t>(word); }
  __device__ static float FromBits(uint32_t word) { return __uint_as_float(word); }
  __device__ static float Half(uint32_t word) { return __half2float(__ushort_as_half(word)); }

  template <int kBytes>
  __device__ static uint32_t Load(const std::byte* address) {
    return *reinterpret_cast<const blocks::Field<kBytes>*>(address);
  }

  // Leaves the codes in the order of their nibbles: columns 0, 4, 1, 5 and then 2, 6, 3, 7.
  template <WeightFormat kFormat>
  __device__ static void Translate(uint32_t nibbles, uint32_t& first, uint32_t& second) {
    constexpr blocks::TableWords kTable = blocks::TableOf(kFormat);
    constexpr blocks::Table kName = blocks::TypeOf(kFormat).table;
    constexpr uint32_t kWords[4] = {kTable.words[0], kTable.words[1], kTable.words[2],
                                    kTable.words[3]};
    if constexpr (kName == blocks::Table::kIq1 || kName == blocks::Table::kIq2) {
      first = PickBytes(kWords[0], kWords[1], nibbles);
      second = PickBytes(kWords[0], kWords[1], nibbles >> 16);
    } else {
      const uint32_t low = nibbles & 0x77777777U;
      const uint32_t halves = (nibbles >> 1 & 0x44444444U) | 0x32103210U;
      first = PickBytes(PickBytes(kWords[0], kWords[1], low), PickBytes(kWords[2], kWords[3], low),
                        halves);
      second = PickBytes(PickBytes(kWords[0], kWords[1], low >> 16),
                         PickBytes(kWords[2], kWords[3], low >> 16), halves >> 16);
    }
  }

  template <blocks::Book kBook>
  __device__ void LookUp(uint32_t low, uint32_t high, uint32_t (&entries)[4]) const {
    constexpr bool kOneByte = blocks::BookSize(kBook) == 256;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      entries[i] = book[kOneByte ? PickBytes(low, 0, 0x4440 + i)
                                 : PickBytes(low, high, 0x40 + 0x11 * i) & 0xffff];
    }
  }

  const uint32_t* book;  // The format's own.
};

// A sub-block in registers.
template <WeightFormat kFormat>
struct SubBlockWeights {
  __device__ void Load(const std::byte* unit, int row, int index) {
    sub = blocks::LoadSubBlock<kFormat>(ThreadLane(), unit, row, index);
  }

  // For each pair of columns, calls use(pair, its codes as the halves of a word, prepare(scale)).
  template <typename Prepare, typename Use>
  __device__ void ForEachPair(const uint32_t* book, const Prepare& prepare, const Use& use) const {
    constexpr blocks::BlockType kType = blocks::TypeOf(kFormat);
    constexpr int kScales = kType.num_scales();
    constexpr bool kShuffled = kType.table != blocks::Table::kNone;
    const ThreadLane lane = {book};
    uint32_t codes[8];
    blocks::DecodeCodes<kFormat>(lane, sub, codes);
    const blocks::Scale<float> head = blocks::DecodeHead<kFormat>(lane, sub.head);
#pragma unroll
    for (int part = 0; part < kScales; ++part) {
      const auto scale = prepare(blocks::DecodeScale<kFormat>(lane, sub, head, part));
#pragma unroll
      for (int i = 0; i < kSubBlockPairs / kScales; ++i) {
        const int pair = part * kSubBlockPairs / kScales + i;
        use(pair,
            kShuffled ? PickBytes(codes[pair / 4 * 2 + pair % 2], 0, 0x4240 + pair / 2 % 2 * 0x0101)
                      : PickBytes(codes[pair / 2], 0, 0x4140 + pair % 2 * 0x0202),
            scale);
      }
    }
  }

  // The weights without kSubBlockSumFactor.
  __device__ void Widen(const uint32_t* book, uint32_t (&pairs)[kSubBlockPairs]) const {
    ForEachPair(
        book,
        [](blocks::Scale<float> given) {
          constexpr int kZero = blocks::TypeOf(kFormat).zero;
          const float scale = given.scale * 0x1p102F;
          const float minimum = given.minimum * 0x1p-31F;
          static_assert(kSubBlockSumFactor == 0x1p31F);
          const uint32_t factor = PackBf16(scale, scale);
          return uint2{factor, kZero == 0 ? PackBf16(minimum, minimum)
                                          : MultiplyBf16(factor, (kZero | 0x8000U) * 0x00010001U)};
        },
        [&](int pair, uint32_t codes, uint2 scale) {
          pairs[pair] = MultiplyAddBf16(codes, scale.x, scale.y);
        });
  }

  blocks::SubBlock<uint32_t> sub;
};

template <>
struct SubBlockWeights<WeightFormat::kFp8SmallBlock> {
  __device__ void Load(const std::byte* unit, int row, int index) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pieces[i] =
          *reinterpret_cast<const uint4*>(unit + PieceOffset(StoredRow(row), 2 * index + i));
    }
    scale = reinterpret_cast<const float*>(unit + kSmallScalesOffset)[index];
  }

  __device__ void Widen(const uint32_t* /*book*/, uint32_t (&pairs)[kSubBlockPairs]) const {
    const uint32_t factor = PackBf16(scale * 0x1p89F, scale * 0x1p89F);  // See WidenE4m3().
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4& piece = pieces[i / 4];
      const uint32_t word = i % 4 == 0   ? piece.x
                            : i % 4 == 1 ? piece.y
                            : i % 4 == 2 ? piece.z
                                         : piece.w;
      pairs[2 * i] = MultiplyAddBf16(WidenE4m3<0>(word), factor, 0);
      pairs[2 * i + 1] = MultiplyAddBf16(WidenE4m3<1>(word), factor, 0);
    }
  }

  uint4 pieces[2];
  float scale;
};

// blocks::Visit, for the formats that a GPU holds as kBlocks. The two of NVFP4 share a layout.
template <typename Visitor>
__device__ HADAL_INLINE void VisitBlocks(WeightFormat format, const Visitor& visit) {
  if (format > WeightFormat::kIq4Xs) return visit(blocks::FormatConstant<WeightFormat::kNvfp4>());
  blocks::Visit<blocks::kFirstFormat, WeightFormat::kIq4Xs>(format, visit);
}

template <typename Visitor>
__device__ HADAL_INLINE void VisitSubBlocks(WeightFormat format, const Visitor& visit) {
  if (format == WeightFormat::kFp8SmallBlock)
    return visit(blocks::FormatConstant<WeightFormat::kFp8SmallBlock>());
  VisitBlocks(format, visit);
}

}  // namespace hadal::gpu
