#include "backend/gpu/core/tensor_map.h"

#include <array>
#include <span>

#include "backend/gpu/core/stream.h"
#include "backend/gpu/core/unit_map.h"
#include "base/error.h"

namespace hadal::gpu {
namespace {

// The driver's library is not linked, so that the program starts without it.
auto* FindEncoder() {
  constexpr int kCudaVersion = 12000;
  void* function = nullptr;
  CheckCuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kCudaVersion,
                                             cudaEnableDefault));
  if (function == nullptr) Fail(ErrorCode::kUnavailable, "the CUDA driver has no tensor maps");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

CUtensorMap Encode(const Tensor& tensor, CUtensorMapDataType type, CUtensorMapSwizzle swizzle,
                   std::span<const cuuint64_t> sizes, const cuuint64_t* strides,
                   const cuuint32_t* box) {
  static auto* const encode = FindEncoder();
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, sizes.size(), tensor.data, sizes.data(), strides, box, steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  HADAL_CHECK(status == CUDA_SUCCESS, "error {} for a tensor map of {} x {}",
              static_cast<int>(status), tensor.rows, tensor.cols);
  return map;
}

struct BoxFormat {
  CUtensorMapDataType type;
  int word_bytes;
  int row_bytes;
  CUtensorMapSwizzle swizzle;
};

// With no groups the map has two dimensions.
CUtensorMap MapBoxes(const Tensor& tensor, int box_rows, const BoxFormat& format, int groups = 0,
                     int64_t group_bytes = 0) {
  const std::array sizes = {
      static_cast<cuuint64_t>(tensor.cols * ElementBytes(tensor.dtype) / format.word_bytes),
      static_cast<cuuint64_t>(tensor.rows), static_cast<cuuint64_t>(groups)};
  const std::array strides = {static_cast<cuuint64_t>(tensor.stride * ElementBytes(tensor.dtype)),
                              static_cast<cuuint64_t>(group_bytes)};
  const std::array box = {static_cast<cuuint32_t>(format.row_bytes / format.word_bytes),
                          static_cast<cuuint32_t>(box_rows), cuuint32_t{1}};
  return Encode(tensor, format.type, format.swizzle, std::span(sizes).first(groups > 0 ? 3 : 2),
                strides.data(), box.data());
}

}  // namespace

CUtensorMap MapSwizzledBoxes(const Tensor& tensor, int box_rows) {
  return MapBoxes(tensor, box_rows,
                  {CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, 128, CU_TENSOR_MAP_SWIZZLE_128B});
}

CUtensorMap MapLargeBoxes(const Tensor& bytes, int groups, int64_t group_bytes, int box_rows) {
  return MapBoxes(bytes, box_rows,
                  {CU_TENSOR_MAP_DATA_TYPE_UINT64, kLargeBoxWordBytes, kLargeBoxBytes,
                   CU_TENSOR_MAP_SWIZZLE_NONE},
                  groups, group_bytes);
}

CUtensorMap MapUnits(const Tensor& units, int unit_bytes, int groups, int64_t group_bytes,
                     int box_rows) {
  const int parts = UnitParts(unit_bytes);
  const cuuint32_t part_bytes = unit_bytes / parts;
  const std::array<cuuint64_t, 4> sizes = {
      part_bytes / kLargeBoxWordBytes, static_cast<cuuint64_t>(units.cols / part_bytes),
      static_cast<cuuint64_t>(units.rows), static_cast<cuuint64_t>(groups)};
  const std::array<cuuint64_t, 3> strides = {part_bytes, static_cast<cuuint64_t>(units.stride),
                                             static_cast<cuuint64_t>(group_bytes)};
  const std::array<cuuint32_t, 4> box = {part_bytes / kLargeBoxWordBytes,
                                         static_cast<cuuint32_t>(parts),
                                         static_cast<cuuint32_t>(box_rows), 1};
  return Encode(units, CU_TENSOR_MAP_DATA_TYPE_UINT64, CU_TENSOR_MAP_SWIZZLE_NONE, sizes,
                strides.data(), box.data());
}

int UnitParts(int unit_bytes) {
  int parts = 1;
  while (unit_bytes > parts * kLargeBoxBytes || unit_bytes % (16 * parts) != 0) ++parts;
  return parts;
}

}  // namespace hadal::gpu
