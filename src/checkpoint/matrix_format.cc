#include "checkpoint/matrix_format.h"

#include "base/error.h"

namespace hadal {
namespace {

Shape ScaleGrid(int64_t rows, int64_t cols, int block_rows, int block_cols) {
  return {CeilDiv(rows, block_rows), CeilDiv(cols, block_cols)};
}

WeightFormat DetectFp8(const StoredTensor& scales, int64_t rows, int64_t cols) {
  if (!IsFloat(scales.dtype) && scales.dtype != DType::kE8m0 && scales.dtype != DType::kU8) {
    Fail(ErrorCode::kUnsupported, "{}: FP8 scales of type {} are not supported", scales.name,
         DTypeName(scales.dtype));
  }
  const Shape blocks = ScaleGrid(rows, cols, kFp8BlockSize, kFp8BlockSize);
  const Shape small_blocks = ScaleGrid(rows, cols, kFp8SmallBlockSize, kFp8SmallBlockSize);
  if (scales.shape == blocks) return WeightFormat::kFp8Block;
  if (scales.shape == Shape{rows} || scales.shape == Shape{rows, 1}) {
    return WeightFormat::kFp8Channel;
  }
  if (scales.shape == small_blocks) return WeightFormat::kFp8SmallBlock;
  Fail(ErrorCode::kInvalidArgument,
       "{}: expected shape {} for FP8 in 128 x 128 blocks, {} for 32 x 32 blocks or [{}] for FP8 "
       "per channel, found {}",
       scales.name, FormatShape(blocks), FormatShape(small_blocks), rows,
       FormatShape(scales.shape));
}

WeightFormat DetectFp4(const StoredTensor& values, const StoredTensor& scales, int64_t rows,
                       int64_t cols) {
  if (scales.dtype != DType::kE8m0 && scales.dtype != DType::kU8 && scales.dtype != DType::kE4m3) {
    Fail(ErrorCode::kUnsupported,
         "{}: integer weights with {} scales are not supported; MXFP4 has F8_E8M0 or U8 scales, "
         "and NVFP4 has F8_E4M3",
         scales.name, DTypeName(scales.dtype));
  }
  const WeightFormat format =
      scales.dtype == DType::kE4m3 ? WeightFormat::kNvfp4 : WeightFormat::kMxfp4;
  const FormatTraits traits = TraitsOf(format);
  if (cols % traits.col_multiple != 0) {
    Fail(ErrorCode::kUnsupported, "{}: {} needs a multiple of {} columns, found {}", scales.name,
         traits.name, traits.col_multiple, cols);
  }
  values.RequireShape({rows, cols / 2});
  scales.RequireShape(ScaleGrid(rows, cols, 1, traits.scale_cols));
  return format;
}

float TensorScale(const MatrixTensors& tensors, WeightFormat format) {
  const StoredTensor* scale = tensors.tensor_scale;
  if (format != WeightFormat::kNvfp4) {
    if (scale == nullptr) return 1;
    Fail(ErrorCode::kInvalidArgument, "{}: only NVFP4 has this scale, but the weights are {}",
         scale->name, TraitsOf(format).name);
  }
  if (scale == nullptr) {
    Fail(ErrorCode::kInvalidArgument, "{}: is NVFP4, but has no weight_scale_2 beside it",
         tensors.values.name);
  }
  if (scale->num_elements() != 1) scale->RequireShape({});
  return scale->ToFloats().front();
}

WeightFormat DetectFormat(const StoredTensor& values, const StoredTensor* scales, int64_t rows,
                          int64_t cols) {
  const bool is_packed = values.dtype == DType::kI8 || values.dtype == DType::kU8;
  if (!is_packed) values.RequireShape({rows, cols});
  if (IsFloat(values.dtype)) {
    if (scales != nullptr) {
      Fail(ErrorCode::kInvalidArgument, "{}: is {}, yet has the scales {}", values.name,
           DTypeName(values.dtype), scales->name);
    }
    if (values.dtype == DType::kF32) return WeightFormat::kF32;
    return values.dtype == DType::kF16 ? WeightFormat::kF16 : WeightFormat::kBf16;
  }
  if (!is_packed && values.dtype != DType::kE4m3) {
    Fail(ErrorCode::kUnsupported, "{}: weights of type {} are not supported", values.name,
         DTypeName(values.dtype));
  }
  if (scales == nullptr) {
    Fail(ErrorCode::kInvalidArgument,
         "{}: is {}, but has no scale, weight_scale or weight_scale_inv tensor beside it",
         values.name, DTypeName(values.dtype));
  }
  if (!is_packed) return DetectFp8(*scales, rows, cols);
  return DetectFp4(values, *scales, rows, cols);
}

}  // namespace

StoredMatrix DetectMatrix(const MatrixTensors& tensors, int64_t rows, int64_t cols) {
  const StoredTensor* scales = tensors.scales;
  const WeightFormat format = DetectFormat(tensors.values, scales, rows, cols);
  StoredMatrix matrix = {.format = format,
                         .rows = rows,
                         .cols = cols,
                         .values = tensors.values.bytes.data(),
                         .row_stride_bytes = RowBytes(format, cols),
                         .tensor_scale = TensorScale(tensors, format)};
  if (scales != nullptr) {
    matrix.scales = scales->bytes.data();
    matrix.scale_dtype = scales->dtype == DType::kU8 ? DType::kE8m0 : scales->dtype;
    matrix.scale_stride = scales->shape.size() == 2 ? scales->shape[1] : 1;
  }
  return matrix;
}

}  // namespace hadal
