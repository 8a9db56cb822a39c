// Engram. A kernel hashes the n-grams and posts their rows' numbers to the host, and a later one
// takes the answer, so a graph can hold the whole look-up. It is bound by the disk's latency.
#include <algorithm>

#include "backend/gpu/attention/entries.cuh"
#include "backend/gpu/offload/await_answer.cuh"
#include "backend/gpu/offload/row_service.h"
#include "backend/gpu/ops.h"
#include "base/error.h"
#include "checkpoint/row_table.h"

namespace hadal::gpu {
namespace {

constexpr int kMemoryThreads = 256;
constexpr int kTakeThreads = 256;
constexpr int kMostTakeBlocks = 64;        // Each one watches the mailbox over the bus.
constexpr int kMostSecondsForRows = 3600;  // A slow disk takes minutes for a long prompt.

__device__ int32_t& KeptClass(const Batch& batch, const RingCache& recent, int row, int age) {
  return *reinterpret_cast<int32_t*>(
      RingEntry(recent, batch.slots[row], batch.positions[row] - age));
}

constexpr int32_t kImageClass = -1;

__device__ int32_t ClassBefore(const Batch& batch, const LookUpNgramsArgs& args, int row, int age) {
  const bool padded = age > batch.positions[row] || batch.slots[row] == kIdleSlot;
  if (!padded && age > batch.offsets[row]) return KeptClass(batch, args.recent, row, age);
  const int32_t token = padded ? args.pad_token : args.tokens[row - age];
  return token == kImageToken ? kImageClass : args.classes[token];
}

// No n-gram reaches into an image or past it.
__device__ int32_t TableRow(const Batch& batch, const LookUpNgramsArgs& args, int row, int column) {
  if (args.tokens[row] == kImageToken) return RowTable::kZeros;
  bool blocked = false;
  return args.hash.Row(column, [&](int age) {
    const int32_t found = blocked ? kImageClass : ClassBefore(batch, args, row, age);
    blocked = found == kImageClass;
    return blocked ? args.classes[args.pad_token] : found;
  });
}

// One block for each token, and one thread for each column. The last block to finish posts the
// request. It then keeps the classes of each sequence's last `capacity` tokens.
__global__ void RequestRowsKernel(Batch batch, LookUpNgramsArgs args, RowMailbox mailbox,
                                  int32_t* counter) {
  BeginKernel();
  volatile uint32_t& posted = mailbox.header->posted;
  const int columns = args.hash.columns();
  if (const int column = threadIdx.x; column < columns) {
    mailbox.rows[blockIdx.x * columns + column] = TableRow(batch, args, blockIdx.x, column);
  }
  __syncthreads();
  if (gridDim.x > 1 && threadIdx.x == 0) __threadfence_system();
  if (gridDim.x > 1 && !ArrivesLast(counter, gridDim.x)) return;
  if (threadIdx.x == 0) {
    mailbox.header->request = {args.table, batch.num_tokens, columns};
    const uint32_t number = posted + 1;
    __threadfence_system();
    posted = number;
  }
  const RingCache& recent = args.recent;
  for (int row = threadIdx.x; row < batch.num_tokens; row += blockDim.x) {
    const int successor = row + recent.capacity;
    if (successor < batch.num_tokens && batch.offsets[successor] >= recent.capacity) continue;
    KeptClass(batch, recent, row, 0) = ClassBefore(batch, args, row, 0);
  }
}

// Waits for the latest request. Bound by the bus.
__global__ void __launch_bounds__(kTakeThreads) TakeRowsKernel(RowMailbox mailbox, Tensor out) {
  BeginKernel();
  if (threadIdx.x == 0) {
    AwaitAnswer<kMostSecondsForRows>(*mailbox.header,
                                     *static_cast<volatile uint32_t*>(&mailbox.header->posted));
  }
  __syncthreads();
  const int pieces = out.cols / 8;
  const auto* answer = reinterpret_cast<const uint4*>(mailbox.values);
#pragma unroll 4
  for (int i = blockIdx.x * kTakeThreads + threadIdx.x; i < out.rows * pieces;
       i += gridDim.x * kTakeThreads) {
    reinterpret_cast<uint4*>(out.Row<Bf16>(i / pieces))[i % pieces] = __ldcv(answer + i);
  }
}

// One block for each token and stream.
__global__ void __launch_bounds__(kMemoryThreads) AddMemoryKernel(AddMemoryArgs args) {
  BeginKernel();
  const int d = args.streams.cols / kStreams;
  const int start = blockIdx.y * d;
  Bf16* stream = args.streams.Row<Bf16>(blockIdx.x) + start;
  const Bf16* memory = args.memory.Row<Bf16>(blockIdx.x);
  float match = 0;
  float stream_squares = 0;
  float key_squares = 0;
  for (int column = 8 * threadIdx.x; column < d; column += 8 * kMemoryThreads) {
    float x[8], key[8], x_gain[8], key_gain[8];
    Load8(stream + column, x);
    Load8(memory + start + column, key);
    Load8(args.stream_gains + start + column, x_gain);
    Load8(args.key_gains + start + column, key_gain);
    for (int i = 0; i < 8; ++i) {
      match += x[i] * x_gain[i] * key[i] * key_gain[i];
      stream_squares += x[i] * x[i];
      key_squares += key[i] * key[i];
    }
  }
  float z = BlockSum(match) * rsqrtf(static_cast<float>(d));
  z *= rsqrtf(BlockSum(stream_squares) / d + args.eps);
  z *= rsqrtf(BlockSum(key_squares) / d + args.eps);
  const float root = sqrtf(fmaxf(fabsf(z), 1e-6F));
  const float gate = 1 / (1 + __expf(z < 0 ? root : -root));
  for (int column = 8 * threadIdx.x; column < d; column += 8 * kMemoryThreads) {
    float x[8], value[8];
    Load8(stream + column, x);
    Load8(memory + kStreams * d + column, value);
    for (int i = 0; i < 8; ++i) x[i] += gate * value[i];
    Store8(stream + column, x);
  }
}

}  // namespace

void RequestNgrams(Stream& stream, const Batch& batch, const LookUpNgramsArgs& args,
                   const RowMailbox& mailbox) {
  HADAL_CHECK(int64_t{batch.num_tokens} * args.hash.columns() <= mailbox.max_rows);
  stream.Launch(RequestRowsKernel, {dim3(batch.num_tokens), kMaxNgramColumns}, batch, args, mailbox,
                stream.counters());
}

void TakeNgramRows(Stream& stream, const RowMailbox& mailbox, const Tensor& out) {
  const int64_t blocks = CeilDiv(out.rows * out.cols / 8, kTakeThreads);
  stream.Launch(TakeRowsKernel, {dim3(std::min<int64_t>(blocks, kMostTakeBlocks)), kTakeThreads},
                mailbox, out);
}

void AddMemory(Stream& stream, const AddMemoryArgs& args) {
  stream.Launch(AddMemoryKernel, {dim3(args.streams.rows, kStreams), kMemoryThreads}, args);
}

}  // namespace hadal::gpu
