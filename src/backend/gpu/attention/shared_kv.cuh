// What the shared-KV kernels have in common: the list of entries that a token reads, and how the
// entries are made and unpacked.
#pragma once

#include "backend/gpu/attention/entries.cuh"
#include "backend/gpu/attention/shared_kv.h"
#include "backend/gpu/core/batch_rows.cuh"
#include "base/error.h"

namespace hadal::gpu {

// The kinds of entry that the kernels are compiled for. In the mixed one, V4.1's, the window is in
// kFormat and the pages are in kEntryFp4. The address of a paged entry is then made odd.
template <bool kIsMla, bool kIsPacked, bool kIsMixed = false>
struct EntryKind {
  static constexpr bool kMla = kIsMla;
  static constexpr bool kPacked = kIsPacked;
  static constexpr bool kMixed = kIsMixed;
  static constexpr int kDim = kLatentDim + (kMla ? kRopeDim : 0);
  static constexpr CacheFormat kFormat = !kPacked ? CacheFormat::kBf16
                                         : kMla   ? CacheFormat::kLatentFp8
                                         : kMixed ? CacheFormat::kWindowFp8
                                                  : CacheFormat::kEntryFp8;
  static constexpr int kBytes = EntryBytes(kFormat, kDim);
  static constexpr int kPagedBytes = kMixed ? EntryBytes(CacheFormat::kEntryFp4, kDim) : kBytes;

  __device__ static bool IsFp4(const std::byte* entry) {
    return kMixed && reinterpret_cast<uintptr_t>(entry) % 2 == 1;
  }
  __device__ static std::byte* AtPlace(const SharedKvArgs& args, int64_t place) {
    return static_cast<std::byte*>(args.paged.data) + place * kPagedBytes + (kMixed ? 1 : 0);
  }
  __device__ static std::byte* Paged(const SharedKvArgs& args, int slot, int index) {
    return AtPlace(args, PagedPlace(args.paged, args.rows.page_table.Row<int32_t>(slot), index));
  }
  __device__ static std::byte* Recent(const SharedKvArgs& args, int slot, int position) {
    return static_cast<std::byte*>(args.recent.data) +
           RingPlace(args.recent, slot, position) * kBytes;
  }
  __device__ static std::byte* Staged(const SharedKvArgs& args, int row) {
    return args.staged + int64_t{row} * kBytes;
  }
};

using MixedKind = EntryKind<false, true, true>;

// Calls `launch` with the EntryKind of `args`.
template <typename Launch>
void WithEntryKind(const SharedKvArgs& args, Launch launch) {
  if (args.format == CacheFormat::kWindowFp8) return launch(MixedKind());
  const bool packed =
      args.format == CacheFormat::kLatentFp8 || args.format == CacheFormat::kEntryFp8;
  HADAL_CHECK(packed || args.format == CacheFormat::kBf16, "the GPU's caches are BF16 or FP8");
  if (args.is_mla()) {
    packed ? launch(EntryKind<true, true>()) : launch(EntryKind<true, false>());
  } else {
    packed ? launch(EntryKind<false, true>()) : launch(EntryKind<false, false>());
  }
}

// The rows' own entries are among the last kMaxDecodeRows of the list.
template <typename Kind>
class EntryList {
 public:
  __device__ EntryList(const SharedKvArgs& args, int row)
      : row_(row),
        slot_(LoadBatchValue(args.rows.slots + row)),
        position_(LoadBatchValue(args.rows.positions + row)),
        offset_(LoadBatchValue(args.rows.offsets + row)) {
    size_ = num_paged_ = args.PagedEntries(position_);
    // A selection of every visible entry need not be read.
    selects_ = num_paged_ > 0 && num_paged_ < args.paged.VisibleEntries(position_);
    if constexpr (!Kind::kMla) {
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

  // Whether Entry() needs the selection, and so must follow AwaitInputs().
  __device__ bool IsSelected(int index) const { return selects_ && IsPaged(index); }

  // Whether the list ends with the row's own entry, after some others.
  __device__ bool EndsWithOwn() const { return size_ > 1 && !(Kind::kMla && selects_); }
  __device__ void DropLast() { --size_; }

  // Finding an entry takes two loads, one after the other. These steps let other work pass between.
  struct Lookup {
    int index;
    int paged_index;
    int page;
  };
  // Past the end this repeats the last entry, whose values are finite.
  __device__ Lookup Select(const SharedKvArgs& args, int index) const {
    index = min(index, size_ - 1);
    return {index, IsSelected(index) ? args.selection.Row<int32_t>(row_)[index] : index, 0};
  }
  __device__ Lookup FindPage(const SharedKvArgs& args, Lookup lookup) const {
    if (!IsPaged(lookup.index)) return lookup;
    lookup.page = lookup.paged_index >> PageShift(args.paged);
    if (!args.unpacked) lookup.page = args.rows.page_table.Row<int32_t>(slot_)[lookup.page];
    return lookup;
  }
  __device__ const std::byte* Entry(const SharedKvArgs& args, int index) const {
    return Entry(args, FindPage(args, Select(args, index)));
  }
  __device__ const std::byte* Entry(const SharedKvArgs& args, const Lookup& lookup) const {
    const int index = lookup.index;
    if (IsPaged(index)) {
      return Kind::AtPlace(args, PlaceOnPage(args.paged, lookup.page, lookup.paged_index));
    }
    const int position = window_start_ + index - num_paged_;
    if (args.staged != nullptr && (args.unpacked || position >= position_ - offset_)) {
      return Kind::Staged(args, row_ + position - position_);
    }
    return Kind::Recent(args, slot_, position);
  }

 private:
  __device__ bool IsPaged(int index) const { return Kind::kMla || index < num_paged_; }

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
  // The conversions tell the compiler that loads from it are global.
  const size_t address = __shfl_sync(kAllLanes, __cvta_generic_to_global(own), lane);
  return static_cast<const std::byte*>(__cvta_global_to_generic(address));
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

__device__ inline void StoreLatent(const WarpVector& latent, uint32_t rope_pair, CacheFormat format,
                                   std::byte* entry) {
  if (format == CacheFormat::kBf16) {
    latent.Store(reinterpret_cast<Bf16*>(entry));
    reinterpret_cast<uint32_t*>(entry + kLatentDim * sizeof(Bf16))[LaneIndex()] = rope_pair;
    return;
  }
#pragma unroll
  for (int run = 0; run < WarpVector::kRuns; ++run) {
    const int column = WarpVector::Column(run);
    uint32_t scale_code;
    *reinterpret_cast<uint2*>(entry + column) = QuantizeRun<128>(latent.values[run], scale_code);
    if (column % 128 == 0) {
      reinterpret_cast<uint32_t*>(entry + kLatentFp8Scales)[column / 128] = scale_code << 23;
    }
  }
  reinterpret_cast<uint32_t*>(entry + kLatentFp8Rope)[LaneIndex()] = rope_pair;
}

// One warp makes and stores the entry of a row, as StoreFreshEntries describes.
template <typename Kind>
class FreshEntry {
 public:
  // This half may come before AwaitInputs(). The turns wait in `turns`, kWarpSize of them in shared
  // memory: the assembler would put off computing a value that stayed in a register.
  __device__ void Locate(const SharedKvArgs& args, int row, int slot, int position, Turn* turns) {
    kv_ = args.fresh.kv.Row<Bf16>(row);
    gain_ = WarpVector::Load(args.fresh.norm.gain);
    entry_ = Kind::kMla               ? Kind::Paged(args, slot, position)
             : args.staged != nullptr ? Kind::Staged(args, row)
                                      : Kind::Recent(args, slot, position);
    turn_ = turns + LaneIndex();
    *turn_ = TurnOf(args.rope, position, LaneIndex());
  }

  __device__ std::byte* entry() const { return entry_; }

  __device__ void Store(const SharedKvArgs& args) const { Store(args, entry_); }
  __device__ void Store(const SharedKvArgs& args, std::byte* entry) const {
    WarpVector vector = WarpVector::Load(kv_);
    const uint32_t rope_pair =
        Kind::kMla ? reinterpret_cast<const uint32_t*>(kv_ + kLatentDim)[LaneIndex()] : 0;
    vector.Normalize(args.fresh.norm.eps);
    vector.Multiply(gain_);
    if constexpr (Kind::kMla) {
      StoreLatent(vector, RotateBf16(rope_pair, *turn_), Kind::kFormat, entry);
    } else {
      vector.RotateTail(*turn_);
      Kind::kMixed ? StoreWindowFp8(vector, entry) : StoreEntry(vector, Kind::kFormat, entry);
    }
  }

 private:
  const Bf16* kv_;
  std::byte* entry_;
  WarpVector gain_;
  Turn* turn_;
};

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

// A MixedKind's entry, in runs of eight values. Columns count from the entry's start.
struct MixedRuns {
  __device__ static uint2 Load(const std::byte* entry, int column) {
    if (!MixedKind::IsFp4(entry)) return *reinterpret_cast<const uint2*>(entry + column);
    return {*reinterpret_cast<const uint32_t*>(entry - 1 + column / 2), 0};
  }

  // All those of the 64 columns that `column` is among.
  __device__ static uint32_t LoadScales(const std::byte* entry, int column) {
    if (MixedKind::IsFp4(entry)) {
      return reinterpret_cast<const uint32_t*>(entry - 1 + kEntryFp4Scales)[column / 64];
    }
    return reinterpret_cast<const uint16_t*>(entry + kWindowFp8Scales)[column / 64];
  }

  // As BF16, which holds each product exactly.
  __device__ static uint4 Widen(uint2 bytes, uint32_t scales, bool is_fp4, int column) {
    if (!is_fp4) return Dequantize8(bytes, scales >> column % 64 / 32 * 8 & 0xff);
    constexpr uint32_t kE2m1Correction = 0x7e807e80U;  // 2^126, twice.
    const uint32_t code = scales >> column % 64 / 16 * 8 & 0xff;
    const uint32_t scale = MultiplyBf16(WidenE4m3<0>(code * 0x0101U), kE4m3Correction);
    const auto pair = [&](int i) {
      const uint32_t nibbles = __byte_perm(bytes.x, bytes.x >> 4, 0x0400 + 0x0101 * i);
      const uint32_t tiny = (nibbles << 12 & 0x80008000U) | (nibbles << 6 & 0x01c001c0U);
      return MultiplyBf16(MultiplyBf16(tiny, kE2m1Correction), scale);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

// Eight values of an entry, as BF16.
template <typename Kind>
__device__ inline uint4 LoadEntryRun(const std::byte* entry, int column) {
  constexpr int kQuantized = Kind::kDim - kRopeDim;
  if (!Kind::kPacked) return *reinterpret_cast<const uint4*>(entry + 2 * column);
  if (Kind::kMixed) {
    return MixedRuns::Widen(MixedRuns::Load(entry, column), MixedRuns::LoadScales(entry, column),
                            Kind::IsFp4(entry), column);
  }
  if (column >= kQuantized) {
    return LoadHalves(entry + (Kind::kMla ? kLatentFp8Rope : kEntryFp8Rope) +
                      2 * (column - kQuantized));
  }
  return Dequantize8(*reinterpret_cast<const uint2*>(entry + column),
                     LoadScaleCode<Kind::kMla>(entry, column));
}

}  // namespace hadal::gpu
