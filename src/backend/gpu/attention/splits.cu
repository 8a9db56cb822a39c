// Plans the pieces of a small batch's keys, and merges their softmax sums into the output.
#include <algorithm>

#include "backend/gpu/attention/entries.cuh"
#include "backend/gpu/attention/splits.cuh"
#include "backend/gpu/ops.h"

namespace hadal::gpu {
namespace {

// So few units get equal numbers of pieces: one of them can still use a good part of the chip, and
// its blocks start sooner.
constexpr int kMaxEvenUnits = 4;
// A batch that fills the chip this many times over is not cut.
constexpr int kUnsplitRounds = 4;

constexpr int kMergeThreads = 256;
constexpr int kMergeBlocksPerSm = 4;
constexpr int kMergeLoads = 5;
constexpr int kMaxMergeGroups = 16;

// A warp takes some runs of eight columns, and its groups of lanes divide the pieces. The time goes
// to one load and to the instructions after it, so these are few and have no branches.
class Merger {
 public:
  __device__ Merger(const Splits& splits, int block, int group_bits)
      : runs_(kWarpSize >> group_bits), step_(1 << group_bits), group_(LaneIndex() / runs_) {
    const int run = (block * kMergeThreads / kWarpSize + WarpIndex()) * runs_ + LaneIndex() % runs_;
    column_ = run % (splits.width / 8) * 8;
    row_ = run / (splits.width / 8);
    out_ = OutputRow(splits, blockIdx.y, row_);
    if (out_ == nullptr) row_ = 0;
  }

  // From the `count` pieces from `first_piece` on. Loads reach as far as `end`, so that with a
  // known number of pieces they need not wait to learn which did work.
  __device__ void Load(const Splits& splits, int first_piece, int count, int end) {
    const int first = splits.FirstPlace(first_piece, end, row_);
    int piece = group_;
    do {
      float log_sums[kMergeLoads];
      uint4 partials[kMergeLoads];
#pragma unroll
      for (int i = 0; i < kMergeLoads; ++i) {
        const int at = first + min(piece + i * step_, end - 1);
        log_sums[i] = splits.log_sums[at];
        partials[i] =
            *reinterpret_cast<const uint4*>(splits.partials + (at * splits.width + column_));
      }
#pragma unroll
      for (int i = 0; i < kMergeLoads; ++i) {
        if (piece + i * step_ >= count) log_sums[i] = -kInfinity, partials[i] = {};
      }
      Add(log_sums, partials);
      piece += kMergeLoads * step_;
    } while (piece < count);
  }

  // The whole warp calls these.
  __device__ void Finish() {
    if (step_ > 1) {
      float peak = peak_;
#pragma unroll 1
      for (int lane = runs_; lane < kWarpSize; lane *= 2) {
        peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, lane));
      }
      Raise(peak);
#pragma unroll 1
      for (int lane = runs_; lane < kWarpSize; lane *= 2) {
        for (float& value : values_) value += __shfl_xor_sync(kAllLanes, value, lane);
        sum_ += __shfl_xor_sync(kAllLanes, sum_, lane);
      }
    }
    const float normalizer = FastReciprocal(sum_);
    for (float& value : values_) value *= normalizer;
  }
  __device__ void TakeLonePiece() {
    if (out_ != nullptr && group_ == 0) Load8(out_ + column_, values_);
  }
  __device__ void Round() { RoundLikeWindowFp8(values_); }
  __device__ void Store() const {
    if (out_ != nullptr && group_ == 0) Store8(out_ + column_, values_);
  }

 private:
  __device__ void Raise(float peak) {
    const float decay = Exp2(peak_ - peak);
    peak_ = peak;
    sum_ *= decay;
    for (float& value : values_) value *= decay;
  }

  __device__ void Add(const float (&log_sums)[kMergeLoads], const uint4 (&partials)[kMergeLoads]) {
    float peak = peak_;
    for (const float log_sum : log_sums) peak = fmaxf(peak, log_sum);
    Raise(peak);
#pragma unroll
    for (int i = 0; i < kMergeLoads; ++i) {
      const float weight = Exp2(log_sums[i] - peak);
      float partial[8];
      Unpack8(partials[i], partial);
      for (int j = 0; j < 8; ++j) values_[j] += partial[j] * weight;
      sum_ += weight;
    }
  }

  int runs_;
  int step_;
  int group_;
  int row_;
  int column_;
  Bf16* out_;
  float values_[8] = {};
  float peak_ = kNoScore;
  float sum_ = 0;
};

// The grid is shares of a unit, and units.
__global__ void __launch_bounds__(kMergeThreads)
    MergeEvenKernel(Splits splits, int group_bits, bool rounds) {
  AdmitNextKernel();
  Merger merger(splits, blockIdx.x, group_bits);
  AwaitInputs();
  const int count = splits.ranges[blockIdx.y].y;
  merger.Load(splits, blockIdx.y * splits.even_pieces, count, splits.even_pieces);
  if (count == 1 && !rounds) return;  // A lone piece has written `out` itself.
  count == 1 ? merger.TakeLonePiece() : merger.Finish();
  if (rounds) merger.Round();
  merger.Store();
}

// In a large batch most units have a lone piece. So that finding that out takes a single round of
// blocks, each has several of a unit's `shares`.
__global__ void __launch_bounds__(kMergeThreads)
    MergeDealtKernel(Splits splits, int group_bits, int shares) {
  BeginKernel();
  const int2 range = splits.ranges[blockIdx.y];
  for (int share = blockIdx.x; range.y > 1 && share < shares; share += gridDim.x) {
    Merger merger(splits, share, group_bits);
    merger.Load(splits, range.x, range.y, range.y);
    merger.Finish();
    merger.Store();
  }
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

void MergeSplits(Stream& stream, const Splits& splits, bool rounds) {
  if (splits.even_pieces == 1) return rounds ? RoundHeads(stream, splits.out) : void();
  const int typical_pieces = std::max(splits.even_pieces, splits.shared_pieces / splits.units);
  int group_bits = 0;  // Rounding needs four adjacent runs in a warp.
  while (kMergeLoads << group_bits < typical_pieces &&
         1 << group_bits < kMaxMergeGroups >> rounds) {
    ++group_bits;
  }
  const int shares = CeilDiv(splits.unit_rows() * (splits.width / 8) << group_bits, kMergeThreads);
  LaunchShape shape = {
      .grid = dim3(shares, splits.units), .block = kMergeThreads, .stage = OpStage::kAttention};
  if (splits.even_pieces > 0)
    return stream.Launch(MergeEvenKernel, shape, splits, group_bits, rounds);
  shape.grid.x = std::min(shares, CeilDiv(kMergeBlocksPerSm * stream.num_sms(), splits.units));
  stream.Launch(MergeDealtKernel, shape, splits, group_bits, shares);
  if (rounds) RoundHeads(stream, splits.out);
}

}  // namespace hadal::gpu
