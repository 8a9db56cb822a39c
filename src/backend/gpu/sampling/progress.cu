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
  __threadfence();
}

// One thread per sequence. The additions are atomic only so that nothing waits for a load.
__global__ void AcceptKernel(AcceptArgs args) {
  BeginKernel();
  const int sequence = blockIdx.x * kThreads + threadIdx.x;
  if (sequence >= args.num_sequences) return;
  const int slot = args.sequence_slots[sequence];
  const int first_row = sequence * args.rows_per_sequence;
  const int32_t* sampled = args.sampled + first_row;
  int kept = 1;
  if (slot != kIdleSlot) {
    int32_t* pending = args.progress.pending.Row<int32_t>(slot);
    int32_t* counts = args.token_counts.Row<int32_t>(slot);
    while (kept < args.rows_per_sequence && sampled[kept - 1] == pending[kept]) ++kept;
    for (int i = 0; i < kept; ++i) atomicAdd(counts + sampled[i], kSeenInOutput);
    atomicAdd(args.progress.lengths + slot, kept);
    pending[0] = sampled[kept - 1];
  }
  args.num_kept[sequence] = kept;
  args.last_rows[sequence] = first_row + kept - 1;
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
