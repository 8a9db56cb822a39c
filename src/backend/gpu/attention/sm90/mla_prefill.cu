// Expanded MLA prefill, scheduled like FlashAttention-3 (arXiv 2407.08608, section 3).
//
// A block takes 128 tokens of one head. One thread copies tiles of 128 keys; two warpgroups take 64
// tokens each. A warpgroup starts the next tile's scores together with the last tile's values, and
// then yields the tensor cores to the other while it computes the softmax. They bound the speed.
#include "backend/gpu/attention/sm90/kernels.h"
#include "backend/gpu/attention/sm90/tiles.cuh"

namespace hadal::gpu::sm90 {
namespace {

constexpr int kTile = kConsumers * kWarpgroupRows;  // Tokens of a block, and keys of a tile.
constexpr int kValuePanels = kNopeDim / kPanelDim;
constexpr int kKeyPanels = kValuePanels + 1;
constexpr int kBandHeads = 8;  // Run together, so that their keys stay in L2.

struct Maps {
  CUtensorMap q;
  CUtensorMap q_tail;
  CUtensorMap keys;
  CUtensorMap key_tail;
  CUtensorMap values;
};

struct Shared {
  Panel<kTile> q[kKeyPanels];
  Panel<kTile> keys[kStages][kKeyPanels];
  Panel<kTile> values[kStages][kValuePanels];
  Barrier q_full;
  Pipeline key_pipe;
  Pipeline value_pipe;
};

struct BlockWork {
  int head;
  int first_row;  // In the batch.
  int num_tokens;
  int first_position;
  int first_key;
  int num_tiles;
};

__device__ void CopyPanels(Panel<kTile>* panels, const CUtensorMap& map, int row, int column,
                           Barrier& barrier) {
#pragma unroll
  for (int i = 0; i < kValuePanels; ++i) {
    CopyBox(&panels[i], map, row, column + i * kPanelDim, barrier);
  }
}

// Keys run one tile ahead of values, as they are used.
__device__ void Produce(Shared& shared, const Maps& maps, const FlashArgs& args,
                        const BlockWork& work) {
  shared.q_full.ArriveExpecting(sizeof(shared.q));
  CopyPanels(shared.q, maps.q, work.first_row, work.head * args.q.head_stride, shared.q_full);
  CopyBox(&shared.q[kValuePanels], maps.q_tail, work.first_row, work.head * args.q_tail.head_stride,
          shared.q_full);
  for (int tile = 0; tile <= work.num_tiles; ++tile) {
    const int row = work.first_key + tile * kTile;
    if (tile < work.num_tiles) {
      auto& keys = shared.keys[tile % kStages];
      Barrier& full = shared.key_pipe.BeginFill(tile);
      full.ArriveExpecting(sizeof(keys));
      CopyPanels(keys, maps.keys, row, work.head * args.keys.head_stride, full);
      CopyBox(&keys[kValuePanels], maps.key_tail, row, 0, full);
    }
    if (tile > 0) {
      auto& values = shared.values[(tile - 1) % kStages];
      Barrier& full = shared.value_pipe.BeginFill(tile - 1);
      full.ArriveExpecting(sizeof(values));
      CopyPanels(values, maps.values, row - kTile, work.head * args.values.head_stride, full);
    }
  }
}

// Named barriers 1 and 2 give the warpgroups turns at starting their products.
__device__ void AwaitTurn(int consumer) { SyncNamed(1 + consumer, kConsumerThreads); }
__device__ void PassTurn(int consumer) { ArriveNamed(2 - consumer, kConsumerThreads); }

__device__ void Consume(Shared& shared, const FlashArgs& args, const BlockWork& work,
                        int consumer) {
  const int first_row = consumer * kWarpgroupRows;
  const int warp_row = first_row + FirstWarpRow();
  const float scale = args.scale * kLog2E;
  RunningSoftmax softmax;
  float scores[kTile / 2];
  uint32_t weights[kTile / 16][4];
  float out[kNopeDim / 2] = {};
  float decay[2];
  const auto take_softmax = [&](int tile) {
    PinRegisters(scores);
    shared.key_pipe.Release(tile);
    const int visible = work.first_position + first_row + 1 - tile * kTile;
    if (visible < kTile) {
      const int own = visible + FirstWarpRow() + LaneIndex() / 4;
      MaskScores(scores, own, own + 8);
    }
    softmax.Advance(scores, {scale, scale}, decay, [] {});  // `out` is still being written.
    PinRegisters(scores);
  };

  if (consumer == 1 && work.num_tiles > 1) PassTurn(consumer);
  shared.q_full.Wait(0);
  shared.key_pipe.Await(0);
  StartScores(scores, shared.q, first_row, shared.keys[0]);
  AwaitWgmma<0>();
  take_softmax(0);
  PackOperands(scores, weights);
  if (work.num_tiles > 1) shared.key_pipe.Await(1);
  for (int tile = 1; tile < work.num_tiles; ++tile) {
    AwaitTurn(consumer);
    StartScores(scores, shared.q, first_row, shared.keys[tile % kStages]);
    shared.value_pipe.Await(tile - 1);
    StartValues(out, weights, shared.values[(tile - 1) % kStages]);
    if (consumer == 0 || tile + 1 < work.num_tiles) PassTurn(consumer);
    AwaitWgmma<1>();
    take_softmax(tile);
    // This wait is a loop, which also keeps the assembler from moving the next above the softmax.
    if (tile + 1 < work.num_tiles) shared.key_pipe.Await(tile + 1);
    AwaitWgmma<0>();
    PinRegisters(out);
    shared.value_pipe.Release(tile - 1);
    PackOperands(scores, weights);
    DecayRows(out, decay);
  }
  shared.value_pipe.Await(work.num_tiles - 1);
  StartValues(out, weights, shared.values[(work.num_tiles - 1) % kStages]);
  float normalizer[2];
  float log_sum[2];
  softmax.Finish(normalizer, log_sum);
  AwaitWgmma<0>();
  PinRegisters(out);
  ScaleRows(out, normalizer);
  StoreRows(out, shared.q, warp_row, [&](int row) {
    return row < work.num_tokens ? args.out.Row<Bf16>(work.first_row + row) + work.head * kNopeDim
                                 : nullptr;
  });
}

// The grid is the heads of a band within tiles of tokens (longest first), bands, and segments.
__global__ void __launch_bounds__(kThreads, 1)
    MlaPrefillKernel(const __grid_constant__ Maps maps, const __grid_constant__ FlashArgs args,
                     const __grid_constant__ SegmentTable table) {
  extern __shared__ Panel<kTile> memory[];
  Shared& shared = reinterpret_cast<Shared&>(memory);
  if (threadIdx.x == 0) {
    shared.q_full.Init(1);
    shared.key_pipe.Init(1);
    shared.value_pipe.Init(1);
    FenceAsyncProxy();
  }
  __syncthreads();
  BeginKernel();
  const Segment segment = table.segments[blockIdx.z];
  const int head = blockIdx.y * kBandHeads + blockIdx.x % kBandHeads;
  const int first = (gridDim.x - 1 - blockIdx.x) / kBandHeads * kTile;
  const int tokens = min(kTile, segment.num_tokens - first);
  if (tokens <= 0 || head >= args.kv_heads) return;
  const BlockWork work = {.head = head,
                          .first_row = segment.first_row + first,
                          .num_tokens = tokens,
                          .first_position = segment.first_position + first,
                          .first_key = table.first_keys[blockIdx.z],
                          .num_tiles = CeilDiv(segment.first_position + first + tokens, kTile)};
  if (const int warpgroup = WarpgroupIndex(); warpgroup == 0) {
    ShrinkRegisters<24>();
    if (threadIdx.x == 0) Produce(shared, maps, args, work);
  } else {
    GrowRegisters<240>();
    Consume(shared, args, work, warpgroup - 1);
  }
}

}  // namespace

void MlaPrefill(Stream& stream, const FlashArgs& args, const SegmentTable& table) {
  if (stream.measuring()) return;
  const auto map = [&](const HeadVectors& vectors, int64_t rows, int dim) {
    const int64_t cols = int64_t{args.kv_heads - 1} * vectors.head_stride + dim;
    return MapSwizzledBoxes(
        {const_cast<Bf16*>(vectors.data), DType::kBf16, rows, cols, vectors.row_stride}, kTile);
  };
  const Maps maps = {.q = map(args.q, args.out.rows, kNopeDim),
                     .q_tail = map(args.q_tail, args.out.rows, kRopeDim),
                     .keys = map(args.keys, table.total_keys, kNopeDim),
                     .key_tail = map(args.key_tail, table.total_keys, kRopeDim),
                     .values = map(args.values, table.total_keys, kNopeDim)};
  const dim3 grid(kBandHeads * CeilDiv(table.max_tokens, kTile), CeilDiv(args.kv_heads, kBandHeads),
                  table.size);
  stream.Launch(MlaPrefillKernel, {grid, kThreads, sizeof(Shared)}, maps, args, table);
}

}  // namespace hadal::gpu::sm90
