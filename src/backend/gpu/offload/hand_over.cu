// Speed: all bound by latency, mostly that of the bus. A layer that chose no host expert does not
// touch host memory.

#include <algorithm>

#include "backend/gpu/core/device.cuh"
#include "backend/gpu/offload/hand_over.h"

namespace hadal::gpu {
namespace {

constexpr int kThreads = 512;  // A row of 4,096 values in one go.
constexpr int kMaxBlocks = 32;
constexpr int64_t kTimeOutCycles = 40'000'000'000;

__global__ void SplitTilesKernel(const __grid_constant__ TileSplit split) {
  BeginKernel();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= split.num_tiles) return;
  const ExpertTile tile = split.tiles[index];
  const bool on_host = tile.rows > 0 && tile.expert >= split.first_host_group;
  split.link_tiles[index] =
      on_host ? ExpertTile{tile.expert - split.first_host_group, tile.first_row, tile.rows}
              : ExpertTile{};
  if (on_host) split.tiles[index] = {};
}

__device__ void CopyTokens(const HandOverArgs& args) {
  for (int token = blockIdx.x; token < args.x.rows; token += gridDim.x) {
    const auto* source = reinterpret_cast<const uint4*>(args.x.Row<Bf16>(token));
    auto* target = reinterpret_cast<uint4*>(args.mailbox.x + token * args.x.cols);
    for (int i = threadIdx.x; i < args.x.cols / 8; i += kThreads) target[i] = source[i];
  }
}

// Blocks share the copying of the tokens, and the last to finish posts the request.
__global__ void __launch_bounds__(kThreads)
    HandOverKernel(const __grid_constant__ HandOverArgs args, int32_t* counter) {
  extern __shared__ int32_t host_rows[];  // Of each tile, weighed; 0 if it is not the host's.
  __shared__ int num_tiles;
  __shared__ int num_link_tiles;
  const TileSplit& split = args.split;
  if (threadIdx.x == 0) num_tiles = num_link_tiles = 0;
  BeginKernel();
  bool any = false;
  for (int i = threadIdx.x; i < split.num_tiles; i += kThreads) {
    const ExpertTile tile = split.tiles[i];
    host_rows[i] = tile.expert >= split.first_host_group ? args.costs.Weigh(tile.rows) : 0;
    any |= host_rows[i] > 0;
  }
  any = __syncthreads_or(any);
  if (any) CopyTokens(args);
  if (gridDim.x > 1) {
    if (any) __threadfence_system();
    if (!ArrivesLast(counter, gridDim.x)) return;
  }

  for (int i = threadIdx.x; i < split.num_link_tiles; i += kThreads) split.link_tiles[i] = {};
  if (!any) {
    if (threadIdx.x == 0) args.state->num_tiles = 0;
    return;
  }
  __syncthreads();  // The link's list is cleared before it is filled.
  for (int i = threadIdx.x; i < split.num_tiles; i += kThreads) {
    if (host_rows[i] == 0) continue;
    ExpertTile tile = split.tiles[i];
    tile.expert -= split.first_host_group;
    split.tiles[i] = {};
    const experts::TileRank place = experts::RankTile(host_rows, split.num_tiles, i, args.costs);
    args.host_tiles[place.rank] = tile;
    args.mailbox.tiles[place.rank] = {tile.expert, tile.first_row, tile.rows};
    atomicAdd(&num_tiles, 1);
    if (args.link_width > 0) {
      split.link_tiles[place.rank] = tile;
    } else if (place.takes_link && place.rank < split.num_link_tiles) {
      split.link_tiles[place.rank] = tile;
      atomicAdd(&num_link_tiles, 1);
    }
  }
  for (int row = threadIdx.x; row < args.out.rows; row += kThreads) {
    args.mailbox.row_tokens[row] = args.row_tokens[row];
  }
  __syncthreads();
  experts::MailboxHeader& header = *args.mailbox.header;
  uint32_t number = 0;
  if (threadIdx.x == 0) {
    number = args.state->num_posted + 1;
    *args.state = {number, num_tiles, num_link_tiles};
    header.request = {args.layer,        static_cast<int>(args.x.rows),
                      args.swiglu_limit, num_tiles,
                      num_link_tiles,    args.link_width};
    // The barrier put every thread's writes before this fence.
    __threadfence_system();
    *static_cast<volatile uint32_t*>(&header.posted) = number;
  }
}

__device__ void AwaitAnswer(experts::MailboxHeader& header, uint32_t number) {
  const int64_t start = clock64();
  while (*static_cast<volatile uint32_t*>(&header.answered) != number) {
    if (clock64() - start < kTimeOutCycles) continue;
    *static_cast<volatile uint32_t*>(&header.gave_up) = number;
    __threadfence_system();
    __trap();
  }
  __threadfence_system();
}

// Blocks take the CPU's tiles in turn. The first waits even if there are none, since the next
// request will overwrite this one.
__global__ void __launch_bounds__(kThreads)
    CollectKernel(const __grid_constant__ HandOverArgs args) {
  BeginKernel();
  const HandOverState state = *args.state;
  const int first = state.num_link_tiles + blockIdx.x;
  if (state.num_tiles == 0 || (blockIdx.x > 0 && first >= state.num_tiles)) return;
  if (threadIdx.x == 0) AwaitAnswer(*args.mailbox.header, state.num_posted);
  __syncthreads();
  for (int index = first; index < state.num_tiles; index += gridDim.x) {
    const ExpertTile tile = args.host_tiles[index];
    const auto* source =
        reinterpret_cast<const uint4*>(args.mailbox.out + tile.first_row * args.out.cols);
    auto* target = reinterpret_cast<uint4*>(args.out.Row<Bf16>(tile.first_row));
    for (int i = threadIdx.x; i < tile.rows * args.out.cols / 8; i += kThreads) {
      float values[8];
      float link_part[8];
      Unpack8(args.link_width > 0 ? target[i] : uint4{}, link_part);
      Unpack8(__ldcv(source + i), values);
#pragma unroll
      for (int j = 0; j < 8; ++j) values[j] += link_part[j];
      target[i] = Pack8(values);
    }
  }
}

}  // namespace

void SplitTiles(Stream& stream, const TileSplit& split) {
  stream.Launch(SplitTilesKernel,
                {.grid = dim3(CeilDiv(split.num_tiles, kThreads)), .block = kThreads}, split);
}

void HandOver(Stream& stream, const HandOverArgs& args) {
  constexpr int kTokensPerBlock = 4;
  stream.Launch(HandOverKernel,
                {.grid = dim3(std::min<int>(CeilDiv(args.x.rows, kTokensPerBlock), kMaxBlocks)),
                 .block = kThreads,
                 .shared_bytes = args.split.num_tiles * sizeof(int32_t)},
                args, stream.counters());
}

void Collect(Stream& stream, const HandOverArgs& args) {
  stream.Launch(CollectKernel,
                {.grid = dim3(std::min(args.split.num_tiles, kMaxBlocks)), .block = kThreads},
                args);
}

}  // namespace hadal::gpu
