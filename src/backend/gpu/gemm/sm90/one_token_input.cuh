// A block's input in shared memory.
//
// A record holds 128 columns: four sub-blocks of 64 bytes, and then a header for each. A sub-block
// has its own scale, so that narrow numbers lose nothing that matters:
//   kBf16, kF16      32 values, times a power of two
//   kBytes           the high bytes of 32 integers of 16 bits, then their low bytes, all signed
//   kShuffledBytes   the same, in the order of ThreadLane::Translate
#pragma once

#include "backend/gpu/gemm/sm90/one_token_plan.cuh"

namespace hadal::gpu::sm90::one_token {

struct alignas(16) SubBlockHeader {
  float scale;
  int sums[2];  // Of the integers of each half.
};

inline constexpr int kRecordCols = blocks::kUnitCols;
inline constexpr int kRecordPieces = kRecordCols / 8;
inline constexpr int kSubBlockBytes = 2 * blocks::kSubBlockCols;
inline constexpr int kHeadersOffset = 2 * kRecordCols;
inline constexpr int kRecordBytes =
    kHeadersOffset + blocks::kUnitSubBlocks * sizeof(SubBlockHeader);

HADAL_HOST_DEVICE constexpr int VectorBytes(int cols) {
  return CeilDiv(cols, kRecordCols) * kRecordBytes;
}

// An input's pieces of eight columns take whole warps.
HADAL_HOST_DEVICE constexpr int InputThreads(int vectors, int cols) {
  return RoundUp(vectors * CeilDiv(cols, kRecordCols) * kRecordPieces, kWarpSize);
}

// Eight columns of one of the block's vectors, which one thread converts.
class InputPiece {
 public:
  InputPiece() = default;

  // `number` counts through all inputs. Reads only the plan.
  __device__ InputPiece(const Plan& plan, int number) {
#pragma unroll 1
    for (int i = 0; i < plan.num_inputs && number >= 0; ++i) {
      const Input& input = plan.inputs[i];
      const Share vectors =
          input.stride == 0 ? Share{0, 1} : plan.jobs[input.job].ExpertsOf(blockIdx.x, gridDim.x);
      const int threads = InputThreads(vectors.count, input.cols);
      if (number < threads) {
        const int vector = input.vector_pieces.Quotient(number);
        const int col = 8 * (number - vector * input.vector_pieces.value);
        input_ = i;
        index_ = vector < vectors.count ? number : -1;
        if (index_ >= 0 && col < input.cols)
          source_ = input.x + (vectors.first + vector) * input.stride + col;
      }
      number -= threads;
    }
  }

  // The same in all lanes.
  __device__ bool absent() const { return input_ < 0; }

  __device__ void Load() {
    if (source_ != nullptr) words_ = LoadInOrder(source_);
  }

  // The whole warp calls this. Four lanes have a sub-block.
  __device__ void Store(const Plan& plan, std::byte* shared) const {
    const Input& input = plan.inputs[input_];
    const bool present = index_ >= 0;
    const uint32_t index = index_;
    float values[8];
    Unpack8(reinterpret_cast<const uint4&>(words_), values);
    constexpr uint32_t kLeastBits = (127 - 60) << 23;
    uint32_t largest = kLeastBits;  // As bits, so that what is no number stays so.
#pragma unroll
    for (const float value : values) largest = max(largest, __float_as_uint(value) & 0x7fffffffU);
    largest = WarpMax<4>(largest);
    const int quarter = index % 4;
    const int piece_offset = index / kRecordPieces * kRecordBytes + index % kRecordPieces * 16;
    const int header_offset =
        index / kRecordPieces * kRecordBytes + kHeadersOffset + index % kRecordPieces / 4 * 16;
    const auto store_header = [&](int offset, SubBlockHeader header) {
      if (quarter == 0)
        *reinterpret_cast<SubBlockHeader*>(shared + offset + header_offset) = header;
    };
#pragma unroll
    for (const Layout layout : {Layout::kBf16, Layout::kF16}) {
      const int offset = input.offsets[static_cast<int>(layout)];
      if (offset == 0 || !present) continue;
      // E2M1's weights are 2^126 times too small, and F16 must stay below 2^16.
      const uint32_t top = (layout == Layout::kBf16 ? 60 : 14) << 23;
      const uint32_t scale_bits = (largest & 0x7f800000U) - top;
      const float inverse = __uint_as_float((254U << 23) - scale_bits);
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = {values[2 * i] * inverse, values[2 * i + 1] * inverse};
        const __half2 halves = __floats2half2_rn(pair.x, pair.y);
        pairs[i] = layout == Layout::kBf16 ? PackBf16(pair.x, pair.y)
                                           : reinterpret_cast<const uint32_t&>(halves);
      }
      *reinterpret_cast<uint4*>(shared + offset + piece_offset) = {pairs[0], pairs[1], pairs[2],
                                                                   pairs[3]};
      store_header(offset, {.scale = __uint_as_float(scale_bits)});
    }

    const int plain = input.offsets[static_cast<int>(Layout::kBytes)];
    const int shuffled = input.offsets[static_cast<int>(Layout::kShuffledBytes)];
    if (plain == 0 && shuffled == 0) return;
    constexpr float kLargestInteger = 127 * 256;
    // The sum's low 16 bits are the integer and 128, so its second byte is the high one, and its
    // first is the low one with the top bit inverted.
    constexpr float kRounder = 0x1.8p23F + 128;
    const float inverse = kLargestInteger * FastReciprocal(__uint_as_float(largest));
    uint32_t words[8];
    uint32_t sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      words[i] = __float_as_uint(values[i] * inverse + kRounder);
      sum += words[i] - __float_as_uint(kRounder);
    }
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    const SubBlockHeader header = {
        __uint_as_float(largest) / kLargestInteger,
        {static_cast<int>(sum), static_cast<int>(__shfl_xor_sync(kAllLanes, sum, 2))}};
#pragma unroll
    for (const bool shuffles : {false, true}) {
      const int offset = shuffles ? shuffled : plain;
      if (offset == 0 || !present) continue;
      uint32_t pairs[4];  // Two low bytes, then two high ones.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = shuffles ? PickBytes(words[i], words[i + 4], 0x5140)
                            : PickBytes(words[2 * i], words[2 * i + 1], 0x5140);
      }
      auto* high = reinterpret_cast<uint2*>(shared + offset + piece_offset - quarter * 8);
      high[0] = {PickBytes(pairs[0], pairs[1], 0x7632), PickBytes(pairs[2], pairs[3], 0x7632)};
      high[4] = {PickBytes(pairs[0], pairs[1], 0x5410) ^ 0x80808080U,
                 PickBytes(pairs[2], pairs[3], 0x5410) ^ 0x80808080U};
      store_header(offset, header);
    }
  }

 private:
  const Bf16* source_ = nullptr;  // Null past the last column.
  int4 words_ = {};
  int input_ = -1;
  int index_ = -1;  // Among the pieces of its input.
};

}  // namespace hadal::gpu::sm90::one_token
