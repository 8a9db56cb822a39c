// mHC in two kernels. The first applies hc_post and projects the new streams by `fn`, split over
// slices of the hidden width. The second adds up the slices and finishes hc_pre. The norm before
// `fn` is one factor per token, so it is applied after the projection.
//
// Only the next connection reads `mix`. In a graph, a third kernel makes it beside the sublayer.
#include <algorithm>

#include "backend/gpu/core/block.cuh"
#include "backend/gpu/ops.h"
#include "backend/gpu/rows/hyper_connect.cuh"
#include "base/error.h"

namespace hadal::gpu {
namespace {

// What a slice contributes to a token: its projections, its sum of squares, and padding.
constexpr int kSquares = kFnRows;
constexpr int kSumsWidth = kFnRows + 4;

constexpr int kSliceWarps = 4;
constexpr int kSliceThreads = kSliceWarps * kWarpSize;
constexpr int kSliceColumns = kSliceWarps * 32;
constexpr int kTileTokens = 8;
constexpr int kMixesPerBlock = 4;
constexpr int kMaxWidth = 8192;
constexpr int kRuns = kMaxWidth / 8 / kMaxBlockThreads;

__device__ float SumOfSquares(const uint4 (&x)[kStreams]) {
  float squares[kStreams] = {};
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) {
    float values[8];
    Unpack8(x[stream], values);
    for (const float value : values) squares[stream] += value * value;
  }
  return (squares[0] + squares[1]) + (squares[2] + squares[3]);
}

// A block keeps one slice of `fn` in registers, fetched while the sublayer still runs, and walks
// over tiles of eight tokens. Prefill is bound by reading and writing the streams.
// slice_sums: [T, slices, kSumsWidth].
__global__ void __launch_bounds__(kSliceThreads, 3)
    MixAndProjectKernel(HyperConnectArgs args, float* slice_sums, bool rehearses) {
  // Tiles alternate between two buffers, so that one barrier per tile is enough.
  __shared__ __align__(16) float warp_sums[2][kSliceWarps][kTileTokens][kSumsWidth];
  AdmitNextKernel();
  const int width = args.streams.cols / kStreams;
  const int num_tokens = args.streams.rows;
  const int column = blockIdx.x * kSliceColumns + WarpIndex() * 32 + LaneIndex() % 4 * 8;
  const int step = gridDim.y * kTileTokens;
  const FnSlice fn(args, width, column);

  int side = 0;
  const auto take_tile = [&](int first, bool live) {
    const int token = first + LaneIndex() / 4;
    uint4 x[kStreams] = {};
    if (token < num_tokens && column < width) {
      Bf16* streams = args.streams.Row<Bf16>(token) + column;
      for (int i = 0; i < kStreams; ++i) x[i] = *reinterpret_cast<uint4*>(streams + i * width);
      if (token + step < num_tokens) {
        for (int i = 0; i < kStreams; ++i)
          Prefetch(streams + step * args.streams.stride + i * width);
        if (!args.y.absent()) Prefetch(args.y.Row<Bf16>(token + step) + column);
      }
      if (!args.y.absent()) {
        MixStreams(args.mix.Row<float>(token), args.y.Row<Bf16>(token) + column, x);
        for (int i = 0; i < kStreams && live; ++i)
          *reinterpret_cast<uint4*>(streams + i * width) = x[i];
      }
    }
    if (args.fn_rows == 0) return;

    auto& sums = warp_sums[side];
    side ^= 1;
    fn.Project(x, sums[WarpIndex()]);
    // The four lanes of a token also fill the padding.
    sums[WarpIndex()][LaneIndex() / 4][kSquares + LaneIndex() % 4] = WarpSum<4>(SumOfSquares(x));
    __syncthreads();
    const int row = threadIdx.x / (kSumsWidth / 4);
    const int quad = threadIdx.x % (kSumsWidth / 4);
    if (row < kTileTokens && first + row < num_tokens) {
      float4 total = {};
      for (const auto& warp : sums) {
        const float4 part = reinterpret_cast<const float4*>(warp[row])[quad];
        total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
      }
      float* out = slice_sums + (int64_t{first + row} * gridDim.x + blockIdx.x) * kSumsWidth;
      if (live) reinterpret_cast<float4*>(out)[quad] = total;
    }
  };
  AwaitInputsAndRun(rehearses, [&](bool live) {
    for (int first = blockIdx.y * kTileTokens; first < num_tokens; first += step)
      take_tile(first, live);
  });
}

// One warp writes a token's row of `mix`. Lane i adds up the slices for logit i, and the lane after
// those their squares.
__device__ void WriteMix(const HyperConnectArgs& args, const float* slice_sums, int slices,
                         int64_t token, bool leaves_logits) {
  static_assert(kStreams + kHyperMixWidth == kSquares);
  const int row = min(kStreams + LaneIndex(), kSquares);
  const float base = row < kFnRows ? args.base[row] : 0;
  const float scale = args.scale[min(row / kStreams, 2)];
  AwaitInputs();
  const float* parts = slice_sums + token * slices * kSumsWidth + row;
  constexpr int kAtOnce = 32;
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < slices; first += kAtOnce) {
    float some[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      some[i] = first + i < slices ? parts[(first + i) * kSumsWidth] : 0;
#pragma unroll
    for (const float part : some) sum += part;
  }
  const float logit =
      base + scale * NormFactor(args, __shfl_sync(kAllLanes, sum, kHyperMixWidth)) * sum;
  if (leaves_logits) {
    if (LaneIndex() < kHyperMixWidth) args.mix.Row<float>(token)[LaneIndex()] = logit;
    return;
  }
  float logits[kHyperMixWidth];
#pragma unroll
  for (int i = 0; i < kHyperMixWidth; ++i) logits[i] = __shfl_sync(kAllLanes, logit, i);
  FinishMix(args, logits, token, LaneIndex() == 0);
}

// One thread turns a token's logits into its row of `mix`, in place.
__global__ void SinkhornKernel(HyperConnectArgs args) {
  BeginKernel();
  const int token = blockIdx.x * kWarpSize + threadIdx.x;
  if (token >= args.streams.rows) return;
  float logits[kHyperMixWidth];
#pragma unroll
  for (int i = 0; i < kHyperMixWidth; ++i) logits[i] = args.mix.Row<float>(token)[i];
  FinishMix(args, logits, token, true);
}

// The weights with which a block collapses a token's streams, in PreWeights::kOwn.
class OwnWeights {
 public:
  // Reads only weights.
  __device__ explicit OwnWeights(const HyperConnectArgs& args) {
    if (args.fn_rows == 0) return;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) logits_[i] = args.base[i];
    scale_ = args.scale[0];
  }

  // Each warp adds up the slices for itself.
  __device__ void Find(const HyperConnectArgs& args, const float* slice_sums, int slices,
                       int64_t token) {
    float sums[kStreams] = {};
    float squares = 0;
#pragma unroll
    for (int first = 0; first < kMaxWidth / kSliceColumns; first += kWarpSize) {
      const bool present = first + LaneIndex() < slices;
      const float* row = slice_sums + (token * slices + first + LaneIndex()) * kSumsWidth;
      squares += present ? row[kSquares] : 0;
      const float4 part = present ? *reinterpret_cast<const float4*>(row) : float4{};
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
    const float factor = scale_ * NormFactor(args, WarpSum(squares));
#pragma unroll
    for (int i = 0; i < kStreams; ++i) logits_[i] += factor * WarpSum(sums[i]);
  }
  __device__ float Of(const HyperConnectArgs& args, int stream) const {
    return Sigmoid(logits_[stream]) + args.hc_eps;
  }

 private:
  float logits_[kStreams];
  float scale_;
};

// The same in the other modes. It passes the connection's own weights on.
class DelayedWeights {
 public:
  __device__ explicit DelayedWeights(const HyperConnectArgs& args) : own_(args) {}

  __device__ void Find(const HyperConnectArgs& args, const float* slice_sums, int slices,
                       int64_t token) {
    float* carried = args.carried.Row<float>(token);
    if (args.pre_weights == PreWeights::kCarried) {
      for (int i = 0; i < kStreams; ++i) weights_[i] = carried[i];
    }
    if (args.fn_rows == 0) return;
    own_.Find(args, slice_sums, slices, token);
    __syncthreads();  // Every thread has read what is replaced.
    if (threadIdx.x != 0) return;
    for (int i = 0; i < kStreams; ++i) carried[i] = own_.Of(args, i);
  }
  __device__ float Of(const HyperConnectArgs& /*args*/, int stream) const {
    return weights_[stream];
  }

 private:
  OwnWeights own_;
  float weights_[kStreams] = {1, 0, 0, 0};
};

// A block collapses and normalises a token's streams, kRuns runs of eight columns to a thread.
template <typename Weights>
__device__ void Collapse(const HyperConnectArgs& args, const float* slice_sums, int slices,
                         int64_t token) {
  const int width = args.streams.cols / kStreams;
  const auto column = [](int run) -> int { return 8 * (run * blockDim.x + threadIdx.x); };
  Weights weights(args);
  float gains[kRuns][8];
  for (int run = 0; run < kRuns; ++run) {
    for (float& gain : gains[run]) gain = 1;
    if (column(run) < width && args.norm.gain != nullptr && args.normalizes) {
      Load8(args.norm.gain + column(run), gains[run]);
    }
  }
  AwaitInputs();
  uint4 x[kRuns][kStreams] = {};
  for (int run = 0; run < kRuns; ++run) {
    if (column(run) >= width) continue;
    const Bf16* streams = args.streams.Row<Bf16>(token) + column(run);
    for (int i = 0; i < kStreams; ++i) {
      x[run][i] = *reinterpret_cast<const uint4*>(streams + i * width);
    }
  }
  weights.Find(args, slice_sums, slices, token);
  float collapsed[kRuns][8] = {};
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) {
    const float weight = weights.Of(args, stream);
    for (int run = 0; run < kRuns; ++run) {
      float values[8];
      Unpack8(x[run][stream], values);
      for (int i = 0; i < 8; ++i) collapsed[run][i] += weight * values[i];
    }
  }
  float squares = 0;
  for (const auto& run : collapsed) {
    for (const float value : run) squares += value * value;
  }
  const float factor =
      args.normalizes ? rsqrtf(__fdividef(BlockSum(squares), width) + args.norm.eps) : 1;
  for (int run = 0; run < kRuns; ++run) {
    for (int i = 0; i < 8; ++i) collapsed[run][i] *= factor * gains[run][i];
    if (column(run) < width) Store8(args.out.Row<Bf16>(token) + column(run), collapsed[run]);
  }
}

// The first `mix_blocks` blocks run Sinkhorn, the longest chain, beside those that collapse. These
// start from the last token, whose streams are most likely still in L2.
template <typename Weights>
__global__ void __launch_bounds__(kMaxBlockThreads)
    FinishKernel(HyperConnectArgs args, const float* slice_sums, int slices, int mix_blocks,
                 bool leaves_logits) {
  AdmitNextKernel();
  if (blockIdx.x >= mix_blocks) {
    Collapse<Weights>(args, slice_sums, slices, gridDim.x - 1 - blockIdx.x);
    return;
  }
  const int token = blockIdx.x * kMixesPerBlock + WarpIndex();
  if (WarpIndex() < kMixesPerBlock && token < args.streams.rows) {
    WriteMix(args, slice_sums, slices, token, leaves_logits);
  } else {
    AwaitInputs();
  }
}

void Connect(Stream& stream, const HyperConnectArgs& args, bool leaves_logits) {
  const int num_tokens = args.streams.rows;
  const int width = args.streams.cols / kStreams;
  const int slices = CeilDiv(width, kSliceColumns);
  Scratch scratch(stream);
  float* slice_sums = scratch.Take<float>(int64_t{num_tokens} * slices * kSumsWidth);
  const bool rehearses = stream.early_launch() && num_tokens <= kTileTokens;
  const int walkers =
      std::min(CeilDiv(num_tokens, kTileTokens), std::max(3 * stream.num_sms() / slices, 1));
  stream.Launch(MixAndProjectKernel, {dim3(slices, walkers), kSliceThreads}, args, slice_sums,
                rehearses);
  if (!args.collapses()) return;

  const int mix_blocks = args.fn_rows == kFnRows ? CeilDiv(num_tokens, kMixesPerBlock) : 0;
  const int threads =
      std::max(RoundUp(CeilDiv(width / 8, kRuns), kWarpSize), kMixesPerBlock * kWarpSize);
  const auto finish = args.pre_weights == PreWeights::kOwn ? FinishKernel<OwnWeights>
                                                           : FinishKernel<DelayedWeights>;
  stream.Launch(finish, {dim3(mix_blocks + num_tokens), dim3(threads)}, args, slice_sums, slices,
                mix_blocks, leaves_logits);
}

}  // namespace

void HyperConnect(Stream& stream, const HyperConnectArgs& args) {
  if (const int width = args.streams.cols / kStreams; width > kMaxWidth) {
    Fail(ErrorCode::kUnsupported, "mHC on the GPU takes a hidden size of at most {}, not {}",
         kMaxWidth, width);
  }
  stream.Join();
  if (const auto tuned = stream.chip().connect_many; tuned != nullptr && tuned(stream, args))
    return;
  const bool forks = stream.forks() && args.fn_rows == kFnRows;
  Connect(stream, args, forks);
  if (!forks) return;
  stream.Fork([&] {
    stream.Launch(SinkhornKernel, {dim3(CeilDiv(args.streams.rows, kWarpSize)), kWarpSize}, args);
  });
}

}  // namespace hadal::gpu
