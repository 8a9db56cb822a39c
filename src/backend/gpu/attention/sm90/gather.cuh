// The producer warpgroup of the wide shared-KV kernel: it gathers entries into tiles of BF16.
//
// A wave takes 16 entries of a tile, four at a time, and eight lanes fill a panel's row.
#pragma once

#include "backend/gpu/attention/shared_kv.cuh"
#include "backend/gpu/attention/sm90/tiles.cuh"

namespace hadal::gpu::sm90 {

inline constexpr int kTileEntries = 64;

// The rotary part is the last panel in both families.
template <bool kMla>
inline constexpr int kEntryPanels = (kLatentDim + (kMla ? kRopeDim : 0)) / kPanelDim;

template <bool kMla>
using EntryTile = Panel<kTileEntries>[kEntryPanels<kMla>];

inline constexpr int kGatherPasses = 4;

__device__ inline int GatherRun() { return LaneIndex() % 8; }
__device__ inline int GatherRow(int pass) { return FirstWaveRow() + 4 * pass + LaneIndex() / 8; }

// Lane i brings the address of the wave's entry i.
__device__ inline const std::byte* GatherSource(const std::byte* own, int pass) {
  return ShuffleEntry(own, 4 * pass + LaneIndex() / 8);
}

template <bool kMla>
class Bf16Gather {
 public:
  __device__ void Fetch(const std::byte* own) { own_ = own; }

  __device__ void Fill(EntryTile<kMla>& tile, Barrier& full) const {
#pragma unroll
    for (int pass = 0; pass < kGatherPasses; ++pass) {
      const auto* runs = reinterpret_cast<const uint4*>(GatherSource(own_, pass)) + GatherRun();
#pragma unroll
      for (int panel = 0; panel < kEntryPanels<kMla>; ++panel) {
        CopyAsync16(&tile[panel].Run(GatherRow(pass), GatherRun()), runs + 8 * panel);
      }
    }
    ArriveAfterCopies(full);
  }

 private:
  const std::byte* own_;
};

// Holds a tile in registers until its stage is free.
template <bool kMla>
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
      scale_codes_[pass] = LoadScaleCode<kMla>(entry, GatherRun() * kPanelDim);
      if constexpr (kMla) {
        tails_[pass] = reinterpret_cast<const uint4*>(entry + kLatentFp8Rope)[GatherRun()];
      } else {
        tails_[pass] = LoadHalves(entry + kEntryFp8Rope + GatherRun() * sizeof(uint4));
      }
    }
  }

  __device__ void Fill(EntryTile<kMla>& tile, Barrier& full) const {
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
  static constexpr int kQuantizedPanels = kEntryPanels<kMla> - 1;

  uint2 bytes_[kGatherPasses][kQuantizedPanels];
  uint4 tails_[kGatherPasses];
  uint32_t scale_codes_[kGatherPasses];  // Of panel GatherRun().
};

// With only two stages there is no time to wait for device memory, so each tile is asked into L2
// a tile before it is fetched.
template <bool kMla, typename Gather>
__device__ inline void GatherTiles(const SharedKvArgs& args, const EntryList<kMla>& list,
                                   int first_tile, int num_tiles,
                                   EntryTile<kMla> (&stages)[kStages], Pipeline& pipeline) {
  const auto locate = [&](int tile) {
    return list.Entry(args, (first_tile + tile) * kTileEntries + FirstWaveRow() + LaneIndex() % 16);
  };
  const uint32_t entry_bytes = EntryBytes(args.format, kEntryPanels<kMla> * kPanelDim);
  const std::byte* next = locate(0);
  Gather gather;
  for (int tile = 0; tile < num_tiles; ++tile) {
    gather.Fetch(next);
    if (tile + 1 < num_tiles) {
      next = locate(tile + 1);
      if (args.prefetch && LaneIndex() < 16) {
        PrefetchBulk(next + reinterpret_cast<uintptr_t>(next) % 16, entry_bytes / 16 * 16);
      }
      __syncwarp();
    }
    gather.Fill(stages[tile % kStages], pipeline.BeginFill(tile));
  }
  CommitCopies();
  AwaitCopies<0>();
}

}  // namespace hadal::gpu::sm90
