// Matrix products with few tokens, plain or by routed expert, with weights in any format.
//
// Work split: a block takes a tile of tokens and a few strips. Its warps divide the strips
// and, in turn, each strip's units, and add up through shared memory at the end.
//
// Speed: bound by reading weights. A warp fills its ring before it waits for the kernel ahead, so
// memory stays busy across the gaps between kernels. A block of a chained product waits only for
// the blocks that write its own input.

#include <algorithm>
#include <bit>

#include "backend/gpu/gemm/epilogue.cuh"
#include "backend/gpu/gemm/streaming.h"
#include "backend/gpu/gemm/weight_ring.cuh"
#include "base/error.h"

namespace hadal::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

// A few tokens are copied to shared memory in one go, and can be normalised there. Loads return in
// order, so reading them along the way would also drain the ring at each step. The limit leaves
// room for two blocks in 227 KB.
constexpr int kMaxStagedTokens = 4;
constexpr int kMaxStagedBytes = 40 << 10;
constexpr int kNormChunks = 4;            // Of eight values, for each thread.
constexpr int kPrefetchBytes = 16 << 10;  // For each warp.
constexpr int kStagePadding = 8;          // Keeps the tokens' rows in different banks.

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

// Divides numbers below 2^31 by a product and a shift. A real division takes some 30 instructions,
// which a block would spend before it fetches any weight.
struct Divisor {
  int value;
  int shift;
  uint32_t factor;

  static Divisor Of(int value) {
    const int shift = std::bit_width(static_cast<uint32_t>(value - 1));
    return {value, shift, static_cast<uint32_t>((((1ULL << shift) - value) << 32) / value + 1)};
  }
  __device__ int Quotient(uint32_t number) const {
    return (__umulhi(number, factor) + number) >> shift;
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
  Link link;
};

struct Jobs {
  Job jobs[kMaxProjections];
  InputNorm input;
  bool routed;  // Any of them.
};

__device__ void LoadGains(const Norm& norm, int cols, float (&gains)[kNormChunks][8]) {
#pragma unroll
  for (int i = 0; i < kNormChunks; ++i) {
    const int col = (i * kThreads + threadIdx.x) * 8;
#pragma unroll
    for (float& gain : gains[i]) gain = 1;
    if (norm.gain != nullptr && col < cols) Load8(norm.gain + col, gains[i]);
  }
}

// Each thread normalises the chunks that it copied itself.
__device__ void NormaliseRow(Bf16* row, int cols, float eps, const float (&gains)[kNormChunks][8],
                             Bf16* copy) {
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
__device__ Assignment Assign(const Job& job, int block, int tile_tokens) {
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

__device__ void ReadTile(const Gemm& gemm, Assignment& mine) {
  // Admitting the next kernel only after this wait is what lets it read the tiles at once.
  if (!gemm.routing.awaited) AwaitInputs();
  const int4 tile = LoadInOrder(gemm.routing.tiles + mine.outer);
  mine.group = tile.x;
  mine.first_token = tile.y;
  mine.tokens = tile.z;
  mine.channels = tile.w;
}

// The row of Gemm::x for one of the block's tokens.
__device__ const Bf16* InputRow(const Gemm& gemm, const Assignment& mine, int token) {
  int row = mine.first_token + token;
  if (gemm.routing.x_rows != nullptr) row = gemm.x.rows == 1 ? 0 : gemm.routing.x_rows[row];
  return gemm.x.Row<Bf16>(row) + mine.x_group * gemm.x_group_stride;
}

__device__ void CopyInput(const Gemm& gemm, const Assignment& mine, Bf16* staged) {
  const int cols = gemm.weight.cols;
  for (int token = 0; token < mine.tokens; ++token) {
    const Bf16* source = InputRow(gemm, mine, token);
    for (int col = threadIdx.x * 8; col < cols; col += kThreads * 8) {
      CopyAsync16(staged + token * (cols + kStagePadding) + col, source + col);
    }
  }
}

// Waits for the kernel ahead, then brings the block's tokens to `staged`.
__device__ void StageInput(const Job& job, const Assignment& mine, const InputNorm& input,
                           Bf16* staged) {
  const Gemm& gemm = job.gemm;
  const int cols = gemm.weight.cols;
  float gains[kNormChunks][8];
  LoadGains(input.norm, cols, gains);
  job.link.AwaitInput(mine.outer);
  CopyInput(gemm, mine, staged);
  CommitCopies();
  AwaitCopies<0>();
  if (!input.norm.absent()) {
    const bool copies = blockIdx.x == 0 && !input.copy.absent();
    for (int token = 0; token < mine.tokens; ++token) {
      NormaliseRow(staged + token * (cols + kStagePadding), cols, input.norm.eps, gains,
                   copies ? input.copy.Row<Bf16>(token) : nullptr);
    }
  }
  __syncthreads();
}

template <int kRuns, int kStrips>
__device__ void Multiply(Element element, const WeightRing<kStrips>& ring, int first_unit,
                         const LaneInputs<kRuns>& inputs, float (&sums)[kStrips][kRuns][4]) {
  switch (element) {
    case Element::kBf16:
      return MultiplyRing<Element::kBf16>(ring, first_unit, inputs, sums);
    case Element::kF16:
      return MultiplyRing<Element::kF16>(ring, first_unit, inputs, sums);
    case Element::kSplitF32:
      return MultiplyRing<Element::kSplitF32>(ring, first_unit, inputs, sums);
    case Element::kE4m3:
      return MultiplyRing<Element::kE4m3>(ring, first_unit, inputs, sums);
    case Element::kE2m1:
      return MultiplyRing<Element::kE2m1>(ring, first_unit, inputs, sums);
  }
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

template <int kRuns, int kStrips>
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
  WeightRing<kStrips> ring = {.ring = shared + WarpIndex() * kRingBytes,
                              .step = 1 << job.step_bits,
                              .cache_policy = CachePolicy(job.token_tiles.value == 1)};
#pragma unroll
  for (int i = 0; i < kStrips; ++i) {
    const PackedMatrix& matrix = i == 1 && gemm.gated() ? gemm.up : gemm.weight;
    const int strip = gemm.gated() ? warp_row : warp_row * kStrips + i;
    ring.units[i] = matrix.Units(0, strip) + first_unit * UnitBytes(element);
    ring.scales[i] = matrix.BlockScales(0, strip) + first_unit;
  }
  if (gemm.routed()) ReadTile(gemm, mine);
  AdmitNextKernel();
  if (mine.tokens == 0) return;
  int units = job.units;
  // A tile's channels are the rows of its first product and the columns of its second.
  if (mine.channels > 0) {
    if (!gemm.gated()) {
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
  Bf16* staged = reinterpret_cast<Bf16*>(shared + kWarps * kRingBytes);
  const bool is_staged = kRuns == 1 && mine.tokens <= job.staged_tokens;
  // A block that has already waited sends for its input first, as part of the ring's first stage.
  const bool input_first = is_staged && gemm.routed() && !gemm.routing.awaited;
  if (input_first) CopyInput(gemm, mine, staged);
#pragma unroll 1
  for (int stage = 0; stage < ring.Stages(element); ++stage) ring.Fetch(element, stage);
  // Shared experts find room while the router works, when memory has nothing else to do.
  if (all.routed && !gemm.routed()) ring.PrefetchNext(element, kPrefetchBytes);
  // The first read of each line of the parameters is slow, so the end's are read before the wait.
  for (int word = threadIdx.x; word < sizeof(Job) / 4; word += kThreads) {
    job_copy[word] = reinterpret_cast<const uint32_t*>(&job)[word];
  }

  if (input_first) {
    ring.AwaitFirstStage(element);
    __syncthreads();
  } else if (is_staged) {
    StageInput(job, mine, all.input, staged);
  } else {
    job.link.AwaitInput(mine.outer);
  }
  LaneInputs<kRuns> inputs;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int token = run * kTokensPerMma + LaneIndex() / 4;
    const bool present = token < mine.tokens;
    inputs.end[run] = present ? gemm.weight.cols : 0;
    inputs.rows[run] = is_staged ? staged + token * (gemm.weight.cols + kStagePadding)
                                 : InputRow(gemm, mine, present ? token : 0);
  }

  float sums[kStrips][kRuns][4] = {};
  Multiply(element, ring, first_unit, inputs, sums);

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
  copy.link.AnnounceOutput(mine.outer);
}

int StagedBytes(int64_t tokens, int64_t cols) {
  return tokens * (cols + kStagePadding) * sizeof(Bf16);
}

int RoomForTokens(const Stream& stream, int64_t cols) {
  const int room = static_cast<int>(stream.max_shared_bytes()) - kWarps * kRingBytes - 1024;
  return std::min(kMaxStagedTokens, std::min(kMaxStagedBytes, room) / StagedBytes(1, cols));
}

int StagedTokens(const Stream& stream, const Gemm& gemm) {
  const int room = RoomForTokens(stream, gemm.weight.cols);
  if (!gemm.routed()) return gemm.x.rows <= room ? gemm.x.rows : 0;
  // With a tile for each row, few experts have a second token.
  return gemm.out.rows <= gemm.routing.count ? std::min(room, 1) : room;
}

int TileTokens(std::span<const Gemm> gemms) {
  int64_t tokens = 0;
  for (const Gemm& gemm : gemms) {
    if (gemm.routed()) return gemm.routing.capacity;
    tokens = std::max(tokens, gemm.x.rows);
  }
  return tokens <= 8 ? 8 : tokens <= 16 ? 16 : 32;
}

int OuterCount(const Gemm& gemm) {
  return gemm.routed() ? gemm.routing.count : gemm.weight.groups * gemm.parts;
}

// More warps to a strip make more, shorter blocks. That pays until the chip is full and a warp's
// share is short enough not to leave a long tail.
Job PlanJob(const Gemm& gemm, int tile_tokens, int strips_per_warp, int num_sms) {
  constexpr int kShortShareBytes = 24 << 10;
  constexpr int kEnoughWarps = 12;  // For each SM.
  const PackedMatrix& weight = gemm.weight;
  HADAL_CHECK(std::has_single_bit<unsigned>(gemm.parts));
  HADAL_CHECK(!gemm.gated() || gemm.up.GroupOffset(-1) == weight.GroupOffset(-1));
  const int warp_rows = CeilDiv(weight.strips(), gemm.gated() ? 1 : strips_per_warp);
  const int token_tiles = gemm.routed() ? 1 : CeilDiv(gemm.x.rows, tile_tokens);
  const int outer = OuterCount(gemm);
  const int strip_units = CeilDiv(weight.cols, UnitCols(weight.element));
  const int units = CeilDiv(strip_units, gemm.parts);
  const auto blocks = [&](int count, int splits) {
    return count * token_tiles * CeilDiv(warp_rows, kWarps / splits);
  };
  const auto wants_more = [&](int splits) {
    const int warps_per_sm = blocks(outer + gemm.routing.others, splits) * kWarps / num_sms;
    const int share_bytes = units * strips_per_warp * UnitBytes(weight.element) / splits;
    return warps_per_sm < kEnoughWarps || share_bytes > kShortShareBytes;
  };
  int splits = 1;
  while (splits < kWarps && 2 * splits <= units && wants_more(splits)) splits *= 2;
  return {.gemm = gemm,
          .end_block = blocks(outer, splits),
          .units = strip_units,
          .splits = splits,
          .split_bits = std::countr_zero<unsigned>(splits),
          .step_bits = std::countr_zero<unsigned>(splits * gemm.parts),
          .block_rows = kWarps / splits,
          .row_blocks = Divisor::Of(CeilDiv(warp_rows, kWarps / splits)),
          .token_tiles = Divisor::Of(token_tiles)};
}

// One kernel's worth of products.
class Launch {
 public:
  Launch(const Stream& stream, std::span<const Gemm> gemms, const InputNorm& input)
      : all_{.input = input, .routed = std::ranges::any_of(gemms, &Gemm::routed)},
        tile_tokens_(TileTokens(gemms)),
        // Two strips halve the input traffic, which matters from two runs of tokens on.
        two_strips_(tile_tokens_ > kTokensPerMma || std::ranges::any_of(gemms, &Gemm::gated)),
        stage_(gemms.back().stage()) {
    HADAL_CHECK(gemms.size() <= kMaxProjections);
    for (size_t i = 0; i < gemms.size(); ++i) {
      const Gemm& gemm = gemms[i];
      Job& job = all_.jobs[i] = PlanJob(gemm, tile_tokens_, two_strips_ ? 2 : 1, stream.num_sms());
      job.end_block = blocks_ += job.end_block;
      job.staged_tokens = tile_tokens_ == kTokensPerMma ? StagedTokens(stream, gemm) : 0;
      HADAL_CHECK(job.staged_tokens > 0 || input.norm.absent());
      staged_bytes_ = std::max(staged_bytes_, StagedBytes(job.staged_tokens, gemm.weight.cols));
    }
  }

  Job& job(size_t index) { return all_.jobs[index]; }

  void Run(Stream& stream) const {
    const auto kernel = tile_tokens_ == 32   ? StreamingGemmKernel<4, 2>
                        : tile_tokens_ == 16 ? StreamingGemmKernel<2, 2>
                        : two_strips_        ? StreamingGemmKernel<1, 2>
                                             : StreamingGemmKernel<1, 1>;
    stream.Launch(kernel,
                  {.grid = dim3(blocks_),
                   .block = kThreads,
                   .shared_bytes = size_t{kWarps} * kRingBytes + staged_bytes_,
                   .stage = stage_},
                  all_);
  }

 private:
  Jobs all_;
  int tile_tokens_;
  bool two_strips_;
  OpStage stage_;
  int blocks_ = 0;
  int staged_bytes_ = 0;
};

}  // namespace

bool CanNormaliseWhileStreaming(const Stream& stream, const Tensor& x) {
  return x.rows <= RoomForTokens(stream, x.cols) && x.cols <= kNormChunks * kThreads * 8;
}

void StreamGemms(Stream& stream, std::span<const Gemm> gemms, const InputNorm& input) {
  Launch(stream, gemms, input).Run(stream);
}

void StreamChainedGemms(Stream& stream, std::span<const Gemm> first, std::span<const Gemm> second) {
  Launch writing(stream, first, {});
  Launch reading(stream, second, {});
  int counters = 0;
  for (const Gemm& gemm : first) counters += OuterCount(gemm);
  for (size_t i = 0; counters <= Stream::kNumCounters && i < first.size(); ++i) {
    Job& writer = writing.job(i);
    Job& reader = reading.job(i);
    counters -= OuterCount(first[i]);
    writer.link =
        reader.link = {.counters = reinterpret_cast<uint32_t*>(stream.counters() + counters),
                       .writers = writer.row_blocks.value * writer.token_tiles.value,
                       .readers = reader.row_blocks.value * reader.token_tiles.value};
    reader.link.reads = true;
  }
  writing.Run(stream);
  reading.Run(stream);
}

}  // namespace hadal::gpu
