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

template <typename Kind>
class Bf16Gather {
 public:
  __device__ void Fetch(const std::byte* own) { own_ = own; }

  __device__ void Fill(EntryTile<Kind>& tile, Barrier& full) const {
#pragma unroll
    for (int pass = 0; pass < kGatherPasses; ++pass) {
      const auto* runs = reinterpret_cast<const uint4*>(GatherSource(own_, pass)) + GatherRun();
#pragma unroll
      for (int panel = 0; panel < kEntryPanels<Kind>; ++panel) {
        CopyAsync16(&tile[panel].Run(GatherRow(pass), GatherRun()), runs + 8 * panel);
      }
    }
    full.ArriveAfterCopies();
  }

 private:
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

  __device__ void Fill(EntryTile<Kind>& tile, Barrier& full) const {
#pragma unroll
    for (int pass = 0; pass < kGatherPasses; ++pass) {
#pragma unroll
      for (int panel = 0; panel < kQuantizedPanels; ++panel) {
        tile[panel].Run(GatherRow(pass), GatherRun()) =
            Dequantize8(bytes_[pass][panel], __shfl_sync(kAllLanes, scale_codes_[pass], panel, 8));
      }
      tile[kQuantizedPanels].Run(GatherRow(pass), GatherRun()) = tails_[pass];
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

  __device__ void Fill(EntryTile<MixedKind>& tile, Barrier& full) const {
    const uint32_t fp4_entries = __ballot_sync(kAllLanes, own_is_fp4_);
#pragma unroll
    for (int pass = 0; pass < kGatherPasses; ++pass) {
      const bool is_fp4 = (fp4_entries >> (4 * pass + LaneIndex() / 8) & 1) != 0;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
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

// With only two stages there is no time to wait for memory. So each tile is asked into L2 a tile
// before it is fetched, and the two loads that find it come a tile before that, and two.
template <typename Kind>
__device__ inline void GatherTiles(const SharedKvArgs& args, const EntryList<Kind>& list,
                                   int first_tile, int num_tiles,
                                   EntryTile<Kind> (&stages)[kStages], Pipeline& pipeline) {
  const auto select = [&](int tile) {
    return list.Select(args,
                       (first_tile + tile) * kTileEntries + FirstWarpRow() + LaneIndex() % 16);
  };
  const auto first = select(0);
  auto paged = select(1);
  auto selected = select(2);
  paged = list.FindPage(args, paged);
  const std::byte* next = list.Entry(args, list.FindPage(args, first));
  using Packed = std::conditional_t<Kind::kMixed, MixedGather, PackedGather<Kind>>;
  std::conditional_t<Kind::kPacked, Packed, Bf16Gather<Kind>> gather;
#pragma unroll 1
  for (int tile = 0; tile < num_tiles; ++tile) {
    const std::byte* own = next;
    next = list.Entry(args, paged);
    paged = list.FindPage(args, selected);
    selected = select(tile + 3);
    gather.Fetch(own);
    if (tile + 1 < num_tiles && LaneIndex() < 16) PrefetchEntry<Kind>(next);
    __syncwarp();
    gather.Fill(stages[tile % kStages], pipeline.BeginFill(tile));
  }
  CommitCopies();
  AwaitCopies<0>();
}

}  // namespace hadal::gpu::sm90
