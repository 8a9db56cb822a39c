// The ops that carry sequences from one decode step to the next.
#include "backend/batch.h"
#include "backend/gpu/core/device.cuh"
#include "backend/gpu/ops.h"

namespace hadal::gpu {
namespace {

constexpr int kThreads = 128;

// One thread per row. The next kernel is not admitted early: see core/batch_rows.cuh.
__global__ void BuildRowsKernel(BuildRowsArgs args) {
  AwaitInputs();
  const int row = blockIdx.x * kThreads + threadIdx.x;
  if (row >= args.num_sequences * args.rows_per_sequence) return;
  const int offset = row % args.rows_per_sequence;
  const int slot = args.sequence_slots[row / args.rows_per_sequence];
  const int token = args.progress.pending.Row<int32_t>(slot)[args.first + offset];
  const int position = args.progress.lengths[slot] + args.first + offset + args.position_shift;
  args.tokens[row] = token;
  args.slots[row] = slot;
  args.positions[row] = max(position, 0);
  args.offsets[row] = offset;
  if (args.idle_rows != nullptr) args.idle_rows[row] = args.IsIdle(slot, offset);
  if (args.tape_rows != nullptr)
    args.tape_rows[row] = (args.tape_starts[slot] + max(position, 0)) % args.tape_length;
  __threadfence();
}

// One thread per sequence. The additions are atomic only so that nothing waits for a load.
__global__ void AcceptKernel(AcceptArgs args) {
  BeginKernel();
  const int sequence = blockIdx.x * kThreads + threadIdx.x;
  if (sequence >= args.num_sequences) return;
  const int slot = args.sequence_slots[sequence];
  const int kept = args.Keep(sequence);
  if (slot == kIdleSlot) return;
  const int32_t* sampled = args.sampled + sequence * args.rows_per_sequence;
  int32_t* counts = args.token_counts.Row<int32_t>(slot);
  for (int i = 0; i < kept; ++i) atomicAdd(counts + sampled[i], kSeenInOutput);
  atomicAdd(args.progress.lengths + slot, kept);
  args.progress.pending.Row<int32_t>(slot)[0] = sampled[kept - 1];
}

}  // namespace

void BuildRows(Stream& stream, const BuildRowsArgs& args) {
  const int rows = args.num_sequences * args.rows_per_sequence;
  stream.Launch(BuildRowsKernel, {dim3(CeilDiv(rows, kThreads)), kThreads}, args);
}

void Accept(Stream& stream, const AcceptArgs& args) {
  stream.Launch(AcceptKernel, {dim3(CeilDiv(args.num_sequences, kThreads)), kThreads}, args);
}

}  // namespace hadal::gpu
