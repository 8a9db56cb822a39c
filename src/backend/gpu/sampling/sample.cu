// Sampling as an arg-max with Gumbel noise, in one kernel and without sorting.
//
// A row is split among blocks, and the last one to finish merges their results. That settles every
// row without a cut, and every row whose winner is clearly inside its cuts. For the others, that
// block finds the cuts by radix selection and draws again among the tokens that they keep.
#include <algorithm>

#include "backend/gpu/ops.h"
#include "backend/gpu/sampling/candidate.cuh"

namespace hadal::gpu {
namespace {

constexpr int kThreads = kMaxBlockThreads;
constexpr int kMinSliceTokens = 2 * kThreads;
constexpr int kRowsAtOnce = 256;

// The noise spans less than 20, so a token this far below the best one never wins, and all such
// tokens together have no mass that counts.
constexpr float kFarthest = 32;
constexpr float kColdest = 1e-20F;  // A lower temperature could make logits overflow.

struct SliceResult {
  Candidate drawn;
  Candidate likeliest;
};

// Blocks are [slice, row].
struct Split {
  int slice_tokens;
  SliceResult* results;  // [rows, slices]
  int32_t* counters;     // [rows]

  __device__ int begin() const { return blockIdx.x * slice_tokens; }
  __device__ int end(int vocabulary) const { return min(begin() + slice_tokens, vocabulary); }

  // Takes each thread's best. True in the block that then holds the whole row's in `result`.
  __device__ bool Merge(SliceResult& result) const {
    result = {BlockMax(result.drawn), BlockMax(result.likeliest)};
    if (gridDim.x == 1) return true;
    SliceResult* row = results + blockIdx.y * gridDim.x;
    if (threadIdx.x == 0) row[blockIdx.x] = result;
    if (!ArrivesLast(counters + blockIdx.y, gridDim.x)) return false;
    for (int slice = LaneIndex(); slice < gridDim.x; slice += kWarpSize) {
      result = {max(result.drawn, __ldcg(&row[slice].drawn)),
                max(result.likeliest, __ldcg(&row[slice].likeliest))};
    }
    result = {WarpMax(result.drawn), WarpMax(result.likeliest)};
    return true;
  }
};

__device__ float GumbelNoise(const SlotSampling& settings, int position, int token) {
  return -logf(-logf(SamplingUniform(settings.seed, position, token)));
}

// Copies this block's slice of `logits` to `out` with the slot's biases. A token stays with the
// same thread throughout, so that repeats add up in order and no barrier is needed.
__device__ void ApplyBiases(const float* logits, const LogitBias* biases, int count, int position,
                            int begin, int end, float* out) {
  ForEachLogit(logits, begin + threadIdx.x, end, kThreads,
               [&](int token, float logit) { out[token] = logit; });
  for (int i = 0; i < count; ++i) {
    const int token = biases[i].token;
    if (token < begin || token >= end || (token - begin) % kThreads != threadIdx.x) continue;
    if (position < biases[i].until_position) out[token] += biases[i].bias;
  }
}

__device__ float Penalize(const SampleArgs& args, const SlotSampling& settings, int row, int slot,
                          int token, float logit) {
  int count = args.token_counts.Row<int32_t>(slot)[token];
  for (int back = 0; back < row % args.rows_per_sequence; ++back) {
    if (args.tokens[row - back] == token) count += kSeenInOutput;
  }
  if (count == 0) return logit;
  logit = logit > 0 ? logit / settings.repetition_penalty : logit * settings.repetition_penalty;
  const int generated = count / kSeenInOutput;
  if (generated == 0) return logit;
  return logit - settings.presence_penalty - settings.frequency_penalty * generated;
}

// A row's logits after the temperature, seen as distances below the best one.
class Distribution {
 public:
  __device__ Distribution(const float* logits, int vocabulary, float peak)
      : logits_(logits), vocabulary_(vocabulary), peak_(peak) {}

  // Each cut keeps the likeliest token. They are applied in this order.
  __device__ void KeepBest(int count) {
    Narrow([](float) { return 1U; }, [&](uint64_t total) { return min(total, uint64_t(count)); });
  }
  __device__ void KeepMass(float share) {
    Narrow([](float distance) { return MassAt(distance); },
           [&](uint64_t total) { return MassWithin(share, total); });
  }
  __device__ void KeepRatio(float ratio) { floor_ = max(floor_, KeyAt(fmaxf(-logf(ratio), 0.0F))); }

  // Whether KeepMass() would keep a token, in one pass.
  __device__ bool MassIncludes(float share, float logit) const {
    const uint32_t own_key = KeyAt(peak_ - logit);
    uint64_t above = 0;
    uint64_t total = 0;
    ForEachKept([&](int, float other, uint32_t key) {
      const uint32_t mass = MassAt(peak_ - other);
      total += mass;
      above += key > own_key ? mass : 0;
    });
    return BlockScan(above).total < MassWithin(share, BlockScan(total).total);
  }

  // Calls visit(token, logit, key) for this thread's share of the tokens that are kept.
  template <typename Visit>
  __device__ void ForEachKept(Visit visit) const {
    constexpr int kInFlight = 4;
    for (int first = 4 * threadIdx.x; first < vocabulary_; first += kInFlight * 4 * kThreads) {
      float4 runs[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int token = first + i * 4 * kThreads;
        if (token < vocabulary_) runs[i] = __ldcg(reinterpret_cast<const float4*>(logits_ + token));
      }
#pragma unroll
      for (int i = 0; i < 4 * kInFlight; ++i) {
        const float4& run = runs[i / 4];
        const float logit = i % 4 == 0 ? run.x : i % 4 == 1 ? run.y : i % 4 == 2 ? run.z : run.w;
        const int token = first + i / 4 * 4 * kThreads + i % 4;
        const uint32_t key = KeyAt(peak_ - logit);
        if (token < vocabulary_ && key >= floor_) visit(token, logit, key);
      }
    }
  }

 private:
  // Fixed point spreads the tokens over the bins, where a float's leading bits would crowd a few.
  // The conversion saturates, so the key is 0 from kFarthest on.
  __device__ static uint32_t KeyAt(float distance) {
    return ~__float2uint_rz(distance * (0x1p32F / kFarthest));
  }

  __device__ static uint32_t MassAt(float distance) {
    return __float2uint_rn(__expf(-distance) * 0x1p31F);
  }
  __device__ static uint64_t MassWithin(float share, uint64_t total) {
    return max(uint64_t{1}, uint64_t(ceil(double{fmaxf(share, 0.0F)} * total)));
  }

  template <typename Weigh, typename Target>
  __device__ void Narrow(Weigh weigh, Target target_of) {
    const auto visit = [&](auto add) {
      ForEachKept([&](int, float logit, uint32_t key) { add(key, weigh(peak_ - logit)); });
    };
    floor_ = max(floor_, FindCut(Bins(), visit, target_of).key);
  }

  __device__ static uint64_t (&Bins())[kRadixBins] {
    __shared__ uint64_t bins[kRadixBins];
    return bins;
  }

  const float* logits_;
  int vocabulary_;
  float peak_;
  uint32_t floor_ = 1;
};

// adjusted: [rows, vocabulary], f32, rows on 16-byte boundaries.
__global__ void __launch_bounds__(kThreads)
    SampleKernel(SampleArgs args, int first_row, Split split, Tensor adjusted) {
  BeginKernel();
  const int row = first_row + blockIdx.y;
  const int slot = args.slots[row];
  const int position = args.positions[row];
  const SlotSampling settings = args.settings[slot];
  const int vocabulary = args.logits.cols;
  const int end = split.end(vocabulary);
  const bool greedy = !(settings.temperature > 0);
  const bool cuts = !greedy && (settings.top_k > 0 || settings.top_p < 1 || settings.min_p > 0);
  const bool penalizes = settings.repetition_penalty != 1 || settings.presence_penalty != 0 ||
                         settings.frequency_penalty != 0;
  const float* logits = args.logits.Row<float>(row);
  float* saved = adjusted.Row<float>(blockIdx.y);
  if (settings.num_biases > 0) {
    ApplyBiases(logits, args.biases + slot * kMaxLogitBiases, settings.num_biases, position,
                split.begin(), end, saved);
    logits = saved;
  }
  const uint32_t* mask = args.MaskOf(row);
  SliceResult best = {kNoCandidate, kNoCandidate};
  ForEachLogit(logits, split.begin() + threadIdx.x, end, kThreads, [&](int token, float logit) {
    if (mask != nullptr && !MaskAllows(mask, token)) {
      if (cuts) saved[token] = -kInfinity;
      return;
    }
    if (penalizes) logit = Penalize(args, settings, row, slot, token, logit);
    if (!greedy) {
      logit = fmaxf(logit / fmaxf(settings.temperature, kColdest), -kInfinity);
      best.drawn =
          max(best.drawn, MakeCandidate(logit + GumbelNoise(settings, position, token), token));
      if (cuts) saved[token] = logit;
    }
    best.likeliest = max(best.likeliest, MakeCandidate(logit, token));
  });
  if (!split.Merge(best)) return;

  const float peak = ValueOf(best.likeliest);
  Distribution distribution(saved, vocabulary, peak);
  const auto drawn_is_kept = [&] {
    if (TokenOf(best.drawn) == TokenOf(best.likeliest)) return true;
    return settings.top_k <= 0 && settings.min_p <= 0 &&
           distribution.MassIncludes(settings.top_p, __ldcg(saved + TokenOf(best.drawn)));
  };
  if (cuts && isfinite(peak) && !drawn_is_kept()) {
    if (settings.top_k > 0) distribution.KeepBest(settings.top_k);
    if (settings.top_p < 1) distribution.KeepMass(settings.top_p);
    if (settings.min_p > 0) distribution.KeepRatio(settings.min_p);
    Candidate drawn = kNoCandidate;
    distribution.ForEachKept([&](int token, float logit, uint32_t) {
      drawn = max(drawn, MakeCandidate(logit + GumbelNoise(settings, position, token), token));
    });
    best.drawn = BlockMax(drawn);
  }
  // An empty mask leaves kNoCandidate, whose token is -1.
  if (threadIdx.x == 0) args.sampled[row] = max(TokenOf(greedy ? best.likeliest : best.drawn), 0);
}

__global__ void __launch_bounds__(kThreads)
    ArgMaxKernel(ArgMaxArgs args, int first_row, Split split) {
  BeginKernel();
  const int row = first_row + blockIdx.y;
  SliceResult best = {kNoCandidate, kNoCandidate};
  ForEachLogit(args.logits.Row<float>(row), split.begin() + threadIdx.x,
               split.end(args.logits.cols), kThreads, [&](int token, float logit) {
                 best.likeliest = max(best.likeliest, MakeCandidate(logit, token));
               });
  if (split.Merge(best) && threadIdx.x == 0) args.out[row] = TokenOf(best.likeliest);
}

// Calls launch(shape, first_row, split) for each run of kRowsAtOnce rows.
template <typename Launch>
void ForEachRowRun(Stream& stream, const Tensor& logits, Launch launch) {
  const int vocabulary = logits.cols;
  Scratch scratch(stream);
  auto* results = scratch.Take<SliceResult>(stream.num_sms());
  for (int first_row = 0; first_row < logits.rows; first_row += kRowsAtOnce) {
    const int rows = std::min<int>(kRowsAtOnce, logits.rows - first_row);
    const int slices = std::clamp(stream.num_sms() / rows, 1, CeilDiv(vocabulary, kMinSliceTokens));
    const Split split = {RoundUp(CeilDiv(vocabulary, slices), kWarpSize), results,
                         stream.counters()};
    launch(LaunchShape{dim3(slices, rows), kThreads}, first_row, split);
  }
}

}  // namespace

void Sample(Stream& stream, const SampleArgs& args) {
  const int64_t rows = std::min<int64_t>(args.logits.rows, kRowsAtOnce);
  const int64_t stride = RoundUp(args.logits.cols, 4);
  Scratch scratch(stream);
  const Tensor adjusted =
      Tensor::Dense(scratch.Take<float>(rows * stride), DType::kF32, rows, stride);
  ForEachRowRun(stream, args.logits, [&](const LaunchShape& shape, int first_row, Split split) {
    stream.Launch(SampleKernel, shape, args, first_row, split, adjusted);
  });
}

void ArgMax(Stream& stream, const ArgMaxArgs& args) {
  ForEachRowRun(stream, args.logits, [&](const LaunchShape& shape, int first_row, Split split) {
    stream.Launch(ArgMaxKernel, shape, args, first_row, split);
  });
}

}  // namespace hadal::gpu
