// Grouped-query attention. An entry holds the keys of all heads, then their values.
#include "backend/gpu/attention/entries.cuh"
#include "backend/gpu/attention/flash.h"
#include "backend/gpu/ops.h"
#include "base/error.h"

namespace hadal::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxHeadDim = 128;

// A block takes a token: it rotates the queries into `rotated` and stores the entry.
__global__ void __launch_bounds__(kThreads)
    PrepareGqaKernel(Batch batch, GqaAttentionArgs args, Bf16* rotated) {
  __shared__ Turn turns[kMaxHeadDim / 2];
  BeginKernel();
  const int token = blockIdx.x;
  const int position = batch.positions[token];
  const int half = args.head_dim / 2;
  const int q_width = args.q.cols;
  const int kv_width = args.k.cols;
  auto* entry = reinterpret_cast<Bf16*>(
      PagedEntry(args.cache, batch.page_table.Row<int32_t>(batch.slots[token]), position));
  if (threadIdx.x < half) turns[threadIdx.x] = TurnOf(args.rope, position, threadIdx.x);
  __syncthreads();

  for (int first = 8 * threadIdx.x; first < (q_width + kv_width) / 2; first += 8 * kThreads) {
    const int pair = first % half;
    const int column = first / half * args.head_dim + pair;
    const bool is_key = column >= q_width;
    const Bf16* source =
        is_key ? args.k.Row<Bf16>(token) + (column - q_width) : args.q.Row<Bf16>(token) + column;
    Bf16* destination =
        is_key ? entry + (column - q_width) : rotated + int64_t{token} * q_width + column;
    float x[8];
    float y[8];
    Load8(source, x);
    Load8(source + half, y);
#pragma unroll
    for (int i = 0; i < 8; ++i) turns[pair + i].Apply(x[i], y[i]);
    Store8(destination, x);
    Store8(destination + half, y);
  }
  const auto* values = reinterpret_cast<const uint4*>(args.v.Row<Bf16>(token));
  for (int i = threadIdx.x; i < kv_width / 8; i += kThreads) {
    reinterpret_cast<uint4*>(entry + kv_width)[i] = values[i];
  }
}

}  // namespace

void GqaAttention(Stream& stream, const Batch& batch, const GqaAttentionArgs& args) {
  HADAL_CHECK(args.cache.format == CacheFormat::kBf16 && args.head_dim <= kMaxHeadDim);
  Scratch scratch(stream);
  Bf16* rotated = scratch.Take<Bf16>(batch.num_tokens * args.q.cols);
  stream.Launch(PrepareGqaKernel, {.grid = batch.num_tokens, .block = kThreads}, batch, args,
                rotated);

  const auto* entries = static_cast<const Bf16*>(args.cache.data);
  const FlashArgs flash = {.kv_heads = static_cast<int>(args.k.cols / args.head_dim),
                           .group = static_cast<int>(args.q.cols / args.k.cols),
                           .head_dim = args.head_dim,
                           .scale = args.scale,
                           .q = {rotated, args.q.cols, args.head_dim},
                           .keys = {entries, args.cache.width, args.head_dim},
                           .values = {entries + args.k.cols, args.cache.width, args.head_dim},
                           .page_table = batch.page_table,
                           .out = args.out};
  FlashDecode(stream, flash, batch);
  SegmentTable table;
  for (const Segment& segment : batch.prefills) {
    table.Add(segment);
    if (table.size == SegmentTable::kCapacity || &segment == &batch.prefills.back()) {
      FlashPrefill(stream, flash, table);
      table = {};
    }
  }
}

}  // namespace hadal::gpu
