// What the shared-KV kernels have in common: the list of entries that a token reads, and how the
// entries are made and unpacked.
#pragma once

#include "backend/gpu/attention/entries.cuh"
#include "backend/gpu/attention/shared_kv.h"

namespace hadal::gpu {

// The rows' own entries are among the last kMaxDecodeRows of the list.
template <bool kMla>
class EntryList {
 public:
  __device__ EntryList(const SharedKvArgs& args, int row)
      : row_(row), slot_(args.rows.slots[row]), position_(args.rows.positions[row]) {
    offset_ = args.rows.offsets[row];
    size_ = num_paged_ = args.PagedEntries(position_);
    // A selection of every visible entry need not be read.
    selects_ = !args.selection.absent() && num_paged_ == args.selection.cols;
    if constexpr (!kMla) {
      const int first = position_ - offset_;
      const int end = args.sees_later_rows ? first + args.rows_per_sequence : position_ + 1;
      window_start_ = max(0, (args.sees_later_rows ? first : end) - args.window);
      size_ += end - window_start_;
    }
  }

  __device__ int size() const { return size_; }
  __device__ int slot() const { return slot_; }
  __device__ int position() const { return position_; }
  __device__ int offset() const { return offset_; }

  // Past the end this repeats the last entry, whose values are finite.
  __device__ const std::byte* Entry(const SharedKvArgs& args, int index) const {
    index = min(index, size_ - 1);
    if (kMla || index < num_paged_) {
      if (selects_) index = args.selection.Row<int32_t>(row_)[index];
      return PagedEntry(args.paged, args.rows.page_table.Row<int32_t>(slot_), index);
    }
    const int position = window_start_ + index - num_paged_;
    if (args.staged != nullptr && position >= position_ - offset_) {
      return args.staged + (row_ + position - position_) * EntryBytes(args.format, kLatentDim);
    }
    return RingEntry(args.recent, slot_, position);
  }

 private:
  int row_;
  int slot_;
  int position_;
  int offset_;
  int size_;
  int num_paged_;
  int window_start_ = 0;
  bool selects_;
};

// The address that `lane` holds.
__device__ inline const std::byte* ShuffleEntry(const std::byte* own, int lane) {
  const auto* entry = reinterpret_cast<const std::byte*>(
      __shfl_sync(kAllLanes, reinterpret_cast<unsigned long long>(own), lane));
  __builtin_assume(__isGlobal(entry));
  return entry;
}

__device__ inline uint32_t RotateBf16(uint32_t pair, Turn turn) {
  float2 values = UnpackBf16(pair);
  turn.Apply(values.x, values.y);
  return PackBf16(values.x, values.y);
}

// The turn that lane `pair` holds.
__device__ inline Turn ShuffleTurn(Turn own, int pair) {
  return {__shfl_sync(kAllLanes, own.cosine, pair), __shfl_sync(kAllLanes, own.sine, pair)};
}

__device__ inline void StoreLatent(const WaveVector& latent, uint32_t rope_pair, CacheFormat format,
                                   std::byte* entry) {
  if (format == CacheFormat::kBf16) {
    latent.Store(reinterpret_cast<Bf16*>(entry));
    reinterpret_cast<uint32_t*>(entry + kLatentDim * sizeof(Bf16))[LaneIndex()] = rope_pair;
    return;
  }
#pragma unroll
  for (int run = 0; run < WaveVector::kRuns; ++run) {
    const int column = WaveVector::Column(run);
    uint32_t scale_code;
    *reinterpret_cast<uint2*>(entry + column) = latent.Quantize<128>(run, scale_code);
    if (column % 128 == 0) {
      reinterpret_cast<uint32_t*>(entry + kLatentFp8Scales)[column / 128] = scale_code << 23;
    }
  }
  reinterpret_cast<uint32_t*>(entry + kLatentFp8Rope)[LaneIndex()] = rope_pair;
}

// One wave makes and stores the entry of `row`, as StoreFreshEntries describes.
template <bool kMla>
__device__ inline void StoreFreshEntry(const SharedKvArgs& args, int row, int slot, int position) {
  const Bf16* kv = args.fresh.kv.Row<Bf16>(row);
  WaveVector vector = WaveVector::Load(kv);
  const WaveVector gain = WaveVector::Load(args.fresh.norm.gain);
  uint32_t rope_pair = 0;
  std::byte* entry;
  if constexpr (kMla) {
    rope_pair = reinterpret_cast<const uint32_t*>(kv + kLatentDim)[LaneIndex()];
    entry = PagedEntry(args.paged, args.rows.page_table.Row<int32_t>(slot), position);
  } else {
    entry = args.staged != nullptr ? args.staged + row * EntryBytes(args.format, kLatentDim)
                                   : RingEntry(args.recent, slot, position);
  }
  const Turn turn = TurnOf(args.rope, position, LaneIndex());
  vector.Normalize(args.fresh.norm.eps);
  vector.Multiply(gain);
  if constexpr (kMla) {
    StoreLatent(vector, RotateBf16(rope_pair, turn), args.format, entry);
  } else {
    vector.RotateTail(turn);
    StoreEntry(vector, args.format, entry);
  }
}

// The E8M0 code of the scale of a packed entry's `column`.
template <bool kMla>
__device__ inline uint32_t LoadScaleCode(const std::byte* entry, int column) {
  if constexpr (kMla) {
    return reinterpret_cast<const uint32_t*>(entry + kLatentFp8Scales)[column / 128] >> 23;
  } else {
    return static_cast<uint32_t>(entry[kEntryFp8Scales + column / 64]);
  }
}

// Eight E4M3 values times their scale, as BF16. Exact for scales up to 2^7, which is for values
// up to 57,344; entries are normalised.
__device__ inline uint4 Dequantize8(uint2 bytes, uint32_t scale_code) {
  const uint32_t factor = (scale_code + 120) * 0x00800080U;
  return {MultiplyBf16(WidenE4m3<0>(bytes.x), factor), MultiplyBf16(WidenE4m3<1>(bytes.x), factor),
          MultiplyBf16(WidenE4m3<0>(bytes.y), factor), MultiplyBf16(WidenE4m3<1>(bytes.y), factor)};
}

// Sixteen bytes at an 8-byte boundary.
__device__ inline uint4 LoadHalves(const std::byte* source) {
  const uint2 low = reinterpret_cast<const uint2*>(source)[0];
  const uint2 high = reinterpret_cast<const uint2*>(source)[1];
  return {low.x, low.y, high.x, high.y};
}

}  // namespace hadal::gpu
