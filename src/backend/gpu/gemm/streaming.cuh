// Matrix products with few tokens, plain or by routed expert, with weights in any format.
//
// Work split: a block takes a tile of tokens and a few strips. Its warps divide the strips
// and, in turn, each strip's units, and add up through shared memory at the end.
//
// Speed: bound by reading weights. A warp fills its ring before it waits for the kernel ahead, so
// memory stays busy across the gaps between kernels. A block of a chained product waits only for
// the blocks that write its own input.
#pragma once

#include "backend/gpu/gemm/divisor.h"
#include "backend/gpu/gemm/epilogue.cuh"
#include "backend/gpu/gemm/f16_ring.cuh"
#include "backend/gpu/gemm/sub_blocks.cuh"

namespace hadal::gpu::streaming {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;

// A few tokens are copied to shared memory in one go, and can be normalised there. Loads return in
// order, so reading them along the way would also drain the ring at each step. The limit leaves
// room for two blocks in 227 KB.
inline constexpr int kMaxStagedTokens = 4;
inline constexpr int kMaxStagedBytes = 40 << 10;
inline constexpr int kNormChunks = 4;            // Of eight values, for each thread.
inline constexpr int kPrefetchBytes = 16 << 10;  // For each warp.
inline constexpr int kStagePadding = 8;          // Keeps the tokens' rows in different banks.

// The warps for which an SM has registers.
constexpr int ResidentWarps(int runs, int strips) { return strips == 1 ? 24 : runs < 4 ? 16 : 8; }

// Links the blocks of two chained products that have the same tile or group. Its counter rises as
// each writer ends and each reader begins, and the last reader takes it back to 0.
struct Link {
  uint32_t* counters = nullptr;
  int writers = 0;
  int readers = 0;
  bool reads = false;

  // The whole block calls these. A reader cannot hold up a writer: it starts after all of them.
  __device__ void AwaitInput(int index) const {
    if (!reads) return AwaitInputs();
    if (threadIdx.x == 0) {
      while (LoadAcquiring(counters + index) < writers) continue;
      atomicInc(counters + index, writers + readers - 1);
    }
    __syncthreads();
  }
  __device__ void AnnounceOutput(int index) const {
    if (counters == nullptr || reads) return;
    __syncthreads();
    if (threadIdx.x == 0) IncrementReleasing(counters + index);
  }
};

struct Job {
  Gemm gemm;
  int end_block;  // Of this job, in the grid.
  int units;      // Of a strip.
  int splits;     // Warps that share a strip: 2 to the power of `split_bits`.
  int split_bits;
  int step_bits;        // Likewise for those in all parts.
  int block_rows;       // Sets of those in a block.
  Divisor row_blocks;   // Blocks that cover a group's rows.
  Divisor token_tiles;  // 1 when routed.
  int staged_tokens;    // A block with more reads them from global memory as it goes.
  int staged_stride;
  Link link;
  BookRange book;
};

struct Jobs {
  Job jobs[kMaxProjections];
  InputNorm input;
  bool routed;     // Any of them.
  int book_bytes;  // The most of any. In shared memory it lies between the rings and the tokens.
};

__device__ inline void LoadGains(const Norm& norm, int cols, float (&gains)[kNormChunks][8]) {
#pragma unroll
  for (int i = 0; i < kNormChunks; ++i) {
    const int col = (i * kThreads + threadIdx.x) * 8;
#pragma unroll
    for (float& gain : gains[i]) gain = 1;
    if (norm.gain != nullptr && col < cols) Load8(norm.gain + col, gains[i]);
  }
}

// Each thread normalises the chunks that it copied itself.
__device__ inline void NormaliseRow(Bf16* row, int cols, float eps,
                                    const float (&gains)[kNormChunks][8], Bf16* copy) {
  float squares = 0;
  float values[8];
#pragma unroll
  for (int i = 0; i < kNormChunks; ++i) {
    const int col = (i * kThreads + threadIdx.x) * 8;
    if (col >= cols) break;
    Load8(row + col, values);
#pragma unroll
    for (const float value : values) squares += value * value;
  }
  const float scale = rsqrtf(BlockSum(squares) / cols + eps);
#pragma unroll
  for (int i = 0; i < kNormChunks; ++i) {
    const int col = (i * kThreads + threadIdx.x) * 8;
    if (col >= cols) break;
    Load8(row + col, values);
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] *= scale * gains[i][j];
    Store8(row + col, values);
    if (copy != nullptr) Store8(copy + col, values);
  }
}

// What one block computes.
struct Assignment {
  int outer;    // The tile, group or part.
  int group;    // Of the weights.
  int x_group;  // These two differ from `group` when the product is routed or cut into parts.
  int out_group;
  int part;
  int row_block;
  int first_token;
  int tokens;
  int channels;  // As in ExpertTile.
};

// Of a routed product, it leaves out what the tile says.
__device__ inline Assignment Assign(const Job& job, int block, int tile_tokens) {
  const Gemm& gemm = job.gemm;
  const int rest = job.token_tiles.Quotient(block);
  const int outer = job.row_blocks.Quotient(rest);
  const int first_token = (block - rest * job.token_tiles.value) * tile_tokens;
  const bool cut = gemm.parts > 1;
  const int group = cut || gemm.routed() ? 0 : outer;
  return {.outer = outer,
          .group = group,
          .x_group = group,
          .out_group = gemm.routed() ? 0 : outer,
          .part = cut ? outer : 0,
          .row_block = rest - outer * job.row_blocks.value,
          .first_token = first_token,
          .tokens = min(tile_tokens, static_cast<int>(gemm.x.rows) - first_token)};
}

__device__ inline void ReadTile(const Gemm& gemm, Assignment& mine) {
  // Admitting the next kernel only after this wait is what lets it read the tiles at once.
  if (!gemm.routing.awaited) AwaitInputs();
  const int4 tile = LoadInOrder(gemm.routing.tiles + mine.outer);
  mine.group = tile.x;
  mine.first_token = tile.y;
  mine.tokens = tile.z;
  mine.channels = tile.w;
}

// The row of Gemm::x for one of the block's tokens.
__device__ inline const Bf16* InputRow(const Gemm& gemm, const Assignment& mine, int token) {
  int row = mine.first_token + token;
  if (gemm.routing.x_rows != nullptr) row = gemm.x.rows == 1 ? 0 : gemm.routing.x_rows[row];
  return gemm.x.Row<Bf16>(row) + mine.x_group * gemm.x_group_stride;
}

__device__ inline void CopyInput(const Job& job, const Assignment& mine, Bf16* staged) {
  const Gemm& gemm = job.gemm;
  const int cols = gemm.weight.cols;
  for (int token = 0; token < mine.tokens; ++token) {
    const Bf16* source = InputRow(gemm, mine, token);
    for (int col = threadIdx.x * 8; col < cols; col += kThreads * 8) {
      CopyAsync16(staged + token * job.staged_stride + col, source + col);
    }
  }
}

// Waits for the kernel ahead, then brings the block's tokens to `staged`.
template <bool kInF16>
__device__ inline void StageInput(const Job& job, const Assignment& mine, const InputNorm& input,
                                  Bf16* staged) {
  const Gemm& gemm = job.gemm;
  const int cols = gemm.weight.cols;
  float gains[kNormChunks][8];
  LoadGains(input.norm, cols, gains);
  kInF16 ? AwaitInputs() : job.link.AwaitInput(mine.outer);
  CopyInput(job, mine, staged);
  CommitCopies();
  AwaitCopies<0>();
  if (!input.norm.absent()) {
    const bool copies = blockIdx.x == 0 && !input.copy.absent();
    for (int token = 0; token < mine.tokens; ++token) {
      NormaliseRow(staged + token * job.staged_stride, cols, input.norm.eps, gains,
                   copies ? input.copy.Row<Bf16>(token) : nullptr);
    }
  }
#pragma unroll 1
  for (int token = 0; kInF16 && token < mine.tokens; ++token)
    ConvertRowToF16(staged + token * job.staged_stride, cols);
  __syncthreads();
}

// Each warp has left its sums at the start of its ring, as [kStrips, tile tokens, kStripRows].
template <int kRuns, int kStrips>
__device__ void ReduceAndStore(const Job& job, const Assignment& mine, const std::byte* rings) {
  const Gemm& gemm = job.gemm;
  // These counts are powers of two, and divisions would be a good part of a short kernel's end.
  const int strip_bits = kStrips == 2 && !gemm.gated() ? 1 : 0;  // Of a warp's strips of output.
  const int quad_bits = __ffs(job.block_rows * kStripRows / 4) - 1 + strip_bits;
#pragma unroll 1
  for (int item = threadIdx.x; item < mine.tokens << quad_bits; item += kThreads) {
    const int token = item >> quad_bits;
    const int quad = item - (token << quad_bits);
    const int row = ((mine.row_block << quad_bits) + quad) * 4;
    if (row >= gemm.weight.rows) continue;
    const auto total = [&](int strip) {
      const std::byte* first = rings + (quad / 4 >> strip_bits) * job.splits * kRingBytes;
      float4 sum = {};
#pragma unroll
      for (int split = 0; split < kWarps; ++split) {
        if (split >= job.splits) continue;
        const float4 part = reinterpret_cast<const float4*>(
            first + split * kRingBytes)[(strip * kRuns * kTokensPerMma + token) * 4 + quad % 4];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      return sum;
    };
    float4 values = FinishSums(gemm.weight, mine.group, row, total(quad / 4 & strip_bits));
    if (kStrips == 2 && gemm.gated()) {
      values = SwiGlu(values, FinishSums(gemm.up, mine.group, row, total(1)), gemm.swiglu_limit);
    }
    StoreOutputs(gemm, mine.first_token + token, mine.out_group, row, values);
  }
}

template <template <int> class Ring, int kRuns, int kStrips>
__global__ void __launch_bounds__(kThreads, ResidentWarps(kRuns, kStrips) / kWarps)
    StreamingGemmKernel(const __grid_constant__ Jobs all) {
  std::byte* const shared = DynamicShared<std::byte>();
  __shared__ __align__(16) uint32_t job_copy[sizeof(Job) / 4];
  int index = 0;
  while (blockIdx.x >= all.jobs[index].end_block) ++index;
  const Job& job = all.jobs[index];
  const Gemm& gemm = job.gemm;
  Assignment mine = Assign(job, blockIdx.x - (index > 0 ? all.jobs[index - 1].end_block : 0),
                           kRuns * kTokensPerMma);
  // All that does not depend on the router's choice comes before the wait for it.
  const Element element = gemm.weight.element;
  const int warp_row = mine.row_block * job.block_rows + (WarpIndex() >> job.split_bits);
  const int first_unit = (mine.part << job.split_bits) + (WarpIndex() & (job.splits - 1));
  constexpr bool kHasBook = Ring<kStrips>::kHasBook;
  constexpr bool kInF16 = Ring<kStrips>::kInF16;  // Then no product is routed, and all are staged.
  Ring<kStrips> ring;
  ring.ring = shared + WarpIndex() * kRingBytes;
  ring.step = 1 << job.step_bits;
  ring.cache_policy = CachePolicy(job.token_tiles.value == 1);
#pragma unroll
  for (int i = 0; i < kStrips; ++i) {
    const PackedMatrix& matrix = i == 1 && gemm.gated() ? gemm.up : gemm.weight;
    const int strip = gemm.gated() ? warp_row : warp_row * kStrips + i;
    ring.units[i] = matrix.Units(0, strip) + first_unit * matrix.unit_bytes;
    ring.scales[i] = matrix.BlockScales(0, strip) + first_unit;
  }
  if (!kInF16 && gemm.routed()) ReadTile(gemm, mine);
  AdmitNextKernel();
  if (mine.tokens == 0) return;
  int units = job.units;
  // A tile's channels are the rows of its first product and the columns of its second.
  if (mine.channels > 0) {
    if (!gemm.gated() && !gemm.half_of_gated) {
      units = mine.channels / UnitCols(element);
    } else if (mine.row_block * job.block_rows * kStripRows >= mine.channels) {
      return job.link.AnnounceOutput(mine.outer);
    }
  }
  ring.count = (units - first_unit + ring.step - 1) >> job.step_bits;
  const int64_t group_offset = gemm.weight.GroupOffset(mine.group);  // The same for `up`.
#pragma unroll
  for (int i = 0; i < kStrips; ++i) {
    ring.units[i] += group_offset;
    ring.scales[i] += group_offset >> 2;
  }
  auto* book = reinterpret_cast<uint32_t*>(shared + kWarps * kRingBytes);
  Bf16* staged =
      reinterpret_cast<Bf16*>(shared + kWarps * kRingBytes + (kHasBook ? all.book_bytes : 0));
  if constexpr (kHasBook) job.book.CopyTo(book);  // As part of the ring's first stage.
  const bool is_staged = kInF16 || (kRuns == 1 && mine.tokens <= job.staged_tokens);
  // A block that has already waited sends for its input first, as part of the ring's first stage.
  const bool input_first = !kInF16 && is_staged && gemm.routed() && !gemm.routing.awaited;
  if (input_first) CopyInput(job, mine, staged);
  ring.Start(gemm.weight);
  // Shared experts find room while the router works, when memory has nothing else to do.
  if (!kInF16 && all.routed && !gemm.routed()) ring.PrefetchNext(gemm.weight, kPrefetchBytes);
  // The first read of each line of the parameters is slow, so the end's are read before the wait.
  for (int word = threadIdx.x; word < sizeof(Job) / 4; word += kThreads) {
    job_copy[word] = reinterpret_cast<const uint32_t*>(&job)[word];
  }

  if (input_first) {
    ring.AwaitFirstStage(gemm.weight);
    __syncthreads();
  } else if (is_staged) {
    StageInput<kInF16>(job, mine, all.input, staged);
  } else {
    job.link.AwaitInput(mine.outer);
    if (kHasBook && job.book.size > 0) {
      ring.AwaitFirstStage(gemm.weight);
      __syncthreads();
    }
  }
  float sums[kStrips][kRuns][4] = {};
  if constexpr (kInF16) {
    ring.Multiply(first_unit, staged, job.staged_stride, gemm.weight.cols, mine.tokens, sums);
  } else {
    LaneInputs<kRuns> inputs;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int token = run * kTokensPerMma + LaneIndex() / 4;
      const bool present = token < mine.tokens;
      inputs.end[run] = present ? gemm.weight.cols : 0;
      inputs.rows[run] = is_staged ? staged + token * job.staged_stride
                                   : InputRow(gemm, mine, present ? token : 0);
    }
    ring.Multiply(gemm.weight, first_unit, inputs, book, sums);
  }

  auto* partial = reinterpret_cast<float*>(ring.ring);
#pragma unroll
  for (int i = 0; i < kStrips * kRuns * 4; ++i) {
    const int token = i / 4 * kTokensPerMma + LaneIndex() % 4 * 2 + i % 2;
    partial[token * kStripRows + LogicalRow(i / 2 % 2 * 8 + LaneIndex() / 4)] =
        sums[i / 4 / kRuns][i / 4 % kRuns][i % 4];
  }
  __syncthreads();
  // By value, so that its fields are loaded together and not one after another.
  const Job copy = *reinterpret_cast<const Job*>(job_copy);
  ReduceAndStore<kRuns, kStrips>(copy, mine, shared);
  if (!kInF16) copy.link.AnnounceOutput(mine.outer);
}

using Kernel = void (*)(Jobs);

template <template <int> class Ring>
Kernel KernelFor(int tile_tokens, bool two_strips) {
  return tile_tokens == 32   ? StreamingGemmKernel<Ring, 4, 2>
         : tile_tokens == 16 ? StreamingGemmKernel<Ring, 2, 2>
         : two_strips        ? StreamingGemmKernel<Ring, 1, 2>
                             : StreamingGemmKernel<Ring, 1, 1>;
}

Kernel KernelForSubBlocks(int tile_tokens, bool two_strips);

}  // namespace hadal::gpu::streaming
