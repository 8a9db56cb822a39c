#include <algorithm>

#include "backend/gpu/attention/softmax.cuh"
#include "backend/gpu/attention/splits.cuh"

namespace hadal::gpu {
namespace {

// So few units get equal numbers of pieces: one of them can still use a good part of the chip, and
// its blocks start sooner.
constexpr int kMaxEvenUnits = 4;
// A batch that fills the chip this many times over is not cut.
constexpr int kUnsplitRounds = 4;

constexpr int kMergeThreads = 128;
constexpr int kMaxMergeLanes = 16;

// 2^lane_bits lanes share eight columns of a row, and each takes some of the pieces. The time is
// that of two dependent loads.
__global__ void __launch_bounds__(kMergeThreads) MergeKernel(Splits splits, int lane_bits) {
  constexpr int kInFlight = 4;
  const int lanes = 1 << lane_bits;
  const int thread = blockIdx.x * kMergeThreads + threadIdx.x;
  const int row = (thread >> lane_bits) / (splits.width / 8);
  const int column = (thread >> lane_bits) % (splits.width / 8) * 8;
  Bf16* out = OutputRow(splits, blockIdx.y, row);
  BeginKernel();
  const auto [first, count] = splits.ranges[blockIdx.y];
  if (count == 1) return;

  float peak = kNoScore;
  float sum = 0;
  float merged[8] = {};
  for (int base = thread % lanes; out != nullptr && base < count; base += kInFlight * lanes) {
    float log_sums[kInFlight];
    uint4 partials[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int piece = base + i * lanes;
      const int64_t at = int64_t{first + piece} * splits.unit_rows() + row;
      log_sums[i] = -kInfinity;
      partials[i] = {};
      if (piece < count) {
        log_sums[i] = splits.log_sums[at];
        partials[i] = *reinterpret_cast<const uint4*>(splits.partials + at * splits.width + column);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float raised = fmaxf(peak, log_sums[i]);
      const float decay = Exp2(peak - raised);
      const float weight = Exp2(log_sums[i] - raised);
      float values[8];
      Unpack8(partials[i], values);
#pragma unroll
      for (int j = 0; j < 8; ++j) merged[j] = merged[j] * decay + values[j] * weight;
      sum = sum * decay + weight;
      peak = raised;
    }
  }

  for (int step = 1; step < lanes; step *= 2) {
    const float raised = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, step));
    const float decay = Exp2(peak - raised);
    peak = raised;
    sum = sum * decay + __shfl_xor_sync(kAllLanes, sum * decay, step);
#pragma unroll
    for (float& value : merged) {
      value = value * decay + __shfl_xor_sync(kAllLanes, value * decay, step);
    }
  }
  if (out == nullptr || thread % lanes != 0) return;
#pragma unroll
  for (float& value : merged) value = __fdividef(value, sum);
  Store8(out + column, merged);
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
  while (4 << lane_bits < typical_pieces && 1 << lane_bits < kMaxMergeLanes) ++lane_bits;
  const int threads = splits.unit_rows() * (splits.width / 8) << lane_bits;
  stream.Launch(
      MergeKernel,
      {.grid = dim3(CeilDiv(threads, kMergeThreads), splits.units), .block = kMergeThreads}, splits,
      lane_bits);
}

}  // namespace hadal::gpu
