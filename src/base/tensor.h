// A borrowed two-dimensional view of host or device memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/portable.h"

namespace hadal {

// The element types of safetensors files. Activations use only kF32, kBf16 and kI32.
enum class DType { kF32, kBf16, kF16, kE4m3, kE8m0, kI8, kU8, kI32, kI64 };

HADAL_HOST_DEVICE constexpr int64_t ElementBytes(DType dtype) {
  switch (dtype) {
    case DType::kI64:
      return 8;
    case DType::kF32:
    case DType::kI32:
      return 4;
    case DType::kBf16:
    case DType::kF16:
      return 2;
    case DType::kE4m3:
    case DType::kE8m0:
    case DType::kI8:
    case DType::kU8:
      break;
  }
  return 1;
}

// Row-major. Rows are contiguous and start `stride` elements apart.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;

  static Tensor Dense(void* data, DType dtype, int64_t rows, int64_t cols) {
    return {data, dtype, rows, cols, cols};
  }

  // An optional argument that was left out. `data` cannot tell: it is not real while planning.
  HADAL_HOST_DEVICE bool absent() const { return cols == 0; }

  template <typename T>
  HADAL_HOST_DEVICE T* Row(int64_t row) const {
    return static_cast<T*>(data) + row * stride;
  }

  Tensor Rows(int64_t first, int64_t count) const {
    return {At(first * stride), dtype, count, cols, stride};
  }
  Tensor Cols(int64_t first, int64_t count) const {
    return {At(first), dtype, rows, count, stride};
  }

 private:
  void* At(int64_t element) const {
    return static_cast<std::byte*>(data) + element * ElementBytes(dtype);
  }
};

}  // namespace hadal
