// The device's side of hand_over.h. It is bound by latency, mostly that of the bus. A layer whose
// experts are all on the device does not touch host memory.
#pragma once

#include "backend/gpu/core/device.cuh"
#include "backend/gpu/gemm/gemm.h"
#include "backend/gpu/offload/await_answer.cuh"
#include "backend/gpu/offload/hand_over.h"

namespace hadal::gpu {

// A few whole tiles divide badly, so the link takes some channels of each instead.
inline constexpr int kMaxTilesToCut = 8;

__device__ inline experts::TileCosts LoadCosts(const experts::TileCosts* costs) {
  const int4 words = __ldcg(reinterpret_cast<const int4*>(costs));
  return {__int_as_float(words.x), __int_as_float(words.y), __int_as_float(words.z), words.w};
}

// Gives the tiles on the device their places, and notes the others' places and weighed rows.
// Returns whether this thread met one of those.
__device__ inline bool LookUpTiles(const HandOver& args, const experts::TileCosts& costs,
                                   ExpertTile* tiles, int num_tiles, int32_t* places,
                                   int32_t* host_rows) {
  bool any = false;
  for (int i = threadIdx.x; i < num_tiles; i += blockDim.x) {
    const ExpertTile tile = tiles[i];
    // The host changes the table while kernels run.
    const int32_t place = places[i] = tile.rows > 0 ? __ldcg(args.places + tile.expert) : 0;
    host_rows[i] = experts::IsOnHost(place) ? costs.Weigh(tile.rows) : 0;
    if (tile.rows == 0) continue;
    atomicAdd(args.uses + tile.expert, 1U);
    atomicAdd(place >= 0 ? &args.counters->device_rows : &args.counters->other_rows,
              static_cast<uint32_t>(tile.rows));
    if (place >= 0) tiles[i].expert = place;
    if (place < 0 && !args.drafter) atomicAdd(&args.counters->misses, 1U);
    any |= place < 0;
  }
  return any;
}

__device__ inline void CopyTokensToMailbox(const HandOver& args, const int32_t* row_tokens) {
  const int pieces = args.x.cols / 8;
#pragma unroll 4
  for (int i = threadIdx.x; i < args.x.rows * pieces; i += blockDim.x) {
    reinterpret_cast<uint4*>(args.mailbox.x)[i] =
        __ldcg(reinterpret_cast<const uint4*>(args.x.Row<Bf16>(i / pieces)) + i % pieces);
  }
  for (int row = threadIdx.x; row < args.num_rows; row += blockDim.x) {
    args.mailbox.row_tokens[row] = row_tokens[row];
  }
}

// Divides the tiles that are not on the device between the link and the CPU, and posts the CPU's.
__device__ inline void ShareMisses(const HandOver& args, const experts::TileCosts& costs,
                                   ExpertTile* tiles, int num_tiles, const int32_t* row_tokens,
                                   const int32_t* places, const int32_t* host_rows) {
  __shared__ int num_cpu_tiles;
  __shared__ int first_cpu_row;
  if (threadIdx.x == 0) num_cpu_tiles = 0;
  for (int row = threadIdx.x; row < args.num_rows; row += blockDim.x) {
    args.row_sources[row] = RowSource::kGpu;
  }
  __syncthreads();
  const bool shares = args.workers == HostExpertWorkers::kBoth;
  int host_tiles = 0;
  int weighed_rows = 0;
  for (int i = LaneIndex(); i < num_tiles; i += kWarpSize) {
    host_tiles += host_rows[i] > 0;
    weighed_rows += host_rows[i];
  }
  host_tiles = WarpSum(host_tiles);
  weighed_rows = WarpSum(weighed_rows);
  const bool cuts = shares && host_tiles > 0 && host_tiles <= kMaxTilesToCut;
  const int link_width = cuts ? experts::LinkWidth(args.width, host_tiles, weighed_rows, costs) : 0;
  bool unlisted = false;
  for (int i = threadIdx.x; i < num_tiles; i += blockDim.x) {
    const int32_t place = places[i];
    if (place >= 0) continue;
    const ExpertTile tile = tiles[i];
    const bool on_host = experts::IsOnHost(place);
    unlisted |= !on_host;
    if (on_host && link_width == 0 &&
        (shares ? experts::TakesLink(host_rows, num_tiles, i, costs)
                : args.workers == HostExpertWorkers::kDevice)) {
      tiles[i].expert = place;
      atomicAdd(&args.counters->link_tiles, 1U);
      continue;
    }
    const bool is_cut = on_host && link_width > 0;
    tiles[i] = is_cut ? ExpertTile{place, tile.first_row, tile.rows, link_width} : ExpertTile{};
    const int index = atomicAdd(&num_cpu_tiles, 1);
    if (index == 0) first_cpu_row = tile.first_row;
    args.mailbox.tiles[index] = {place, tile.first_row, tile.rows, tile.expert};
    for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
      args.row_sources[row] = is_cut ? RowSource::kBoth : RowSource::kCpu;
    }
  }
  unlisted = __syncthreads_or(unlisted);
  if (num_cpu_tiles == 0) return;
  CopyTokensToMailbox(args, row_tokens);
  __syncthreads();
  if (threadIdx.x != 0) return;
  StoreCounters& counters = *args.counters;
  const uint32_t number = counters.num_posted == UINT32_MAX ? 1 : counters.num_posted + 1;
  counters.awaited = counters.num_posted = number;
  counters.timed_token = shares && !unlisted ? row_tokens[first_cpu_row] : -1;
  experts::MailboxHeader& header = *args.mailbox.header;
  header.request = {.step = __ldcg(&counters.steps),
                    .layer = args.layer,
                    .num_tokens = static_cast<int>(args.x.rows),
                    .swiglu_limit = args.swiglu_limit,
                    .num_tiles = num_cpu_tiles,
                    .link_width = link_width};
  // The barrier put every thread's writes before this fence.
  __threadfence_system();
  *static_cast<volatile uint32_t*>(&header.posted) = number;
}

// One whole block calls this, with HandOver::SharedBytes, once the tiles are sorted.
__device__ inline void HandOverTiles(const HandOver& args, ExpertTile* tiles, int num_tiles,
                                     const int32_t* row_tokens) {
  StoreCounters& counters = *args.counters;
  if (threadIdx.x == 0) {
    counters.awaited = 0;
    atomicAdd(&counters.ops, 1U);
    if (args.layer == 0) atomicAdd(&counters.steps, 1U);
    if (args.layer == 0 && args.posts()) {
      atomicAdd(&counters.tokens, static_cast<uint32_t>(args.x.rows));
    }
  }
  if (!args.posts()) return;
  const experts::TileCosts costs = LoadCosts(args.costs);
  int32_t* places = DynamicShared<int32_t>();
  int32_t* host_rows = places + num_tiles;
  if (__syncthreads_or(LookUpTiles(args, costs, tiles, num_tiles, places, host_rows))) {
    ShareMisses(args, costs, tiles, num_tiles, row_tokens, places, host_rows);
  }
}

// Whether the CPU has a part in any of a token's rows, in which case it has finished. All threads
// of the token's blocks call this. Some token has such a row, so no request outlasts its op.
__device__ inline bool AwaitCpuRows(const HandOver& args, int token, const int32_t* rows,
                                    int count) {
  StoreCounters& counters = *args.counters;
  const uint32_t number = __ldcg(&counters.awaited);
  if (number == 0) return false;
  const bool mine = threadIdx.x < count && args.row_sources[rows[threadIdx.x]] != RowSource::kGpu;
  if (!__syncthreads_or(mine)) return false;
  if (threadIdx.x == 0) {
    const bool waited = AwaitAnswer<100>(*args.mailbox.header, number);
    if (blockIdx.y == 0 && token == __ldcg(&counters.timed_token)) {
      atomicAdd(waited ? &counters.gpu_first : &counters.cpu_first, 1U);
    }
  }
  __syncthreads();
  return true;
}

// Eight values from column `col`, or zeros if the CPU has no part in the row.
__device__ inline uint4 LoadCpuRow(const HandOver& args, int row, int col) {
  if (args.row_sources[row] == RowSource::kGpu) return {};
  return __ldcv(reinterpret_cast<const uint4*>(args.mailbox.out + row * args.x.cols + col));
}

}  // namespace hadal::gpu
