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

// The block's vectors of one input, as pieces of eight columns.
class InputPieces {
 public:
  __device__ InputPieces(const Plan& plan, const Input& input)
      : input_(input), vector_pieces_(CeilDiv(input.cols, kRecordCols) * kRecordPieces) {
    if (input.stride == 0) return;
    const Job& job = plan.jobs[input.job];
    const Share share = job.ShareOf(blockIdx.x, gridDim.x);
    first_ = job.strips.Quotient(share.first);
    count_ = share.count == 0 ? 0 : job.strips.Quotient(share.first + share.count - 1) + 1 - first_;
  }

  // Each thread's pieces go where it will convert them.
  __device__ void StartCopies(std::byte* shared) const {
    std::byte* target = shared + input_.raw_offset;
    const int cols = input_.cols;
#pragma unroll 1
    for (int vector = 0; vector < count_; ++vector) {
      const Bf16* x = input_.x + (first_ + vector) * input_.stride;
#pragma unroll 1
      for (int piece = threadIdx.x; piece < vector_pieces_; piece += blockDim.x) {
        const bool inside = 8 * piece < cols;
        CopyAsync16(target + Offset(vector * vector_pieces_ + piece), x + (inside ? 8 * piece : 0),
                    inside);
      }
    }
  }

  __device__ void Convert(std::byte* shared) const {
#pragma unroll 1
    for (int vector = 0; vector < count_; ++vector) {
#pragma unroll 1
      for (int first = WarpIndex() * kWarpSize; first < vector_pieces_; first += blockDim.x) {
        const int piece = first + LaneIndex();
        const bool present = piece < vector_pieces_;
        const int index = vector * vector_pieces_ + piece;
        float values[8] = {};
        if (present) {
          Load8(reinterpret_cast<const Bf16*>(shared + input_.raw_offset + Offset(index)), values);
        }
        Store(values, present, index, shared);
      }
    }
  }

 private:
  __device__ static int Offset(int index) {
    return index / kRecordPieces * kRecordBytes + index % kRecordPieces * 16;
  }

  // The whole warp calls this. Four lanes have a sub-block.
  __device__ void Store(const float (&values)[8], bool present, int index,
                        std::byte* shared) const {
    constexpr uint32_t kLeastBits = (127 - 60) << 23;
    uint32_t largest = kLeastBits;  // As bits, so that what is no number stays so.
#pragma unroll
    for (const float value : values) largest = max(largest, __float_as_uint(value) & 0x7fffffffU);
    largest = WarpMax<4>(largest);
    __syncwarp();  // The others have read what is overwritten.
    const int quarter = index % 4;
    const int piece_offset = Offset(index);
    const int header_offset =
        index / kRecordPieces * kRecordBytes + kHeadersOffset + index % kRecordPieces / 4 * 16;
    const auto store_header = [&](int offset, SubBlockHeader header) {
      if (quarter == 0)
        *reinterpret_cast<SubBlockHeader*>(shared + offset + header_offset) = header;
    };
#pragma unroll
    for (const Layout layout : {Layout::kBf16, Layout::kF16}) {
      const int offset = input_.offsets[static_cast<int>(layout)];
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

    const int plain = input_.offsets[static_cast<int>(Layout::kBytes)];
    const int shuffled = input_.offsets[static_cast<int>(Layout::kShuffledBytes)];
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

  const Input& input_;
  int vector_pieces_;
  int first_ = 0;
  int count_ = 1;
};

}  // namespace hadal::gpu::sm90::one_token
