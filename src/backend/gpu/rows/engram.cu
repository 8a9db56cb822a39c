// Engram. A kernel hashes the n-grams, and the stream then waits while a host function reads their
// rows, so a graph can hold the whole look-up. It is bound by the disk's latency.
#include <algorithm>

#include "backend/gpu/attention/entries.cuh"
#include "backend/gpu/ops.h"
#include "checkpoint/row_table.h"

namespace hadal::gpu {
namespace {

constexpr int kKeepThreads = 128;
constexpr int kMemoryThreads = 256;

// What the host is asked for. The row numbers follow it. It travels with them, so that the host
// function needs no argument that would have to live as long as a graph.
struct RowRequest {
  RowTable* table;
  int32_t num_tokens;
  int32_t columns;
};

// The staging memory holds a request and then, from here on, its answer.
constexpr size_t kAnswerOffset = kRowStagingBytes / 16;

void AnswerRowRequest(void* staging) {
  const auto* request = static_cast<const RowRequest*>(staging);
  request->table->Read(
      {reinterpret_cast<const int32_t*>(request + 1),
       static_cast<size_t>(request->num_tokens * request->columns)},
      Tensor::Dense(static_cast<std::byte*>(staging) + kAnswerOffset, DType::kBf16,
                    request->num_tokens, request->columns * request->table->width()));
}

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

// One block for each token from `first` on, and one thread for each column.
__global__ void HashNgramsKernel(Batch batch, LookUpNgramsArgs args, int first,
                                 RowRequest* request) {
  BeginKernel();
  const int row = first + blockIdx.x;
  const int columns = args.hash.columns();
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    *request = {args.table, static_cast<int32_t>(gridDim.x), columns};
  }
  if (threadIdx.x >= columns) return;
  reinterpret_cast<int32_t*>(request + 1)[blockIdx.x * columns + threadIdx.x] =
      TableRow(batch, args, row, threadIdx.x);
}

// One thread for each token. Only a sequence's last `capacity` are kept.
__global__ void KeepClassesKernel(Batch batch, LookUpNgramsArgs args) {
  BeginKernel();
  const RingCache& recent = args.recent;
  const int row = blockIdx.x * kKeepThreads + threadIdx.x;
  if (row >= batch.num_tokens) return;
  const int successor = row + recent.capacity;
  if (successor < batch.num_tokens && batch.offsets[successor] >= recent.capacity) return;
  KeptClass(batch, recent, row, 0) = ClassBefore(batch, args, row, 0);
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

void LookUpNgrams(Stream& stream, const Batch& batch, const LookUpNgramsArgs& args,
                  std::byte* staging) {
  const size_t asked_bytes = args.hash.columns() * sizeof(int32_t);  // These two: for a token.
  const size_t answer_bytes = args.out.cols * sizeof(Bf16);
  const int most_tokens = std::min((kAnswerOffset - sizeof(RowRequest)) / asked_bytes,
                                   (kRowStagingBytes - kAnswerOffset) / answer_bytes);
  Scratch scratch(stream);
  auto* request = reinterpret_cast<RowRequest*>(scratch.Take<std::byte>(kAnswerOffset));
  if (stream.measuring()) return;
  for (int first = 0; first < batch.num_tokens; first += most_tokens) {
    const int count = std::min(most_tokens, batch.num_tokens - first);
    stream.Launch(HashNgramsKernel, {dim3(count), kMaxNgramColumns}, batch, args, first, request);
    CheckCuda(cudaMemcpyAsync(staging, request, sizeof(RowRequest) + count * asked_bytes,
                              cudaMemcpyDeviceToHost, stream.handle()));
    CheckCuda(cudaLaunchHostFunc(stream.handle(), AnswerRowRequest, staging));
    CheckCuda(cudaMemcpy2DAsync(args.out.Row<Bf16>(first), args.out.stride * sizeof(Bf16),
                                staging + kAnswerOffset, answer_bytes, answer_bytes, count,
                                cudaMemcpyHostToDevice, stream.handle()));
  }
  stream.Launch(KeepClassesKernel, {dim3(CeilDiv(batch.num_tokens, kKeepThreads)), kKeepThreads},
                batch, args);
}

void AddMemory(Stream& stream, const AddMemoryArgs& args) {
  stream.Launch(AddMemoryKernel, {dim3(args.streams.rows, kStreams), kMemoryThreads}, args);
}

}  // namespace hadal::gpu
