// The ops that build index keys and V4's compressed entries.
#include "backend/gpu/attention/entries.cuh"
#include "backend/gpu/core/hints.cuh"
#include "backend/gpu/indexer/index_vector.cuh"
#include "backend/gpu/ops.h"
#include "base/error.h"

namespace hadal::gpu {
namespace {

constexpr int kKeysPerBlock = 4;

constexpr int kCompressThreads = 512;
constexpr int kPoolParts = 4;  // The members of a group are dealt out among this many threads.
constexpr int kOverlappingRatio = 4;

// One wave per token.
__global__ void StoreIndexKeysKernel(Batch batch, StoreIndexKeysArgs args) {
  AdmitNextKernel();
  const IndexVector gain = IndexVector::Load(args.gain);
  const IndexVector bias = IndexVector::Load(args.bias);
  AwaitInputs();
  const int row = blockIdx.x * kKeysPerBlock + WaveIndex();
  if (row >= batch.num_tokens) return;
  IndexVector key = IndexVector::Load(args.k.Row<Bf16>(row));
  const int position = batch.positions[row];
  const KeyAddress address =
      LocateKey(args.cache, batch.page_table.Row<int32_t>(batch.slots[row]), position);
  key.Center();
  key.Normalize(gain, args.eps);
  for (int i = 0; i < 8; ++i) key.values[i] += bias.values[i];
  key.Rotate(IndexRotation(args.rope, IndexRope::kHalfSplitFirst, position));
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
        slot(batch.slots[row]),
        position(batch.positions[row]),
        offset(batch.offsets[row]) {}

  int row;
  int slot;
  int position;
  int offset;
};

__device__ float4 Load4(const float* source) { return *reinterpret_cast<const float4*>(source); }

// A row of the ring is a token's values, then its gates.
__device__ void SaveToRing(const Batch& batch, const CompressArgs& args, int row) {
  const int width = args.values.cols;
  for (int column = 4 * threadIdx.x; column < 2 * width; column += 4 * blockDim.x) {
    const float4 values = Load4(column < width ? args.values.Row<float>(row) + column
                                               : args.gates.Row<float>(row) + column - width);
    std::byte* entry = RingEntry(args.rows, batch.slots[row], batch.positions[row]);
    reinterpret_cast<float4*>(entry)[column / 4] = values;
  }
}

// Pools four channels over every kPoolParts-th member of the group that `token` completes.
__device__ void PoolMembers(const CompressArgs& args, const Token& token, int channel, int part,
                            Pool (&pools)[4]) {
  constexpr int kInFlight = 2;
  const int ratio = args.cache.ratio;
  const bool overlaps = ratio == kOverlappingRatio;
  const int members = min(overlaps ? 2 * ratio : ratio, token.position + 1);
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
      const auto* saved =
          reinterpret_cast<const float*>(RingEntry(args.rows, token.slot, token.position - age));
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

// One wave normalises, rotates and stores the entry that `token` completes.
__device__ void StorePooled(const Batch& batch, const CompressArgs& args, const Token& token,
                            const float* pooled) {
  const int32_t* pages = batch.page_table.Row<int32_t>(token.slot);
  const int index = token.position / args.cache.ratio;
  const int first_position = index * args.cache.ratio;
  if (args.cache.width == kIndexDim) {
    const KeyAddress address = LocateKey(args.cache, pages, index);
    IndexVector key = IndexVector::Load(pooled);
    key.Normalize(IndexVector::Load(args.norm.gain), args.norm.eps);
    key.Rotate(IndexRotation(args.rope, IndexRope::kInterleavedLast, first_position));
    StoreKey(key, args.cache.format, address);
    return;
  }
  std::byte* address = PagedEntry(args.cache, pages, index);
  const WaveVector gain = WaveVector::Load(args.norm.gain);
  const Turn turn = TurnOf(args.rope, first_position, LaneIndex());
  WaveVector entry = WaveVector::Load(pooled);
  entry.Normalize(args.norm.eps);
  entry.Multiply(gain);
  entry.RotateTail(turn);
  StoreEntry(entry, args.cache.format, address);
}

// One block of cache.width threads per token. A decode row goes to the ring at once, because the
// ring has room for it beside everything that its step reads.
__global__ void __launch_bounds__(kCompressThreads) CompressKernel(Batch batch, CompressArgs args) {
  __shared__ float4 parts[kPoolParts][kLatentDim];
  __shared__ __align__(16) float pooled[kLatentDim];
  Prefetch(args.norm.gain + threadIdx.x);
  Prefetch(args.ape + 8 * threadIdx.x % (args.cache.ratio * static_cast<int>(args.values.cols)));
  BeginKernel();
  const Token token(batch, blockIdx.x);
  if (token.row < batch.num_decode_tokens) SaveToRing(batch, args, token.row);
  if (((token.position + 1) & (args.cache.ratio - 1)) != 0) return;

  const int channel = 4 * threadIdx.x % args.cache.width;
  const int part = 4 * threadIdx.x / args.cache.width;
  Pool pools[4];
  PoolMembers(args, token, channel, part, pools);
  for (int i = 0; i < 4; ++i)
    parts[part][channel + i] = {pools[i].peak, pools[i].weight, pools[i].sum};
  __syncthreads();
  Pool pool;
  for (const auto& row : parts) {
    const float4 other = row[threadIdx.x];
    pool.Merge({other.x, other.y, other.z});
  }
  pooled[threadIdx.x] = pool.sum / pool.weight;
  __syncthreads();
  if (WaveIndex() == 0) StorePooled(batch, args, token, pooled);
}

// A prompt's rows may overwrite what its first groups read, so they are saved afterwards. Only a
// sequence's last `capacity` rows are.
__global__ void SavePrefillRowsKernel(Batch batch, CompressArgs args) {
  BeginKernel();
  const int row = batch.num_decode_tokens + blockIdx.x;
  const int successor = row + args.rows.capacity;
  if (successor < batch.num_tokens && batch.offsets[successor] >= args.rows.capacity) return;
  SaveToRing(batch, args, row);
}

}  // namespace

void StoreIndexKeys(Stream& stream, const Batch& batch, const StoreIndexKeysArgs& args) {
  HADAL_CHECK(args.cache.format != CacheFormat::kF32);
  stream.Launch(StoreIndexKeysKernel,
                {dim3(CeilDiv(batch.num_tokens, kKeysPerBlock)), kKeysPerBlock * kWaveSize}, batch,
                args);
}

void Compress(Stream& stream, const Batch& batch, const CompressArgs& args) {
  HADAL_CHECK(args.cache.format != CacheFormat::kF32);
  HADAL_CHECK(args.cache.width == kLatentDim || args.cache.width == kIndexDim);
  stream.Launch(CompressKernel, {dim3(batch.num_tokens), dim3(args.cache.width)}, batch, args);
  stream.Launch(SavePrefillRowsKernel, {dim3(batch.num_tokens - batch.num_decode_tokens), 128},
                batch, args);
}

}  // namespace hadal::gpu
