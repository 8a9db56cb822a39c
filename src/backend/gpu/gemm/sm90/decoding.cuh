// The frame of the kernels that decode weights in registers.
//
// Only the 64-row operand of wgmma can come from registers, so here that is the weights, and the
// tokens are the columns: the tensor cores' work follows a tile's tokens in steps of 16. One
// persistent block for each SM walks the tiles. A tile has one or two halves of 128 rows, and each
// of the eight consumer warps a strip of each half. In a gated product the second half is `up`.
// A producer warpgroup gathers the tokens with 16-byte copies, and fetches a box of units for each
// half.
#pragma once

#include "backend/gpu/gemm/sm90/decoding_plan.cuh"
#include "backend/gpu/gemm/sm90/narrow_wgmma.cuh"

namespace hadal::gpu::sm90 {

// A thread's place in the ring of stages.
class DecodingRing {
 public:
  __device__ DecodingRing(const DecodingPlan& plan, std::byte* shared)
      : plan_(plan), shared_(shared) {}

  __device__ DecodingControl& control() const {
    return *reinterpret_cast<DecodingControl*>(shared_ + plan_.control_offset());
  }
  __device__ int halves() const { return plan_.halves; }
  __device__ Barrier& full() const { return control().full[stage_]; }
  __device__ std::byte* inputs() const { return shared_ + stage_ * plan_.input_bytes; }
  __device__ std::byte* unit(int half, int strip) const {
    return shared_ + plan_.stages * plan_.input_bytes + stage_ * plan_.weight_bytes +
           (half * kHalfStrips + strip) * plan_.gemm.weight.unit_bytes;
  }

  __device__ void AwaitEmpty() const { control().empty[stage_].Wait(parity_ ^ 1); }
  __device__ void AwaitFull() const { full().Wait(parity_); }
  __device__ void Advance() {
    if (++stage_ == plan_.stages) stage_ = 0, parity_ ^= 1;
  }
  __device__ void Release() {
    __syncwarp();
    if (LaneIndex() == 0) control().empty[stage_].Arrive();
    Advance();
  }

 private:
  const DecodingPlan& plan_;
  std::byte* shared_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

// The producers share their schedulers with the consumers and get few turns, so a unit must take
// them few instructions. A pass copies 16 tokens, the last of which may be repeats.
template <int kPasses>
__device__ HADAL_INLINE void FetchTile(const DecodingPlan& plan, const Tile& tile,
                                       DecodingRing& ring) {
  const Gemm& gemm = plan.gemm;
  const int thread = threadIdx.x - kTileConsumerThreads;
  const int half = Uniform(thread / kWarpSize);
  const int offset =
      thread / 64 * kUnitPanels * kPanelBytes + PieceOffset(thread / 8 % 8, thread % 8);
  const auto source_row = [&](int token) {
    const int row = tile.first_token + min(token, tile.tokens - 1);
    return gemm.routing.x_rows != nullptr ? gemm.routing.x_rows[row] : row;
  };
  const uint4* rows[kPasses];
#pragma unroll
  for (int i = 0; i < kPasses; ++i) {
    rows[i] = plan.input.pieces + tile.io_group * plan.input.group_pieces + thread % 8 +
              int64_t{source_row(i * kColumnStep + thread / 8)} * plan.input.row_pieces;
  }
  int3 place = {0, Uniform(plan.FirstStrip(tile, half)), Uniform(tile.group)};
#pragma unroll 1
  for (int left = gemm.weight.units_per_strip; left > 0; --left, ring.Advance()) {
    ring.AwaitEmpty();
    if (half < plan.halves) {
      FetchUnits(ring.unit(half, 0), plan.boxes.halves[half], place,
                 kHalfStrips * gemm.weight.unit_bytes, ring.full());
    }
    place.x += plan.boxes.parts;
    uint32_t target = SharedAddress(ring.inputs()) + offset;
    asm volatile("" : "+r"(target));  // Or each copy would work out its own.
#pragma unroll
    for (int i = 0; i < kPasses * kUnitPanels; ++i) {
      const int pass = i / kUnitPanels, panel = i % kUnitPanels;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(
                       target + (2 * pass * kUnitPanels + panel) * kPanelBytes),
                   "l"(rows[pass] + 8 * panel)
                   : "memory");
    }
#pragma unroll
    for (const uint4*& row : rows)
      asm volatile("add.s64 %0, %0, %1;" : "+l"(row) : "n"(kUnitPanels * kRowBytes));
    ring.full().ArriveAfterCopies();
  }
}

// Left alone the warpgroups fall into step, and the tensor cores rest while both decode.
class Turns {
 public:
  __device__ Turns() : warpgroup_(WarpgroupIndex()) {
    if (warpgroup_ == 1) Pass();
  }
  __device__ ~Turns() {
    if (warpgroup_ == 0) Await();
  }
  __device__ void Await() const { SyncNamed(1 + warpgroup_, kTileConsumerThreads); }
  __device__ void Pass() const { ArriveNamed(2 - warpgroup_, kTileConsumerThreads); }

 private:
  const int warpgroup_;
};

template <typename Run>
__device__ HADAL_INLINE void ForEachTile(const DecodingPlan& plan, const Run& run) {
  for (int work = blockIdx.x; work < plan.tiles(); work += gridDim.x) {
    Tile tile = plan.Find(work);
    tile.tokens = Uniform(tile.tokens);
    if (tile.tokens > 0) run(tile);
  }
}

// The body of a kernel. `multiply(ring, turns, tile)` runs in the consumers for each tile.
template <typename Multiply>
__device__ HADAL_INLINE void RunDecoding(const DecodingPlan& plan, std::byte* shared,
                                         const Multiply& multiply) {
  DecodingRing ring(plan, Settled(shared));
  if (threadIdx.x < plan.stages) {
    ring.control().full[threadIdx.x].Init(kWarpgroupThreads + plan.halves);
    ring.control().empty[threadIdx.x].Init(kTileConsumerThreads / kWarpSize);
    FenceAsyncProxy();
  }
  __syncthreads();
  AdmitBeside(plan.overlap);
  AwaitBeside(plan.overlap);
  if (WarpgroupIndex() == 2) {
    ShrinkRegisters<40>();
    ForEachTile(plan, [&](const Tile& tile) __attribute__((always_inline)) {
      VisitColumns(tile.tokens, [&](auto columns) {
        FetchTile<decltype(columns)::value / kColumnStep>(plan, tile, ring);
      });
    });
    CommitCopies();
    AwaitCopies<0>();
  } else {
    GrowRegisters<232>();
    const Turns turns;
    ForEachTile(plan, [&](const Tile& tile)
                          __attribute__((always_inline)) { multiply(ring, turns, tile); });
    AwaitOthers();
  }
}

}  // namespace hadal::gpu::sm90
