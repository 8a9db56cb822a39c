// mHC for many tokens, in one pass over the streams.
//
// Work split: a block keeps 256 columns of `fn` in registers, and the blocks of all such slices,
// a crew, walk over the same tiles of eight tokens. Eight warps apply hc_post to a tile, project
// it, and keep it in shared memory. Meanwhile four couriers, a tile each, exchange the sums with
// the rest of the crew. The streams' products with each other are among those sums, so they also
// give the norm of the collapsed streams, and a block can finish its own columns a few tiles later.
//
// Speed: bound by the mixers, not yet by memory. A crew's blocks wait for each other, so they are
// adjacent in the grid.
#include <algorithm>

#include "backend/gpu/core/sm90.cuh"
#include "backend/gpu/rows/hyper_connect.cuh"
#include "backend/gpu/rows/sm90/connect_many.h"

namespace hadal::gpu::sm90 {
namespace {

constexpr int kMixers = 8;
constexpr int kCouriers = 4;
constexpr int kThreads = (kMixers + kCouriers) * kWarpSize;
constexpr int kSliceColumns = kMixers * 32;
constexpr int kTokens = 8;
constexpr int kStages = 9;

// A slice's sums for a token are its projections, and then those of Products().
constexpr int kProducts = 6;
constexpr int kSumsWidth = kFnRows + 2 * kProducts;
constexpr int kQuads = kSumsWidth / 4;

// A mixer's share of a tile. Lane 4g + t has eight columns of token g.
struct WarpStage {
  uint4 streams[kStreams][kWarpSize];
  union {
    struct {
      uint4 y[kWarpSize];
      float mix[kTokens][kHyperMixWidth];
    } inputs;
    float sums[kTokens][kSumsWidth];
  };
};

struct Shared {
  WarpStage stages[kStages][kMixers];
  float4 weights[kStages][kTokens];  // Of the streams, with the norm's factor.
  float2 logit_terms[kFnRows];       // The base and the scale.
  Barrier summed[kStages];
  Barrier weighed[kStages];
};

struct Params {
  HyperConnectArgs args;
  float4* sums;       // [tiles, slices, kTokens, kQuads]
  int32_t* counters;  // [crews]

  __device__ int width() const { return args.streams.cols / kStreams; }
  __device__ int rounds() const {
    return CeilDiv<int>(CeilDiv<int>(args.streams.rows, kTokens) - blockIdx.y, gridDim.y);
  }
  __device__ static int FirstToken(int round) { return (round * gridDim.y + blockIdx.y) * kTokens; }
  __device__ float4* Sums(int round, int slice) const {
    return sums + (int64_t{FirstToken(round)} * gridDim.x + slice * kTokens) * kQuads;
  }
};

// Pair p has streams 0 and 1 times stream p, and from p = 4 on streams 2 and 3 times stream p - 2.
// They are the diagonals of products of the eight tokens with themselves.
__device__ void Products(const uint4 (&x)[kStreams], float* token_sums) {
  const int token = LaneIndex() / 4;
#pragma unroll
  for (int p = 0; p < kProducts; ++p) {
    const uint4 &a = x[p / 4 * 2], &b = x[p / 4 * 2 + 1], &c = x[p < 4 ? p : p - 2];
    float d[4] = {};
    MmaBf16(d, {a.x, b.x, a.y, b.y}, c.x, c.y);
    MmaBf16(d, {a.z, b.z, a.w, b.w}, c.z, c.w);
    if (LaneIndex() % 4 != token / 2) continue;
    reinterpret_cast<float2*>(token_sums + kFnRows)[p] =
        token % 2 == 0 ? float2{d[0], d[2]} : float2{d[1], d[3]};
  }
}

class Mixer {
 public:
  __device__ Mixer(const Params& params, Shared& shared)
      : params_(params),
        args_(params.args),
        shared_(shared),
        column_(blockIdx.x * kSliceColumns + WarpIndex() * 32 + LaneIndex() % 4 * 8) {}

  __device__ void Run() const {
    constexpr int kLag = 4;
    constexpr int kAhead = kStages - kLag;
    const int rounds = params_.rounds();
#pragma unroll 1
    for (int round = 0; round < kAhead; ++round) {
      if (round < rounds) Fetch(round);
      CommitCopies();
    }
    const FnSlice fn(args_, params_.width(), column_);
    float gains[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    if (args_.normalizes && args_.norm.gain != nullptr && column_ < params_.width())
      Load8(args_.norm.gain + column_, gains);
#pragma unroll 1
    for (int round = 0; round < rounds + kLag; ++round) {
      AwaitCopies<kAhead - 1>();
      if (round < rounds) Project(round, fn);
      if (round >= kLag) Collapse(round - kLag, gains);
      if (round + kAhead < rounds) Fetch(round + kAhead);
      CommitCopies();
    }
  }

 private:
  __device__ WarpStage& Stage(int round) const {
    return shared_.stages[round % kStages][WarpIndex()];
  }
  __device__ static int Token(int round) { return Params::FirstToken(round) + LaneIndex() / 4; }
  __device__ bool Exists(int round) const {
    return Token(round) < args_.streams.rows && column_ < params_.width();
  }

  // What does not exist becomes zero.
  __device__ void Fetch(int round) const {
    WarpStage& stage = Stage(round);
    const bool exists = Exists(round);
    const int token = min(Token(round), static_cast<int>(args_.streams.rows) - 1);
    const int column = exists ? column_ : 0;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      CopyAsync16(&stage.streams[i][LaneIndex()],
                  args_.streams.Row<Bf16>(token) + i * params_.width() + column, exists);
    }
    if (args_.y.absent()) return;
    CopyAsync16(&stage.inputs.y[LaneIndex()], args_.y.Row<Bf16>(token) + column, exists);
    for (int i = LaneIndex() % 4 * 4; i < kHyperMixWidth; i += 16)
      CopyAsync16(stage.inputs.mix[LaneIndex() / 4] + i, args_.mix.Row<float>(token) + i);
  }

  __device__ void Project(int round, const FnSlice& fn) const {
    WarpStage& stage = Stage(round);
    uint4 x[kStreams];
#pragma unroll
    for (int i = 0; i < kStreams; ++i) x[i] = stage.streams[i][LaneIndex()];
    if (!args_.y.absent()) {
      __syncwarp();  // A token's lanes fetched its `mix` together.
      if (Exists(round)) {
        MixStreams(stage.inputs.mix[LaneIndex() / 4],
                   reinterpret_cast<const Bf16*>(stage.inputs.y + LaneIndex()), x);
        Bf16* streams = args_.streams.Row<Bf16>(Token(round)) + column_;
#pragma unroll
        for (int i = 0; i < kStreams; ++i) {
          *reinterpret_cast<uint4*>(streams + i * params_.width()) = x[i];
          stage.streams[i][LaneIndex()] = x[i];
        }
      }
      __syncwarp();  // The sums replace the inputs.
    }
    fn.Project(x, stage.sums);
    Products(x, stage.sums[LaneIndex() / 4]);
    __syncwarp();
    if (LaneIndex() == 0) shared_.summed[round % kStages].Arrive();
  }

  __device__ void Collapse(int round, const float (&gains)[8]) const {
    shared_.weighed[round % kStages].Wait(round / kStages % 2);
    const float4 all = shared_.weights[round % kStages][LaneIndex() / 4];
    const float weights[kStreams] = {all.x, all.y, all.z, all.w};
    float collapsed[8] = {};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      float values[8];
      Unpack8(Stage(round).streams[i][LaneIndex()], values);
      for (int c = 0; c < 8; ++c) collapsed[c] += weights[i] * values[c];
    }
    for (int c = 0; c < 8; ++c) collapsed[c] *= gains[c];
    if (Exists(round)) Store8(args_.out.Row<Bf16>(Token(round)) + column_, collapsed);
  }

  const Params& params_;
  const HyperConnectArgs& args_;
  Shared& shared_;
  const int column_;
};

// Sums are exchanged without fences, which would take as long as several tiles. Each block first
// fills its places with this, which no addition gives, and the others read until it is gone.
constexpr uint32_t kMissing = 0xffffffffU;

__device__ uint4 LoadFresh(const float4* quad) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(quad)
               : "memory");
  return words;
}

__device__ void Publish(float4* quad, float4 values) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(quad), "f"(values.x),
               "f"(values.y), "f"(values.z), "f"(values.w)
               : "memory");
}

// Takes every kCouriers-th tile. Lane 4g + t has token g, and every fourth slice from t on.
class Courier {
 public:
  __device__ Courier(const Params& params, Shared& shared)
      : params_(params), args_(params.args), shared_(shared) {}

  __device__ void Run() const {
    const int first = WarpIndex() - kMixers;
    const int rounds = params_.rounds();
    const float missing = __uint_as_float(kMissing);
    for (int round = first; round < rounds; round += kCouriers) {
      for (int quad = LaneIndex(); quad < kTokens * kQuads; quad += kWarpSize)
        Publish(params_.Sums(round, blockIdx.x) + quad, {missing, missing, missing, missing});
    }
    AwaitCrew();
    for (int round = first; round < rounds; round += kCouriers) Exchange(round);
  }

 private:
  __device__ void AwaitCrew() const {
    SyncNamed(1, kCouriers * kWarpSize);
    auto* counter = reinterpret_cast<uint32_t*>(params_.counters) + blockIdx.y;
    if (threadIdx.x == kMixers * kWarpSize) {
      IncrementReleasing(counter);
      while (LoadAcquiring(counter) < gridDim.x) {
      }
      atomicInc(counter, 2 * gridDim.x - 1);  // The last to leave sets it back to 0.
    }
    SyncNamed(1, kCouriers * kWarpSize);
  }

  // Adds up the mixers' sums, gets the crew's, and tells the mixers how to collapse the tile.
  __device__ void Exchange(int round) const {
    const int stage = round % kStages;
    const int token = Params::FirstToken(round) + LaneIndex() / 4;
    const bool writes = LaneIndex() % 4 == 0 && token < args_.streams.rows;
    float4 given = {1, 0, 0, 0};
    if (args_.pre_weights == PreWeights::kCarried && writes) {
      const float* carried = args_.carried.Row<float>(token);
      given = {carried[0], carried[1], carried[2], carried[3]};
    }
    shared_.summed[stage].Wait(round / kStages % 2);
    // This completes the load before another block can replace what it read.
    float4& weights = shared_.weights[stage][LaneIndex() / 4];
    if (LaneIndex() % 4 == 0) weights = given;
    __syncwarp();
    for (int quad = LaneIndex(); quad < kTokens * kQuads; quad += kWarpSize) {
      float4 total = {};
#pragma unroll
      for (const WarpStage& mixer : shared_.stages[stage]) {
        const float4 part = reinterpret_cast<const float4*>(mixer.sums)[quad];
        total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
      }
      Publish(params_.Sums(round, blockIdx.x) + quad, total);
    }
    for (int slice = LaneIndex(); slice < gridDim.x; slice += kWarpSize) {
      while (LoadFresh(params_.Sums(round, slice) + kTokens * kQuads - 1).w == kMissing) {
      }
    }
    __syncwarp();

    float sums[2 * kProducts + kStreams];
    Gather<4>(round, kFnRows / 4, sums);
    const float squares = sums[0] + sums[3] + sums[8] + sums[11];
    const float factor = rsqrtf(__fdividef(squares, args_.streams.cols) + args_.norm.eps);
    float own[kStreams];
#pragma unroll
    for (int i = 0; i < kStreams; ++i)
      own[i] = Sigmoid(Logit(i, factor * sums[2 * kProducts + i])) + args_.hc_eps;
    if (LaneIndex() % 4 == 0)
      weights = Normalised(
          args_.pre_weights == PreWeights::kOwn ? float4{own[0], own[1], own[2], own[3]} : given,
          sums);
    __syncwarp();
    if (LaneIndex() == 0) shared_.weighed[stage].Arrive();

    // The blocks take turns to write what the whole crew has now read.
    if (round % gridDim.x != blockIdx.x) return;
#pragma unroll
    for (int i = 0; writes && args_.pre_weights != PreWeights::kOwn && i < kStreams; ++i)
      args_.carried.Row<float>(token)[i] = own[i];
    float logits[kHyperMixWidth];
    Gather<2>(round, 1, logits);
#pragma unroll
    for (int i = 0; i < kHyperMixWidth; ++i) logits[i] = Logit(kStreams + i, factor * logits[i]);
    FinishMix(args_, logits, token, writes);
  }

  // The token's sums over all slices, from quad `first` on and round to the start.
  template <int kAtOnce, int kCount>
  __device__ HADAL_INLINE void Gather(int round, int first, float (&sums)[kCount]) const {
    uint32_t largest;
    do {
      largest = 0;
#pragma unroll
      for (float& sum : sums) sum = 0;
#pragma unroll 1
      for (int done = 0; done < gridDim.x; done += 4 * kAtOnce) {
        uint4 parts[kAtOnce][kCount / 4] = {};
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int slice = done + 4 * i + LaneIndex() % 4;
          const float4* quads = params_.Sums(round, slice) + LaneIndex() / 4 * kQuads;
#pragma unroll
          for (int q = 0; q < kCount / 4; ++q) {
            if (slice < gridDim.x) parts[i][q] = LoadFresh(quads + (first + q) % kQuads);
          }
        }
#pragma unroll
        for (int i = 0; i < kAtOnce * kCount; ++i) {
          const uint4& part = parts[i / kCount][i % kCount / 4];
          const uint32_t word = i % 4 == 0   ? part.x
                                : i % 4 == 1 ? part.y
                                : i % 4 == 2 ? part.z
                                             : part.w;
          largest = max(largest, word);
          sums[i % kCount] += __uint_as_float(word);
        }
      }
    } while (__any_sync(kAllLanes, largest == kMissing));
#pragma unroll
    for (float& sum : sums) sum = WarpSum<4>(sum);
  }

  __device__ float Logit(int row, float projection) const {
    return shared_.logit_terms[row].x + shared_.logit_terms[row].y * projection;
  }

  // The weights times the norm's factor for the streams that they collapse.
  __device__ float4 Normalised(float4 weights, const float* products) const {
    if (!args_.normalizes) return weights;
    const float w[kStreams] = {weights.x, weights.y, weights.z, weights.w};
    float squares = 0;
#pragma unroll
    for (int p = 0; p < kProducts; ++p) {
      const float pair = w[p / 4 * 2] * products[2 * p] + w[p / 4 * 2 + 1] * products[2 * p + 1];
      squares += (p / 2 == 1 ? 2 : 1) * w[p < 4 ? p : p - 2] * pair;
    }
    const float factor = rsqrtf(__fdividef(fmaxf(squares, 0), params_.width()) + args_.norm.eps);
    return {w[0] * factor, w[1] * factor, w[2] * factor, w[3] * factor};
  }

  const Params& params_;
  const HyperConnectArgs& args_;
  Shared& shared_;
};

// The grid is [slices, crews].
__global__ void __launch_bounds__(kThreads, 1)
    ConnectManyKernel(const __grid_constant__ Params params) {
  auto& shared = *DynamicShared<Shared>();
  if (threadIdx.x < kStages) {
    shared.summed[threadIdx.x].Init(kMixers);
    shared.weighed[threadIdx.x].Init(1);
  }
  __syncthreads();
  AdmitNextKernel();
  if (WarpgroupIndex() == 2) {
    ShrinkRegisters<120>();
    if (const int row = threadIdx.x - kMixers * kWarpSize; row < kFnRows)
      shared.logit_terms[row] = {params.args.base[row], params.args.scale[min(row / kStreams, 2)]};
    AwaitInputs();
    Courier(params, shared).Run();
  } else {
    GrowRegisters<192>();
    AwaitInputs();
    Mixer(params, shared).Run();
  }
}

}  // namespace

bool ConnectMany(Stream& stream, const HyperConnectArgs& args) {
  constexpr int kFewestTokens = 768;  // Below it, filling and draining the stages costs too much.
  const int slices = CeilDiv<int>(args.streams.cols / kStreams, kSliceColumns);
  if (args.fn_rows != kFnRows || args.streams.rows < kFewestTokens || slices > stream.num_sms())
    return false;
  const int tiles = CeilDiv<int>(args.streams.rows, kTokens);
  Scratch scratch(stream);
  stream.Launch(
      ConnectManyKernel,
      {.grid = dim3(slices, std::min(tiles, stream.num_sms() / slices)),
       .block = kThreads,
       .shared_bytes = sizeof(Shared)},
      {args, scratch.Take<float4>(int64_t{tiles} * slices * kTokens * kQuads), stream.counters()});
  return true;
}

}  // namespace hadal::gpu::sm90
