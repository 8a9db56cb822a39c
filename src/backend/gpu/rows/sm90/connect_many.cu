// mHC for many tokens, in one pass over the streams.
//
// Work split: a block keeps 256 columns of `fn` in registers, and the blocks of all such slices,
// a crew, walk over the same tiles of eight tokens. Eight warps apply hc_post to a tile, project
// it, and keep it in shared memory. Meanwhile four couriers, a tile each, move the tiles and
// exchange the sums with the rest of the crew. The streams' products with each other are among
// those sums, so they also give the norm of the collapsed streams, and a block can finish its own
// columns a few tiles later.
//
// Speed: bound by memory. A crew's blocks wait for each other, so they are adjacent in the grid,
// and Sinkhorn, which would hold up all of them, is left for the end.
#include <algorithm>

#include "backend/gpu/core/sm90_copies.cuh"
#include "backend/gpu/rows/hyper_connect.cuh"
#include "backend/gpu/rows/sm90/connect_many.h"

namespace hadal::gpu::sm90 {
namespace {

constexpr int kMixers = 8;
constexpr int kCouriers = 4;
constexpr int kCourierThreads = kCouriers * kWarpSize;
constexpr int kThreads = kMixers * kWarpSize + kCourierThreads;
constexpr int kSliceColumns = kMixers * 32;
constexpr int kBoxColumns = 64;
constexpr int kBoxes = kSliceColumns / kBoxColumns;
constexpr int kTokens = 8;

constexpr int kLag = 4;    // Tiles from a tile's projection to its collapse.
constexpr int kAhead = 3;  // Tiles that are being fetched. More are no faster.
constexpr int kStages = kLag + kAhead;

// A slice's sums for a token are its projections, and then those of Products().
constexpr int kProducts = 6;
constexpr int kSumsWidth = kFnRows + 2 * kProducts;
constexpr int kQuads = kSumsWidth / 4;

// Sums are exchanged without fences, which would take as long as several tiles. Each courier uses
// two places in turn, and the lowest bit of every sum tells it from the one that it replaces.
constexpr int kPlaces = 2 * kCouriers;

// Rows of kBoxColumns, as MapSwizzledBoxes lays them out.
template <int kRows>
struct alignas(1024) Box {
  __device__ uint4& Run(int row, int run) { return runs[row][run ^ (row % 8)]; }

  uint4 runs[kRows][8];
};

struct Stage {
  Box<kTokens * kStreams> streams[kBoxes];
  Box<kTokens> y[kBoxes];
};

struct Shared {
  Stage stages[kStages];
  float mix[kStages][kTokens][kHyperMixWidth];
  float sums[kLag][kMixers][kTokens][kSumsWidth];
  float4 weights[kStages][kTokens];  // Of the streams, with the norm's factor.
  float2 logit_terms[kFnRows];       // The base and the scale.
  Barrier fetched[kStages];
  Barrier summed[kStages];
  Barrier weighed[kStages];
};
static_assert(sizeof(Shared) <= 227 << 10);

struct Params {
  CUtensorMap streams;  // With a row for each stream of each token.
  CUtensorMap y;
  HyperConnectArgs args;
  uint4* sums;        // [crews, kPlaces, slices, kQuads, kTokens]
  int32_t* counters;  // [crews]

  __device__ int width() const { return args.streams.cols / kStreams; }
  __device__ int tokens() const { return args.streams.rows; }
  __device__ int rounds() const {
    return CeilDiv<int>(CeilDiv(tokens(), kTokens) - blockIdx.y, gridDim.y);
  }
  __device__ static int FirstToken(int round) { return (round * gridDim.y + blockIdx.y) * kTokens; }
  __device__ uint4* Sums(int round, int slice) const {
    return sums + ((blockIdx.y * kPlaces + round % kPlaces) * gridDim.x + slice) * kQuads * kTokens;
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

// Lane 4g + t has eight columns of token g.
class Mixer {
 public:
  __device__ Mixer(const Params& params, Shared& shared)
      : params_(params),
        args_(params.args),
        shared_(shared),
        column_(blockIdx.x * kSliceColumns + WarpIndex() * 32 + LaneIndex() % 4 * 8) {}

  __device__ void Run() const {
    const FnSlice fn(args_, params_.width(), column_);
    float gains[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    if (args_.normalizes && args_.norm.gain != nullptr && column_ < params_.width())
      Load8(args_.norm.gain + column_, gains);
    AwaitInputs();
    const int rounds = params_.rounds();
#pragma unroll 1
    for (int round = 0; round < rounds + kLag; ++round) {
      if (round >= kLag) Collapse(round - kLag, gains);
      if (round < rounds) Project(round, fn);
    }
  }

 private:
  __device__ static int OwnRun() { return WarpIndex() % 2 * 4 + LaneIndex() % 4; }
  __device__ uint4& Own(int stage, int stream) const {
    return shared_.stages[stage].streams[WarpIndex() / 2].Run(LaneIndex() / 4 * kStreams + stream,
                                                              OwnRun());
  }

  // The sums of tokens past the last are of no use, but reach no other's.
  __device__ void Project(unsigned round, const FnSlice& fn) const {
    const int stage = round % kStages;
    shared_.fetched[stage].Wait(round / kStages % 2);
    uint4 x[kStreams];
#pragma unroll
    for (int i = 0; i < kStreams; ++i) x[i] = Own(stage, i);
    if (!args_.y.absent()) {
      const uint4& y = shared_.stages[stage].y[WarpIndex() / 2].Run(LaneIndex() / 4, OwnRun());
      MixStreams(shared_.mix[stage][LaneIndex() / 4], reinterpret_cast<const Bf16*>(&y), x);
#pragma unroll
      for (int i = 0; i < kStreams; ++i) Own(stage, i) = x[i];
    }
    auto& sums = shared_.sums[round % kLag][WarpIndex()];
    fn.Project(x, sums);
    Products(x, sums[LaneIndex() / 4]);
    __syncwarp();
    if (LaneIndex() == 0) shared_.summed[stage].Arrive();
  }

  __device__ void Collapse(unsigned round, const float (&gains)[8]) const {
    const int stage = round % kStages;
    shared_.weighed[stage].Wait(round / kStages % 2);
    const float4 all = shared_.weights[stage][LaneIndex() / 4];
    const float weights[kStreams] = {all.x, all.y, all.z, all.w};
    float collapsed[8] = {};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      float values[8];
      Unpack8(Own(stage, i), values);
      for (int c = 0; c < 8; ++c) collapsed[c] += weights[i] * values[c];
    }
    for (int c = 0; c < 8; ++c) collapsed[c] *= gains[c];
    const int token = Params::FirstToken(round) + LaneIndex() / 4;
    if (token < params_.tokens() && column_ < params_.width())
      Store8(args_.out.Row<Bf16>(token) + column_, collapsed);
  }

  const Params& params_;
  const HyperConnectArgs& args_;
  Shared& shared_;
  const int column_;
};

__device__ uint4 LoadFresh(const uint4* quad) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(quad)
               : "memory");
  return words;
}

__device__ void Publish(uint4* quad, float4 values, uint32_t tag) {
  const auto tagged = [tag](float value) { return (__float_as_uint(value) & ~1U) | tag; };
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(quad),
               "r"(tagged(values.x)), "r"(tagged(values.y)), "r"(tagged(values.z)),
               "r"(tagged(values.w))
               : "memory");
}

// Takes every kCouriers-th tile. Lane 4g + t has token g, and every fourth slice from t on.
class Courier {
 public:
  __device__ Courier(const Params& params, Shared& shared)
      : params_(params), args_(params.args), shared_(shared), rounds_(params.rounds()) {}

  __device__ void Run() const {
    const int first = Uniform(WarpIndex()) - kMixers;
    for (int round = first; round < kAhead; round += kCouriers) Fetch(round);
    for (int place = first; place < kPlaces; place += kCouriers) {
      for (int quad = LaneIndex(); quad < kQuads * kTokens; quad += kWarpSize)
        Publish(params_.Sums(place, blockIdx.x) + quad, {}, 1 - Tag(place));
    }
    AwaitCrew();
    for (int round = first; round < rounds_; round += kCouriers) Exchange(round);
    SyncNamed(1, kCourierThreads);
    FinishMixes();
  }

 private:
  __device__ static uint32_t Tag(unsigned round) { return round / kPlaces % 2; }

  __device__ void AwaitCrew() const {
    SyncNamed(1, kCourierThreads);
    auto* counter = reinterpret_cast<uint32_t*>(params_.counters) + blockIdx.y;
    if (threadIdx.x == kMixers * kWarpSize) {
      IncrementReleasing(counter);
      while (LoadAcquiring(counter) < gridDim.x) {
      }
      atomicInc(counter, 2 * gridDim.x - 1);  // The last to leave sets it back to 0.
    }
    SyncNamed(1, kCourierThreads);
  }

  __device__ void Fetch(int round) const {
    if (round >= rounds_ || LaneIndex() != 0) return;
    const int stage = round % kStages;
    const int first = Params::FirstToken(round);
    const int mix_bytes = min(kTokens, params_.tokens() - first) * kHyperMixWidth * sizeof(float);
    Barrier& fetched = shared_.fetched[stage];
    fetched.ArriveExpecting(args_.y.absent() ? sizeof(Stage::streams) : sizeof(Stage) + mix_bytes);
#pragma unroll
    for (int i = 0; i < kBoxes; ++i) {
      CopyBox(shared_.stages[stage].streams + i, params_.streams, first * kStreams,
              blockIdx.x * kSliceColumns + i * kBoxColumns, fetched);
    }
    if (args_.y.absent()) return;
#pragma unroll
    for (int i = 0; i < kBoxes; ++i) {
      CopyBox(shared_.stages[stage].y + i, params_.y, first,
              blockIdx.x * kSliceColumns + i * kBoxColumns, fetched);
    }
    CopyBulk(shared_.mix[stage], args_.mix.Row<float>(first), mix_bytes, fetched);
  }

  __device__ void StoreStreams(int round) const {
    if (args_.y.absent() || LaneIndex() != 0) return;
#pragma unroll
    for (int i = 0; i < kBoxes; ++i) {
      StoreBox(params_.streams, Params::FirstToken(round) * kStreams,
               blockIdx.x * kSliceColumns + i * kBoxColumns,
               shared_.stages[round % kStages].streams + i, false);
    }
  }

  // Adds up the mixers' sums, gets the crew's, and tells the mixers how to collapse the tile.
  __device__ void Exchange(int round) const {
    const int stage = round % kStages;
    const int token = Params::FirstToken(round) + LaneIndex() / 4;
    const bool writes = LaneIndex() % 4 == 0 && token < params_.tokens();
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
    for (int quad = LaneIndex(); quad < kQuads * kTokens; quad += kWarpSize) {
      float4 total = {};
#pragma unroll
      for (const auto& sums : shared_.sums[round % kLag]) {
        const float4 part = reinterpret_cast<const float4*>(sums[quad % kTokens])[quad / kTokens];
        total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
      }
      Publish(params_.Sums(round, blockIdx.x) + quad, total, Tag(round));
    }
    Fetch(round + kAhead);  // The mixers collapsed that stage's tile before they summed this one.
    StoreStreams(round);
    for (int slice = LaneIndex(); slice < gridDim.x; slice += kWarpSize) {
      const uint4* last = params_.Sums(round, slice) + kQuads * kTokens - 1;
      while (LoadFresh(last).w % 2 != Tag(round)) {
      }
    }
    __syncwarp();

    float sums[2 * kProducts + kStreams];
    Gather<4>(round, kFnRows / 4, sums);
    const float squares = sums[0] + sums[3] + sums[8] + sums[11];
    const float factor = NormFactor(args_, squares);
    float own[kStreams];
#pragma unroll
    for (int i = 0; i < kStreams; ++i)
      own[i] = Sigmoid(Logit(i, factor * sums[2 * kProducts + i])) + args_.hc_eps;
    if (LaneIndex() % 4 == 0)
      weights = Normalised(
          args_.pre_weights == PreWeights::kOwn ? float4{own[0], own[1], own[2], own[3]} : given,
          sums);
    AwaitStoreSources<0>();
    __syncwarp();
    if (LaneIndex() == 0) shared_.weighed[stage].Arrive();

    // The blocks take turns to replace what the whole crew has now read.
    if (round % gridDim.x != blockIdx.x) return;
#pragma unroll
    for (int i = 0; writes && args_.pre_weights != PreWeights::kOwn && i < kStreams; ++i)
      args_.carried.Row<float>(token)[i] = own[i];
    float projections[kHyperMixWidth];
    Gather<2>(round, 1, projections);
#pragma unroll
    for (int i = 0; writes && i < kHyperMixWidth; i += 4) {
      const float* p = projections + i;
      *reinterpret_cast<float4*>(args_.mix.Row<float>(token) + i) = {factor * p[0], factor * p[1],
                                                                     factor * p[2], factor * p[3]};
    }
  }

  // Each thread takes a token whose projections this block has left in `mix`.
  __device__ void FinishMixes() const {
    for (int i = threadIdx.x % kCourierThreads;; i += kCourierThreads) {
      const int token = Params::FirstToken(i / kTokens * gridDim.x + blockIdx.x) + i % kTokens;
      if (token >= params_.tokens()) return;
      float logits[kHyperMixWidth];
#pragma unroll
      for (int j = 0; j < kHyperMixWidth; ++j)
        logits[j] = Logit(kStreams + j, __ldcg(args_.mix.Row<float>(token) + j));
      FinishMix(args_, logits, token, true);
    }
  }

  // The token's sums over all slices, from quad `first` on and round to the start.
  template <int kAtOnce, int kCount>
  __device__ HADAL_INLINE void Gather(int round, int first, float (&sums)[kCount]) const {
    const uint32_t tag = Tag(round);
    uint32_t stale;
    do {
      stale = 0;
#pragma unroll
      for (float& sum : sums) sum = 0;
#pragma unroll 1
      for (int done = 0; done < gridDim.x; done += 4 * kAtOnce) {
        uint4 parts[kAtOnce][kCount / 4];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int slice = done + 4 * i + LaneIndex() % 4;
          const uint4* quads = params_.Sums(round, slice) + LaneIndex() / 4;
#pragma unroll
          for (int q = 0; q < kCount / 4; ++q) {
            parts[i][q] = {tag, tag, tag, tag};
            if (slice < gridDim.x) parts[i][q] = LoadFresh(quads + (first + q) % kQuads * kTokens);
          }
        }
#pragma unroll
        for (int i = 0; i < kAtOnce * kCount; ++i) {
          const uint4& part = parts[i / kCount][i % kCount / 4];
          const uint32_t word = i % 4 == 0   ? part.x
                                : i % 4 == 1 ? part.y
                                : i % 4 == 2 ? part.z
                                             : part.w;
          stale |= word ^ tag;
          sums[i % kCount] += __uint_as_float(word & ~1U);
        }
      }
    } while (__any_sync(kAllLanes, stale % 2 == 1));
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
  const int rounds_;
};

// The grid is [slices, crews].
__global__ void __launch_bounds__(kThreads, 1)
    ConnectManyKernel(const __grid_constant__ Params params) {
  extern __shared__ Stage connect_shared[];
  auto& shared = reinterpret_cast<Shared&>(connect_shared);
  if (threadIdx.x < kStages) {
    shared.fetched[threadIdx.x].Init(1);
    shared.summed[threadIdx.x].Init(kMixers);
    shared.weighed[threadIdx.x].Init(1);
    FenceAsyncProxy();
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
    Mixer(params, shared).Run();
  }
}

}  // namespace

bool ConnectMany(Stream& stream, const HyperConnectArgs& args) {
  constexpr int kFewestTokens = 384;  // Below it, filling and draining the stages costs too much.
  const int64_t width = args.streams.cols / kStreams;
  const int slices = CeilDiv<int>(width, kSliceColumns);
  if (args.fn_rows != kFnRows || args.streams.rows < kFewestTokens || slices > stream.num_sms())
    return false;
  const int crews = std::min(CeilDiv<int>(args.streams.rows, kTokens), stream.num_sms() / slices);
  Scratch scratch(stream);
  Params params = {.args = args,
                   .sums = scratch.Take<uint4>(crews * kPlaces * slices * kQuads * kTokens),
                   .counters = stream.counters()};
  if (stream.measuring()) return true;
  params.streams = MapSwizzledBoxes(
      Tensor::Dense(args.streams.data, DType::kBf16, args.streams.rows * kStreams, width),
      kTokens * kStreams);
  if (!args.y.absent()) params.y = MapSwizzledBoxes(args.y, kTokens);
  stream.Launch(ConnectManyKernel,
                {.grid = dim3(slices, crews), .block = kThreads, .shared_bytes = sizeof(Shared)},
                params);
  return true;
}

}  // namespace hadal::gpu::sm90
