// The ops that build index keys and compressed entries.
#include "backend/gpu/attention/entries.cuh"
#include "backend/gpu/core/batch_rows.cuh"
#include "backend/gpu/indexer/index_vector.cuh"
#include "backend/gpu/ops.h"
#include "backend/ring_order.h"
#include "base/error.h"

namespace hadal::gpu {
namespace {

constexpr int kKeysPerBlock = 4;

constexpr int kCompressThreads = 512;
constexpr int kPoolParts = 4;  // The members of a group are dealt out among this many threads.

// One warp per token.
__global__ void StoreIndexKeysKernel(Batch batch, StoreIndexKeysArgs args) {
  AdmitNextKernel();
  const IndexVector gain = IndexVector::Load(args.gain);
  const IndexVector bias = IndexVector::Load(args.bias);
  const int row = min(blockIdx.x * kKeysPerBlock + WarpIndex(), batch.num_tokens - 1);
  const int position = LoadBatchValue(batch.positions + row);
  const int32_t* pages = batch.page_table.Row<int32_t>(LoadBatchValue(batch.slots + row));
  const KeyAddress address = LocateKey(args.cache, pages, position);
  const IndexRotation rotation(IndexRope::kHalfSplitFirst,
                               TurnOf(args.rope, position, LaneIndex()));
  AwaitInputs();
  if (row < blockIdx.x * kKeysPerBlock + WarpIndex()) return;
  IndexVector key = IndexVector::Load(args.k.Row<Bf16>(row));
  key.Center();
  key.Normalize(gain, args.eps);
  for (int i = 0; i < 8; ++i) key.values[i] += bias.values[i];
  key.Rotate(rotation);
  StoreKey(key, args.cache.format, address);
}

// A running softmax-weighted mean of one channel.
struct Pool {
  float peak = -__FLT_MAX__;
  float weight = 0;
  float sum = 0;

  __device__ void Merge(const Pool& other) {
    const float new_peak = fmaxf(peak, other.peak);
    const float own_share = __expf(peak - new_peak);
    const float other_share = __expf(other.peak - new_peak);
    weight = weight * own_share + other.weight * other_share;
    sum = sum * own_share + other.sum * other_share;
    peak = new_peak;
  }
};

struct Token {
  __device__ Token(const Batch& batch, int batch_row)
      : row(batch_row),
        slot(LoadBatchValue(batch.slots + row)),
        position(LoadBatchValue(batch.positions + row)),
        offset(LoadBatchValue(batch.offsets + row)) {}

  int row;
  int slot;
  int position;
  int offset;
};

__device__ float4 Load4(const float* source) { return *reinterpret_cast<const float4*>(source); }

// A row of the ring is a token's values, then its gates.
__device__ float* RingRow(const CompressArgs& args, const Token& token, int age) {
  const int index = OrderOfRows(args.rows, args.cache.ratio).IndexOf(token.position - age);
  return static_cast<float*>(args.rows.data) +
         (int64_t{token.slot} * args.rows.capacity + index) * args.rows.width;
}

__device__ void SaveToRing(const CompressArgs& args, const Token& token) {
  auto* saved = reinterpret_cast<float4*>(RingRow(args, token, 0));
  const int width = args.values.cols;
  for (int column = 4 * threadIdx.x; column < 2 * width; column += 4 * blockDim.x) {
    saved[column / 4] = Load4(column < width ? args.values.Row<float>(token.row) + column
                                             : args.gates.Row<float>(token.row) + column - width);
  }
}

// The size of the group that `token` completes.
__device__ int CountMembers(const CompressArgs& args, const Token& token) {
  const int ratio = args.cache.ratio;
  return min(ratio == kOverlappingRatio ? 2 * ratio : ratio, token.position + 1);
}

// Sends for what a decode step would otherwise wait for in memory: `ape` and the saved members.
__device__ void PrefetchMembers(const CompressArgs& args, const Token& token) {
  constexpr int kStep = 16;
  const int width = args.values.cols;
  for (int i = kStep * threadIdx.x; i < args.cache.ratio * width; i += kStep * blockDim.x) {
    Prefetch(args.ape + i);
  }
  const int members = CountMembers(args, token);
  for (int age = token.offset + 1 + WarpIndex(); age < members; age += blockDim.x / kWarpSize) {
    const float* saved = RingRow(args, token, age);
    for (int i = kStep * LaneIndex(); i < 2 * width; i += kStep * kWarpSize) Prefetch(saved + i);
  }
}

// Pools four channels over every kPoolParts-th member of the group that `token` completes.
__device__ void PoolMembers(const CompressArgs& args, const Token& token, int channel, int part,
                            Pool (&pools)[4]) {
  constexpr int kInFlight = 2;
  const int ratio = args.cache.ratio;
  const bool overlaps = ratio == kOverlappingRatio;
  const int members = CountMembers(args, token);
  const int width = args.values.cols;
#pragma unroll 2
  for (int first = part; first < members; first += kInFlight * kPoolParts) {
    float4 values[kInFlight];
    float4 gates[kInFlight];
    float4 apes[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int age = min(first + i * kPoolParts, members - 1);
      const int column = channel + (overlaps && age < ratio ? args.cache.width : 0);
      const float* saved = RingRow(args, token, age);
      const bool in_batch = age <= token.offset;
      values[i] = Load4((in_batch ? args.values.Row<float>(token.row - age) : saved) + column);
      gates[i] =
          Load4((in_batch ? args.gates.Row<float>(token.row - age) : saved + width) + column);
      apes[i] = Load4(args.ape + ((token.position - age) & (ratio - 1)) * width + column);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kPoolParts >= members) break;
      pools[0].Merge({gates[i].x + apes[i].x, 1, values[i].x});
      pools[1].Merge({gates[i].y + apes[i].y, 1, values[i].y});
      pools[2].Merge({gates[i].z + apes[i].z, 1, values[i].z});
      pools[3].Merge({gates[i].w + apes[i].w, 1, values[i].w});
    }
  }
}

// Where the entry that a token completes goes, and its rotation. A whole warp uses it.
class Destination {
 public:
  // May precede AwaitInputs().
  __device__ void Find(const Batch& batch, const CompressArgs& args, const Token& token) {
    const int32_t* pages = batch.page_table.Row<int32_t>(token.slot);
    const int index = token.position / args.cache.ratio;
    address_ = args.cache.width == kIndexDim ? LocateKey(args.cache, pages, index)
                                             : KeyAddress{PagedEntry(args.cache, pages, index)};
    turn_ = TurnOf(args.rope, index * args.cache.ratio, LaneIndex());
  }

  // Normalises, rotates and stores the entry. Only short groups have V4.1's formats.
  template <bool kShortGroup>
  __device__ void Store(const CompressArgs& args, const float* pooled, const float* gain) const {
    const CacheFormat format = args.cache.format;
    if (args.cache.width == kIndexDim) {
      IndexVector key = IndexVector::Load(pooled);
      key.Normalize(IndexVector::Load(gain), args.norm.eps);
      key.Rotate(IndexRotation(IndexRope::kInterleavedLast, turn_));
      if (kShortGroup && format == CacheFormat::kKeyFp4) return StoreFp4Key(key, address_);
      return StoreKey(key, format, address_);
    }
    WarpVector entry = WarpVector::Load(pooled);
    entry.Normalize(args.norm.eps);
    entry.Multiply(WarpVector::Load(gain));
    entry.RotateTail(turn_);
    if (kShortGroup && format == CacheFormat::kEntryFp4)
      return StoreEntryFp4(entry, address_.values);
    StoreEntry(entry, format, address_.values);
  }

 private:
  KeyAddress address_ = {};
  Turn turn_ = {};
};

// One block of cache.width threads per token. A decode row goes to the ring at once, because the
// ring has room for it beside everything that its step reads.
__global__ void __launch_bounds__(kCompressThreads, 2)
    CompressKernel(Batch batch, CompressArgs args) {
  __shared__ float3 parts[kPoolParts][kLatentDim];
  __shared__ __align__(16) float pooled[kLatentDim];
  __shared__ __align__(16) float gain[kLatentDim];
  AdmitNextKernel();
  const Token token(batch, blockIdx.x);
  const bool decodes = token.row < batch.num_decode_tokens;
  const bool completes = ((token.position + 1) & (args.cache.ratio - 1)) == 0;
  Destination destination;
  if (completes) {
    if (decodes) PrefetchMembers(args, token);
    if (WarpIndex() == 0) destination.Find(batch, args, token);
    gain[threadIdx.x] = args.norm.gain[threadIdx.x];
  }
  AwaitInputs();
  if (decodes) SaveToRing(args, token);
  if (!completes) return;

  const int channel = 4 * threadIdx.x % args.cache.width;
  const int part = 4 * threadIdx.x / args.cache.width;
  Pool pools[4];
  PoolMembers(args, token, channel, part, pools);
  for (int i = 0; i < 4; ++i)
    parts[part][channel + i] = {pools[i].peak, pools[i].weight, pools[i].sum};
  __syncthreads();
  Pool pool;
  for (const auto& row : parts) {
    const float3 other = row[threadIdx.x];
    pool.Merge({other.x, other.y, other.z});
  }
  pooled[threadIdx.x] = pool.sum / pool.weight;
  __syncthreads();
  if (WarpIndex() == 0) destination.Store<false>(args, pooled, gain);
}

// The same without `ape`, for V4.1's groups of one or two tokens. It leaves the ring as it is.
__global__ void __launch_bounds__(kCompressThreads)
    CompressShortGroupKernel(Batch batch, CompressArgs args) {
  __shared__ __align__(16) float pooled[kLatentDim];
  BeginKernel();
  const Token token(batch, blockIdx.x);
  const int channel = threadIdx.x;
  const int width = args.cache.width;
  float latent = 0;
  if ((token.position + 1) % args.cache.ratio == 0) {
    float value = args.values.Row<float>(token.row)[channel];
    if (!args.gates.absent()) {
      Pool pool;
      for (int age = 0; age < args.cache.ratio; ++age) {
        const float* saved = RingRow(args, token, age);
        const bool in_batch = age <= token.offset;
        pool.Merge({(in_batch ? args.gates.Row<float>(token.row - age) : saved + width)[channel], 1,
                    (in_batch ? args.values.Row<float>(token.row - age) : saved)[channel]});
      }
      value = pool.sum / pool.weight;
    }
    pooled[channel] = value;  // The sum's barriers publish it.
    latent = value * rsqrtf(BlockSum(value * value) / width + args.norm.eps);
    latent *= args.norm.gain[channel];
    if (WarpIndex() == 0) {
      Destination destination;
      destination.Find(batch, args, token);
      destination.Store<true>(args, pooled, args.norm.gain);
    }
  }
  if (!args.latents.absent()) args.latents.Row<Bf16>(token.row)[channel] = __float2bfloat16(latent);
}

// A prompt's rows may overwrite what its first groups read, so they are saved afterwards. Only
// those are that no later row replaces.
__global__ void SavePrefillRowsKernel(Batch batch, CompressArgs args) {
  BeginKernel();
  const int row = batch.num_decode_tokens + blockIdx.x;
  const Token token(batch, row);
  const int lifetime = OrderOfRows(args.rows, args.cache.ratio).Lifetime(token.position);
  if (row + lifetime < batch.num_tokens && batch.offsets[row + lifetime] >= lifetime) return;
  SaveToRing(args, token);
}

}  // namespace

void StoreIndexKeys(Stream& stream, const Batch& batch, const StoreIndexKeysArgs& args) {
  HADAL_CHECK(args.cache.format == CacheFormat::kBf16 ||
              args.cache.format == CacheFormat::kIndexFp8);
  stream.Launch(StoreIndexKeysKernel,
                {dim3(CeilDiv(batch.num_tokens, kKeysPerBlock)), kKeysPerBlock * kWarpSize}, batch,
                args);
}

void Compress(Stream& stream, const Batch& batch, const CompressArgs& args) {
  using enum CacheFormat;
  const CacheFormat format = args.cache.format;
  HADAL_CHECK(args.cache.width == kLatentDim || args.cache.width == kIndexDim);
  const bool short_groups = args.ape == nullptr;
  HADAL_CHECK(format == kKeyFp4 || format == kEntryFp4
                  ? short_groups
                  : HoldsIndexKeys(format) || format == kEntryFp8);
  stream.Launch(short_groups ? CompressShortGroupKernel : CompressKernel,
                {dim3(batch.num_tokens), dim3(args.cache.width)}, batch, args);
  if (args.gates.absent()) return;
  Batch unsaved = batch;
  if (short_groups) unsaved.num_decode_tokens = 0;
  stream.Launch(SavePrefillRowsKernel, {dim3(unsaved.num_tokens - unsaved.num_decode_tokens), 128},
                unsaved, args);
}

}  // namespace hadal::gpu
