// Plans the pieces of a small batch's keys, and merges their softmax sums into the output.
#include <algorithm>

#include "backend/gpu/attention/splits.cuh"

namespace hadal::gpu {
namespace {

// So few units get equal numbers of pieces: one of them can still use a good part of the chip, and
// its blocks start sooner.
constexpr int kMaxEvenUnits = 4;
// A batch that fills the chip this many times over is not cut.
constexpr int kUnsplitRounds = 4;

constexpr int kMergeThreads = 256;
constexpr int kMergeLoads = 8;
constexpr int kMaxMergeGroups = 16;

// The weighted sum of eight columns over some pieces.
struct Merged {
  float values[8] = {};
  float peak = kNoScore;
  float sum = 0;
};

// Takes every `step`-th piece from `piece` on. With kEven, the first loads do not wait to learn
// which pieces did work.
template <bool kEven>
__device__ Merged MergePieces(const Splits& splits, int2 range, int row, int column, int piece,
                              int step) {
  const int count = range.y;
  const int first =
      splits.FirstPlace(kEven ? blockIdx.y * splits.even_pieces : range.x, kEven ? 0 : count, row);
  const int end = kEven ? splits.even_pieces : count;
  Merged merged;
  do {
    float log_sums[kMergeLoads];
    uint4 partials[kMergeLoads];
#pragma unroll
    for (int i = 0; i < kMergeLoads; ++i) {
      if (piece + i * step >= end) continue;
      const int at = first + piece + i * step;
      log_sums[i] = splits.log_sums[at];
      partials[i] = *reinterpret_cast<const uint4*>(splits.partials + (at * splits.width + column));
    }
    float raised = merged.peak;
#pragma unroll
    for (int i = 0; i < kMergeLoads; ++i) {
      if (piece + i * step < count) raised = fmaxf(raised, log_sums[i]);
    }
    const float decay = Exp2(merged.peak - raised);
    merged.peak = raised;
    merged.sum *= decay;
    for (float& value : merged.values) value *= decay;
#pragma unroll
    for (int i = 0; i < kMergeLoads; ++i) {
      if (piece + i * step >= count) break;
      const float weight = Exp2(log_sums[i] - raised);
      float values[8];
      Unpack8(partials[i], values);
      for (int j = 0; j < 8; ++j) merged.values[j] += values[j] * weight;
      merged.sum += weight;
    }
    piece += kMergeLoads * step;
  } while (piece < count);
  return merged;
}

// A block takes some runs of eight columns of a unit, and its 2^group_bits groups of threads divide
// the pieces. Bound by latency.
template <bool kEven>
__global__ void __launch_bounds__(kMergeThreads) MergeKernel(Splits splits, int group_bits) {
  __shared__ float4 shared_values[kMergeThreads][2];
  __shared__ float2 shared_weights[kMergeThreads];
  const int runs = kMergeThreads >> group_bits;
  const int own_run = threadIdx.x & (runs - 1);
  const int group = threadIdx.x / runs;
  const int row = (blockIdx.x * runs + own_run) / (splits.width / 8);
  const int column = (blockIdx.x * runs + own_run) % (splits.width / 8) * 8;
  Bf16* out = OutputRow(splits, blockIdx.y, row);
  BeginKernel();
  const int2 range = splits.ranges[blockIdx.y];
  if (!kEven && range.y == 1) return;
  Merged merged =
      MergePieces<kEven>(splits, range, out != nullptr ? row : 0, column, group, 1 << group_bits);
  if (range.y == 1) return;  // That piece has written `out` itself.
  if (group_bits > 0) {
    const float(&v)[8] = merged.values;
    shared_values[threadIdx.x][0] = {v[0], v[1], v[2], v[3]};
    shared_values[threadIdx.x][1] = {v[4], v[5], v[6], v[7]};
    shared_weights[threadIdx.x] = {merged.peak, merged.sum};
    __syncthreads();
    if (group > 0) return;
    merged = {};
#pragma unroll 4
    for (int other = own_run; other < kMergeThreads; other += runs) {
      merged.peak = fmaxf(merged.peak, shared_weights[other].x);
    }
#pragma unroll 4
    for (int other = own_run; other < kMergeThreads; other += runs) {
      const float weight = Exp2(shared_weights[other].x - merged.peak);
      float values[8];
      Load8(&shared_values[other][0].x, values);
      for (int j = 0; j < 8; ++j) merged.values[j] += values[j] * weight;
      merged.sum += shared_weights[other].y * weight;
    }
  }
  const float normalizer = __fdividef(1, merged.sum);
  for (float& value : merged.values) value *= normalizer;
  if (out != nullptr) Store8(out + column, merged.values);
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
  int group_bits = 0;
  while (kMergeLoads << group_bits < typical_pieces && 1 << group_bits < kMaxMergeGroups) {
    ++group_bits;
  }
  const int threads = splits.unit_rows() * (splits.width / 8) << group_bits;
  stream.Launch(splits.even_pieces > 0 ? MergeKernel<true> : MergeKernel<false>,
                {.grid = dim3(CeilDiv(threads, kMergeThreads), splits.units),
                 .block = kMergeThreads,
                 .stage = OpStage::kAttention},
                splits, group_bits);
}

}  // namespace hadal::gpu
