#include "backend/batch.h"
#include "backend/gpu/gemm/block_weights.h"
#include "backend/gpu/gemm/sub_blocks.cuh"

namespace hadal::gpu {
namespace {

constexpr int kThreads = 128;

// A thread for each row of each unit. The grid's second dimension is the strips.
__global__ void PackBlocksKernel(PackedMatrix matrix, int group, int first_strip,
                                 StoredMatrix source) {
  BeginKernel();
  const int unit = (blockIdx.x * kThreads + threadIdx.x) / kStripRows;
  if (unit >= matrix.units_per_strip) return;
  const int row = blockIdx.y * kStripRows + threadIdx.x % kStripRows;
  const blocks::StoredRow stored = {source.values + row * source.row_stride_bytes,
                                    source.scales + row * source.scale_stride, source.tensor_scale};
  blocks::Visit(matrix.format, [&](auto format) {
    blocks::PackUnitRow<decltype(format)::value>(
        stored, unit * blocks::kUnitSubBlocks,
        row < source.rows ? matrix.cols / blocks::kSubBlockCols : 0,
        matrix.Units(group, first_strip + blockIdx.y) + unit * matrix.unit_bytes, row % kStripRows);
  });
}

// One block for each strip.
__global__ void FillBlocksKernel(PackedMatrix matrix, uint64_t seed, blocks::RandomUnits random) {
  BeginKernel();
  auto* words = reinterpret_cast<uint32_t*>(
      matrix.Units(blockIdx.x / matrix.strips(), blockIdx.x % matrix.strips()));
  const uint64_t first = MixBits(MixBits(seed) + blockIdx.x);
  for (int i = threadIdx.x; i < matrix.units_per_strip * matrix.unit_bytes / 4; i += kThreads) {
    words[i] = random.WordAt(4 * i % matrix.unit_bytes, MixBits(first + i));
  }
}

// Sub-block `index` of a row, rounded only once.
__device__ void LoadSubBlockPairs(const PackedMatrix& matrix, BookRange book, int group, int row,
                                  int index, uint32_t (&pairs)[kSubBlockPairs]) {
  const std::byte* unit =
      matrix.Units(group, row / kStripRows) + index / blocks::kUnitSubBlocks * matrix.unit_bytes;
  VisitBlocks(matrix.format, [&](auto format) {
    SubBlockWeights<decltype(format)::value> weights;
    weights.Load(unit, row % kStripRows, index % blocks::kUnitSubBlocks);
    weights.ForEachPair(
        DeviceBook(book.start), [](blocks::Scale<float> scale) { return scale; },
        [&](int pair, int codes, blocks::Scale<float> scale) {
          constexpr int kZero = blocks::TypeOf(decltype(format)::value).zero;
          pairs[pair] = PackBf16(scale.scale * ((codes & 255) - kZero) + scale.minimum,
                                 scale.scale * ((codes >> 16) - kZero) + scale.minimum);
        });
  });
}

// Where the rows of a matrix go: to those of `out`, by `tokens`, or else to the columns of `keys`.
struct RowTargets {
  const int32_t* tokens;
  Tensor out;
  PackedMatrix keys;
};

// A thread for each sub-block. The grid is [rows, runs of sub-blocks, groups]. One kernel has both
// uses, since it holds every decoder.
__global__ void WidenRowsKernel(PackedMatrix matrix, BookRange book, RowTargets targets) {
  BeginKernel();
  const int index = blockIdx.y * blockDim.x + threadIdx.x;
  const int first = index * blocks::kSubBlockCols;
  const int row = targets.keys.absent() ? targets.tokens[blockIdx.x] : blockIdx.x;
  if (first >= matrix.cols || row == kImageToken) return;
  uint32_t pairs[kSubBlockPairs];
  LoadSubBlockPairs(matrix, book, blockIdx.z, row, index, pairs);
#pragma unroll
  for (int i = 0; i < blocks::kSubBlockCols; ++i) {
    const Bf16 value =
        __float2bfloat16(i % 2 == 0 ? UnpackBf16(pairs[i / 2]).x : UnpackBf16(pairs[i / 2]).y);
    if (!targets.keys.absent()) {
      *reinterpret_cast<Bf16*>(ElementAddress(targets.keys, blockIdx.z, first + i, row)) = value;
    }
#pragma unroll 1
    for (int col = first + i; col < targets.out.cols; col += matrix.cols)
      targets.out.Row<Bf16>(blockIdx.x)[col] = value;
  }
}

void WidenRows(Stream& stream, const PackedMatrix& matrix, int rows, const RowTargets& targets) {
  stream.Launch(
      WidenRowsKernel,
      {.grid = dim3(rows, CeilDiv(matrix.cols, kWarpSize * blocks::kSubBlockCols), matrix.groups),
       .block = kWarpSize},
      matrix, BookRange::Of(matrix), targets);
}

}  // namespace

void PackBlocks(Stream& stream, const PackedMatrix& matrix, int group, int first_strip,
                const StoredMatrix& rows) {
  stream.Launch(PackBlocksKernel,
                {.grid = dim3(CeilDiv(matrix.units_per_strip * kStripRows, kThreads),
                              CeilDiv(rows.rows, kStripRows)),
                 .block = kThreads},
                matrix, group, first_strip, rows);
}

void FillBlocks(Stream& stream, const PackedMatrix& matrix, uint64_t seed, float deviation) {
  stream.Launch(FillBlocksKernel,
                {.grid = dim3(matrix.groups * matrix.strips()), .block = kThreads}, matrix, seed,
                blocks::RandomUnits::Of(matrix.format, deviation));
}

void TransposeBlockKeys(Stream& stream, const PackedMatrix& kv_b, const PackedMatrix& keys) {
  WidenRows(stream, kv_b, keys.cols, {.keys = keys});
}

void EmbedBlocks(Stream& stream, const PackedMatrix& table, const EmbedArgs& args) {
  WidenRows(stream, table, args.out.rows, {.tokens = args.tokens, .out = args.out});
}

}  // namespace hadal::gpu
