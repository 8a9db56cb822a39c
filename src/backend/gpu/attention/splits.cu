#include <algorithm>

#include "backend/gpu/attention/splits.cuh"

namespace hadal::gpu {
namespace {

// So few units get equal numbers of pieces: one of them can still use a good part of the chip, and
// its blocks start sooner.
constexpr int kMaxEvenUnits = 4;
// A batch that fills the chip this many times over is not cut.
constexpr int kUnsplitRounds = 4;

constexpr int kMergeThreads = 128;
constexpr int kMergeLoads = 4;
constexpr int kMaxMergeLanes = 16;

// 2^lane_bits lanes share eight columns of a row.
template <bool kEven>
__global__ void __launch_bounds__(kMergeThreads) MergeKernel(Splits splits, int lane_bits) {
  const int thread = blockIdx.x * kMergeThreads + threadIdx.x;
  const int row = (thread >> lane_bits) / (splits.width / 8);
  const int column = (thread >> lane_bits) % (splits.width / 8) * 8;
  Bf16* out = OutputRow(splits, blockIdx.y, row);
  BeginKernel();
  float merged[8];
  const PartialRun run = {static_cast<int>(blockIdx.y), out != nullptr ? row : 0, column};
  const bool was_split = MergeRun<kEven, kMergeLoads>(splits, run, 1 << lane_bits, merged);
  if (was_split && out != nullptr && thread % (1 << lane_bits) == 0) Store8(out + column, merged);
}

}  // namespace

Splits PlanSplits(Scratch& scratch, const SplitRequest& request) {
  Splits splits = {.out = request.out,
                   .heads = request.heads,
                   .width = static_cast<int>(request.out.cols / request.heads),
                   .unit_tokens = request.unit_tokens,
                   .units = CeilDiv(static_cast<int>(request.out.rows), request.unit_tokens)};
  const int room = std::max(1, request.resident_blocks / request.blocks_per_piece);
  if (request.max_tiles == 1 || splits.units >= kUnsplitRounds * room) {
    splits.even_pieces = 1;
  } else if (splits.units <= kMaxEvenUnits || splits.units * request.max_tiles <= room) {
    splits.even_pieces = std::clamp(room / splits.units, 1, request.max_tiles);
  } else {
    splits.shared_pieces = room;
  }
  splits.num_pieces =
      splits.even_pieces > 0 ? splits.units * splits.even_pieces : splits.units + room;
  if (splits.even_pieces == 1) return splits;

  const size_t rows = static_cast<size_t>(splits.num_pieces) * splits.unit_rows();
  splits.partials = scratch.Take<Bf16>(rows * splits.width);
  splits.log_sums = scratch.Take<float>(rows);
  splits.ranges = scratch.Take<int2>(splits.units);
  return splits;
}

void MergeSplits(Stream& stream, const Splits& splits) {
  if (splits.even_pieces == 1) return;
  const int typical_pieces = std::max(splits.even_pieces, splits.shared_pieces / splits.units);
  int lane_bits = 0;
  while (kMergeLoads << lane_bits < typical_pieces && 1 << lane_bits < kMaxMergeLanes) ++lane_bits;
  const int threads = splits.unit_rows() * (splits.width / 8) << lane_bits;
  stream.Launch(splits.even_pieces > 0 ? MergeKernel<true> : MergeKernel<false>,
                {.grid = dim3(CeilDiv(threads, kMergeThreads), splits.units),
                 .block = kMergeThreads,
                 .stage = OpStage::kAttention},
                splits, lane_bits);
}

}  // namespace hadal::gpu
