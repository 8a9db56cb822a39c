// The producer warpgroup of the wide shared-KV kernel: it gathers entries into tiles of BF16.
//
// A warp takes 16 entries of a tile, four at a time, and eight lanes fill a panel's row.
#pragma once

#include <type_traits>

#include "backend/gpu/attention/shared_kv.cuh"
#include "backend/gpu/attention/sm90/tiles.cuh"

namespace hadal::gpu::sm90 {

inline constexpr int kTileEntries = 64;

// The rotary part is the last panel in both families.
template <typename Kind>
inline constexpr int kEntryPanels = Kind::kDim / kPanelDim;

template <typename Kind>
using EntryTile = Panel<kTileEntries>[kEntryPanels<Kind>];

// Each consumer multiplies by half of a tile's columns, and the halves are filled and freed apart.
// MLA's rotary panel, which is no value, goes with the first.
inline constexpr int kHalfDim = kLatentDim / kConsumers;
inline constexpr int kHalfPanels = kHalfDim / kPanelDim;

__device__ constexpr int HalfOf(int panel) { return panel / kHalfPanels % kConsumers; }

inline constexpr int kGatherPasses = 4;

__device__ inline int GatherRun() { return LaneIndex() % 8; }
__device__ inline int GatherRow(int pass) { return FirstWarpRow() + 4 * pass + LaneIndex() / 8; }

// Lane i brings the address of the warp's entry i.
__device__ inline const std::byte* GatherSource(const std::byte* own, int pass) {
  return ShuffleEntry(own, 4 * pass + LaneIndex() / 8);
}

template <typename Kind>
__device__ inline void PrefetchEntry(const std::byte* entry) {
  if (Kind::IsFp4(entry)) return PrefetchBulk(entry - 1, Kind::kPagedBytes);
  PrefetchBulk(entry + reinterpret_cast<uintptr_t>(entry) % 16, Kind::kBytes / 16 * 16);
}

// How a launch meets its entries.
enum class Reuse {
  kNone,    // In order, and each by one block.
  kLikely,  // In order, or where L2 still has them.
  kRare,    // Scattered over memory.
};

// For entries that lie side by side, a whole tile at a time. The producer's first thread brings the
// place of the first.
template <typename Kind>
__device__ inline void FillInBoxes(EntryTile<Kind>& tile, int half, const CUtensorMap& entries,
                                   int place, uint64_t policy, Barrier& full) {
  if (threadIdx.x != 0) return full.Arrive();
  int bytes = 0;
#pragma unroll
  for (int panel = 0; panel < kEntryPanels<Kind>; ++panel)
    bytes += HalfOf(panel) == half ? sizeof(tile[0]) : 0;
  full.ArriveExpecting(bytes);
#pragma unroll
  for (int panel = 0; panel < kEntryPanels<Kind>; ++panel) {
    if (HalfOf(panel) == half)
      CopyBoxWith(policy, tile + panel, entries, place, panel * kPanelDim, full);
  }
}

template <typename Kind>
class Bf16Gather {
 public:
  __device__ explicit Bf16Gather(Reuse reuse) : policy_(CachePolicy(reuse == Reuse::kNone)) {}

  __device__ void Fetch(const std::byte* own) { own_ = own; }

  __device__ void Fill(EntryTile<Kind>& tile, int half, Barrier& full) const {
#pragma unroll
    for (int pass = 0; pass < kGatherPasses; ++pass) {
      const auto* runs = reinterpret_cast<const uint4*>(GatherSource(own_, pass)) + GatherRun();
#pragma unroll
      for (int panel = 0; panel < kEntryPanels<Kind>; ++panel) {
        if (HalfOf(panel) != half) continue;
        CopyAsync16With(policy_, &tile[panel].Run(GatherRow(pass), GatherRun()), runs + 8 * panel);
      }
    }
    full.ArriveAfterCopies();
  }

 private:
  uint64_t policy_;
  const std::byte* own_;
};

// Holds a tile in registers until its stage is free.
template <typename Kind>
class PackedGather {
 public:
  __device__ void Fetch(const std::byte* own) {
#pragma unroll
    for (int pass = 0; pass < kGatherPasses; ++pass) {
      const std::byte* entry = GatherSource(own, pass);
#pragma unroll
      for (int panel = 0; panel < kQuantizedPanels; ++panel) {
        bytes_[pass][panel] = reinterpret_cast<const uint2*>(entry)[8 * panel + GatherRun()];
      }
      scale_codes_[pass] = LoadScaleCode<Kind::kMla>(entry, GatherRun() * kPanelDim);
      if constexpr (Kind::kMla) {
        tails_[pass] = reinterpret_cast<const uint4*>(entry + kLatentFp8Rope)[GatherRun()];
      } else {
        tails_[pass] = LoadHalves(entry + kEntryFp8Rope + GatherRun() * sizeof(uint4));
      }
    }
  }

  __device__ void Fill(EntryTile<Kind>& tile, int half, Barrier& full) const {
#pragma unroll
    for (int pass = 0; pass < kGatherPasses; ++pass) {
#pragma unroll
      for (int panel = 0; panel < kQuantizedPanels; ++panel) {
        if (HalfOf(panel) != half) continue;
        tile[panel].Run(GatherRow(pass), GatherRun()) =
            Dequantize8(bytes_[pass][panel], __shfl_sync(kAllLanes, scale_codes_[pass], panel, 8));
      }
      if (HalfOf(kQuantizedPanels) == half) {
        tile[kQuantizedPanels].Run(GatherRow(pass), GatherRun()) = tails_[pass];
      }
    }
    FenceAsyncProxy();
    full.Arrive();
  }

 private:
  static constexpr int kQuantizedPanels = kEntryPanels<Kind> - 1;

  uint2 bytes_[kGatherPasses][kQuantizedPanels];
  uint4 tails_[kGatherPasses];
  uint32_t scale_codes_[kGatherPasses];  // Of panel GatherRun().
};

// Likewise for V4.1's two formats, which have no BF16 part.
class MixedGather {
 public:
  __device__ void Fetch(const std::byte* own) {
    own_is_fp4_ = MixedKind::IsFp4(own);
#pragma unroll
    for (int pass = 0; pass < kGatherPasses; ++pass) {
      const std::byte* entry = GatherSource(own, pass);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        bytes_[pass][panel] = MixedRuns::Load(entry, panel * kPanelDim + 8 * GatherRun());
      }
      scales_[pass] = MixedRuns::LoadScales(entry, GatherRun() * kPanelDim);
    }
  }

  __device__ void Fill(EntryTile<MixedKind>& tile, int half, Barrier& full) const {
    const uint32_t fp4_entries = __ballot_sync(kAllLanes, own_is_fp4_);
#pragma unroll
    for (int pass = 0; pass < kGatherPasses; ++pass) {
      const bool is_fp4 = (fp4_entries >> (4 * pass + LaneIndex() / 8) & 1) != 0;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        if (HalfOf(panel) != half) continue;
        const uint32_t scales = __shfl_sync(kAllLanes, scales_[pass], LaneIndex() / 8 * 8 + panel);
        tile[panel].Run(GatherRow(pass), GatherRun()) =
            MixedRuns::Widen(bytes_[pass][panel], scales, is_fp4, 8 * GatherRun());
      }
    }
    FenceAsyncProxy();
    full.Arrive();
  }

 private:
  static constexpr int kPanels = kEntryPanels<MixedKind>;

  uint2 bytes_[kGatherPasses][kPanels];
  uint32_t scales_[kGatherPasses];  // Of panel GatherRun().
  bool own_is_fp4_;
};

// With only two stages there is little time to wait for memory. So the two loads that find an entry
// come two and three tiles before it is fetched, and a prefetch may come one before.
template <typename Kind>
class TileGatherer {
 public:
  // `prefetches`: whether this lane asks L2 for its entry of each tile.
  __device__ TileGatherer(const SharedKvArgs& args, const EntryList<Kind>& list, Reuse reuse,
                          bool prefetches, int first_tile, int end_tile)
      : args_(args),
        list_(list),
        reuse_(reuse),
        prefetches_(prefetches),
        tile_(first_tile),
        end_tile_(end_tile) {
    const auto first = Select(0);
    paged_ = Select(1);
    selected_ = Select(2);
    paged_ = list.FindPage(args, paged_);
    next_ = list.Entry(args, list.FindPage(args, first));
  }

  __device__ bool done() const { return tile_ == end_tile_; }
  __device__ bool at_last() const { return tile_ + 1 == end_tile_; }

  // `turn` counts the tiles that the block has gathered before. With `boxes`, a map of the
  // cache, the list is in order. A tile that is not full still repeats its last entry.
  __device__ void GatherNext(EntryTile<Kind> (&stages)[kStages], Pipeline (&halves)[kConsumers],
                             int turn, const CUtensorMap* boxes) {
    auto gather = NewGather();
    const std::byte* own = next_;
    next_ = list_.Entry(args_, paged_);
    paged_ = list_.FindPage(args_, selected_);
    selected_ = Select(3);
    if (Kind::kMla && !Kind::kPacked && boxes != nullptr &&
        (tile_ + 1) * kTileEntries <= list_.size()) {
      if (++tile_ < end_tile_ && prefetches_) PrefetchEntry<Kind>(next_);
      __syncwarp();
      const int place = (own - Kind::AtPlace(args_, 0)) / Kind::kBytes;
#pragma unroll
      for (int half = 0; half < kConsumers; ++half) {
        FillInBoxes<Kind>(stages[turn % kStages], half, *boxes, place,
                          CachePolicy(reuse_ == Reuse::kNone), halves[half].BeginFill(turn));
        __syncwarp();
      }
      return;
    }
    gather.Fetch(own);
    if (++tile_ < end_tile_ && prefetches_) PrefetchEntry<Kind>(next_);
    __syncwarp();
#pragma unroll
    for (int half = 0; half < kConsumers; ++half) {
      gather.Fill(stages[turn % kStages], half, halves[half].BeginFill(turn));
    }
  }

 private:
  using Lookup = typename EntryList<Kind>::Lookup;

  __device__ auto NewGather() const {
    if constexpr (Kind::kPacked) {
      return std::conditional_t<Kind::kMixed, MixedGather, PackedGather<Kind>>();
    } else {
      return Bf16Gather<Kind>(reuse_);
    }
  }

  __device__ Lookup Select(int ahead) const {
    return list_.Select(args_, (tile_ + ahead) * kTileEntries + FirstWarpRow() + LaneIndex() % 16);
  }

  const SharedKvArgs& args_;
  const EntryList<Kind>& list_;
  Reuse reuse_;
  bool prefetches_;
  int tile_;
  int end_tile_;
  const std::byte* next_;
  Lookup paged_;
  Lookup selected_;
};

}  // namespace hadal::gpu::sm90
