// Packs stored weights or makes up random ones, and looks up embeddings.
#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/batch.h"
#include "backend/gpu/gemm/block_weights.h"
#include "backend/gpu/gemm/elements.cuh"
#include "backend/gpu/gemm/weights.h"
#include "backend/gpu/ops.h"
#include "base/error.h"

namespace hadal::gpu {
namespace {

constexpr int kThreads = 128;  // One for each 16-byte piece of a unit.

// Some rows of a stored matrix, copied densely to device memory.
struct StoredRows {
  const std::byte* values;
  const uint8_t* e8m0_scales;  // [rows, cols / kMxfp4GroupSize]
  int row_bytes;
  int first_strip;
  int rows;
};

// One block for each unit. Padding becomes zero.
__global__ void PackKernel(PackedMatrix matrix, int group, StoredRows source) {
  BeginKernel();
  const bool narrow = matrix.element == Element::kE2m1;
  const int pieces = (narrow ? kE2m1RowBytes : kRowBytes) / 16;
  const int stored_row = threadIdx.x / pieces;
  if (stored_row >= kStripRows) return;
  const int row = blockIdx.y * kStripRows + LogicalRow(stored_row);
  const int piece = blockIdx.x * pieces + threadIdx.x % pieces;
  const bool present = row < source.rows && piece * 16 < source.row_bytes;

  uint32_t words[4] = {};
  for (int i = 0; i < 4; ++i) {
    if (!present || piece * 16 + 4 * i >= source.row_bytes) break;
    words[i] =
        reinterpret_cast<const uint32_t*>(source.values + row * source.row_bytes)[piece * 4 + i];
    if (narrow) words[i] = InterleaveE2m1(words[i]);
    if (matrix.element == Element::kSplitF32) words[i] = SplitF32(__uint_as_float(words[i]));
  }
  std::byte* unit =
      matrix.Units(group, source.first_strip + blockIdx.y) + blockIdx.x * matrix.unit_bytes;
  const int offset = narrow ? threadIdx.x * 16 : PieceOffset(stored_row, threadIdx.x % pieces);
  *reinterpret_cast<uint4*>(unit + offset) = {words[0], words[1], words[2], words[3]};
  if (narrow) {
    const int scale = present ? source.e8m0_scales[row * (source.row_bytes / 16) + piece] : 0;
    unit[kE2m1ScalesOffset + threadIdx.x] = static_cast<std::byte>(scale + kE2m1ScaleShift);
  }
}

// One block for each column and head, one thread for each row of keys.
__global__ void TransposeKeysKernel(PackedMatrix kv_b, PackedMatrix keys) {
  BeginKernel();
  const int row = threadIdx.x;
  const int col = blockIdx.x;
  const int head = blockIdx.y;
  std::byte* target = ElementAddress(keys, head, col, row);
  if (keys.element == Element::kBf16) {
    *reinterpret_cast<Bf16*>(target) = __float2bfloat16(LoadWeight(kv_b, head, row, col));
    return;
  }
  *target = *ElementAddress(kv_b, head, row, col);
  if (row == 0 && col % kFp8BlockSize == 0) {
    *keys.BlockScales(head, col / kStripRows) = kv_b.BlockScales(head, 0)[col / kFp8BlockSize];
  }
}

// Bell-shaped, with mean 0 and deviation 1: the sum of two bytes.
__device__ float Bell(uint32_t bits) {
  return static_cast<float>(static_cast<int>((bits & 255) + (bits >> 8 & 255)) - 255) / 104.5F;
}

constexpr float kE4m3FillDeviation = 64;

__device__ uint32_t RandomWord(Element element, uint64_t bits, float deviation) {
  const auto value = [&](int i, float scale) { return Bell(bits >> (16 * i)) * scale; };
  switch (element) {
    case Element::kBf16:
      return PackBf16(value(0, deviation), value(1, deviation));
    case Element::kF16:
      return PackF16(value(0, deviation), value(1, deviation));
    case Element::kSplitF32:
      return SplitF32(value(0, deviation));
    case Element::kE4m3:
    case Element::kE4m3Small:
      return PackE4m3(value(0, kE4m3FillDeviation), value(1, kE4m3FillDeviation),
                      value(2, kE4m3FillDeviation), value(3, kE4m3FillDeviation));
    case Element::kE2m1:
    case Element::kBlocks:
      break;
  }
  return bits;
}

// Four scales, each one of the two powers of two around the wanted one, in the proportion that
// gives uniformly random codes this deviation.
__device__ uint32_t RandomE2m1Scales(uint64_t bits, float deviation) {
  constexpr float kCodeDeviation = 2.926F;
  int exponent;
  const float ratio = 2 * frexpf(deviation / kCodeDeviation, &exponent);
  const float share_of_larger = (ratio * ratio - 1) / 3;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    const bool larger = (bits >> (16 * i) & 0xffff) < share_of_larger * 0x10000;
    word |= (exponent - 1 + larger + 127 + kE2m1ScaleShift) << (8 * i);
  }
  return word;
}

// One block for each strip. Padding gets values too: kernels give it zeros to multiply.
__global__ void FillKernel(PackedMatrix matrix, uint64_t seed, float deviation) {
  BeginKernel();
  const int group = blockIdx.x / matrix.strips();
  const int strip = blockIdx.x % matrix.strips();
  const int unit_words = matrix.unit_bytes / 4;
  auto* words = reinterpret_cast<uint32_t*>(matrix.Units(group, strip));
  const float scale = deviation / kE4m3FillDeviation;
  const uint64_t first = MixBits(MixBits(seed) + blockIdx.x);
  for (int i = threadIdx.x; i < matrix.units_per_strip * unit_words; i += kThreads) {
    const uint64_t bits = MixBits(first + i);
    const bool is_scale =
        matrix.element == Element::kE2m1 && i % unit_words >= kE2m1ScalesOffset / 4;
    words[i] =
        is_scale ? RandomE2m1Scales(bits, deviation) : RandomWord(matrix.element, bits, deviation);
    if (i % unit_words >= kSmallScalesOffset / 4) words[i] = __float_as_uint(scale);
  }
  if (matrix.element != Element::kE4m3) return;
  if (matrix.row_scales && threadIdx.x < kStripRows) {
    matrix.RowScales(group)[strip * kStripRows + threadIdx.x] = scale;
  }
  for (int i = threadIdx.x; strip % kStripsPerScale == 0 && i < matrix.units_per_strip;
       i += kThreads) {
    matrix.BlockScales(group, strip)[i] = matrix.row_scales ? 1.0F : scale;
  }
}

// One block for each token and run of kThreads columns.
__global__ void EmbedKernel(PackedMatrix table, const int32_t* tokens, Tensor out) {
  BeginKernel();
  const int col = blockIdx.y * kThreads + threadIdx.x;
  if (col >= table.cols || tokens[blockIdx.x] == kImageToken) return;
  const Bf16 value = __float2bfloat16(LoadWeight(table, 0, tokens[blockIdx.x], col));
  for (int i = col; i < out.cols; i += table.cols) out.Row<Bf16>(blockIdx.x)[i] = value;
}

void Upload(Stream& stream, float* target, const std::vector<float>& values) {
  CheckCuda(cudaMemcpyAsync(target, values.data(), values.size() * sizeof(float), cudaMemcpyDefault,
                            stream.handle()));
}

void LoadFp8Scales(Stream& stream, const PackedMatrix& matrix, int group,
                   const StoredMatrix& stored) {
  const bool per_row = stored.format == WeightFormat::kFp8Channel;
  std::vector<float> scales;
  for (int row = 0; row < matrix.rows; row += kFp8BlockSize) {
    for (int col = 0; col < matrix.cols; col += kFp8BlockSize) {
      scales.push_back(per_row ? 1.0F : stored.ScaleAt(row, col));
    }
  }
  Upload(stream, matrix.BlockScales(group, 0), scales);
  if (!per_row) return;
  scales.assign(matrix.strips() * kStripRows, 0.0F);
  for (int row = 0; row < matrix.rows; ++row) scales[row] = stored.ScaleAt(row, 0);
  Upload(stream, matrix.RowScales(group), scales);
}

void LoadSmallScales(Stream& stream, const PackedMatrix& matrix, int group,
                     const StoredMatrix& stored) {
  std::vector<std::array<float, kSmallScales>> scales;
  for (int strip = 0; strip < matrix.strips(); ++strip) {
    for (int unit = 0; unit < matrix.units_per_strip; ++unit)
      scales.push_back(SmallScales(stored, strip, unit));
  }
  CheckCuda(cudaMemcpy2DAsync(matrix.Units(group, 0) + kSmallScalesOffset, matrix.unit_bytes,
                              scales.data(), sizeof(scales[0]), sizeof(scales[0]), scales.size(),
                              cudaMemcpyDefault, stream.handle()));
}

void Finish(Stream& stream, const Matrix& matrix, int first_group, int groups) {
  if (matrix.shape.use != MatrixUse::kPlain) {
    const PackedMatrix kv_b = Packed(matrix).Groups(first_group, groups);
    const PackedMatrix keys = TransposedKeys(matrix).Groups(first_group, groups);
    if (kv_b.element == Element::kBlocks) {
      TransposeBlockKeys(stream, kv_b, keys);
    } else {
      stream.Launch(TransposeKeysKernel,
                    {.grid = dim3(keys.rows, groups), .block = dim3(keys.cols)}, kv_b, keys);
    }
  }
  CheckCuda(cudaStreamSynchronize(stream.handle()));
}

}  // namespace

void LoadMatrix(Stream& stream, const Matrix& matrix, int group, const StoredMatrix& stored,
                std::byte* transit) {
  const PackedMatrix packed = Packed(matrix);
  if (packed.element == Element::kE4m3) LoadFp8Scales(stream, packed, group, stored);
  if (packed.element == Element::kE4m3Small) LoadSmallScales(stream, packed, group, stored);
  if (packed.element == Element::kE2m1) CheckE2m1Scales(stored);

  const int row_bytes = RowBytes(stored.format, packed.cols);
  const int scale_bytes =
      stored.format == WeightFormat::kMxfp4 || stored.format == WeightFormat::kNvfp4
          ? packed.cols / TraitsOf(stored.format).scale_cols
          : 0;
  const int strips_at_once =
      std::min<int>(kTransitBytes / ((row_bytes + scale_bytes) * kStripRows), 32768);
  HADAL_CHECK(strips_at_once > 0, "{} columns", packed.cols);
  const auto upload = [&](std::byte* target, const std::byte* source, int64_t stride, int width,
                          int rows) {
    CheckCuda(stride == width ? cudaMemcpyAsync(target, source, size_t{1} * width * rows,
                                                cudaMemcpyHostToDevice, stream.handle())
                              : cudaMemcpy2DAsync(target, width, source, stride, width, rows,
                                                  cudaMemcpyHostToDevice, stream.handle()));
  };
  for (int strip = 0; strip < packed.strips(); strip += strips_at_once) {
    const int first = strip * kStripRows;
    const int rows = std::min(strips_at_once * kStripRows, packed.rows - first);
    std::byte* scales = transit + rows * row_bytes;
    upload(transit, stored.values + first * stored.row_stride_bytes, stored.row_stride_bytes,
           row_bytes, rows);
    if (scale_bytes > 0) {
      upload(scales, stored.scales + first * stored.scale_stride, stored.scale_stride, scale_bytes,
             rows);
    }
    if (packed.element == Element::kBlocks) {
      PackBlocks(stream, packed, group, strip,
                 {.rows = rows,
                  .values = transit,
                  .row_stride_bytes = row_bytes,
                  .scales = scales,
                  .scale_stride = scale_bytes,
                  .tensor_scale = stored.tensor_scale});
      continue;
    }
    stream.Launch(
        PackKernel,
        {.grid = dim3(packed.units_per_strip, CeilDiv(rows, kStripRows)), .block = kThreads},
        packed, group, {transit, reinterpret_cast<uint8_t*>(scales), row_bytes, strip, rows});
  }
  Finish(stream, matrix, group, 1);
}

void FillMatrix(Stream& stream, const Matrix& matrix, uint64_t seed, float deviation) {
  const PackedMatrix packed = Packed(matrix);
  if (packed.element == Element::kBlocks) {
    FillBlocks(stream, packed, seed, deviation);
  } else {
    stream.Launch(FillKernel, {.grid = dim3(packed.groups * packed.strips()), .block = kThreads},
                  packed, seed, deviation);
  }
  Finish(stream, matrix, 0, packed.groups);
}

void Embed(Stream& stream, const EmbedArgs& args) {
  const PackedMatrix table = Packed(args.table);
  if (table.element == Element::kBlocks) return EmbedBlocks(stream, table, args);
  stream.Launch(EmbedKernel,
                {.grid = dim3(args.out.rows, CeilDiv(table.cols, kThreads)), .block = kThreads},
                table, args.tokens, args.out);
}

}  // namespace hadal::gpu
