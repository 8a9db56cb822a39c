#include <string_view>

#include "backend/gpu/core/cublas.h"
#include "backend/gpu/core/stream.h"
#include "base/error.h"

namespace hadal::gpu {

cudaDeviceProp PlannedDevice() {
  cudaDeviceProp device = {.name = "a planned GPU"};
  device.multiProcessorCount = 304;
  device.canMapHostMemory = 1;
  return device;
}

bool AddressesHostMemory(const cudaDeviceProp& device) { return device.canMapHostMemory != 0; }

size_t MaxSharedBytes(const cudaDeviceProp& /*device*/) { return kMaxSharedBytes; }

cudaError_t EnqueueKernel(const void* kernel, const LaunchShape& shape, void** params,
                          cudaStream_t stream, bool /*early*/) {
  HADAL_CHECK(shape.block.x % amd::kWarpThreads == 0 && shape.block.y * shape.block.z == 1,
              "a block of {} x {} x {} threads is not one row of whole warps", shape.block.x,
              shape.block.y, shape.block.z);
  return hipLaunchKernel(kernel, shape.grid, dim3(shape.block.x * amd::kLanesPerThread), params,
                         shape.shared_bytes, stream);
}

std::string KernelName(const void* kernel) {
  const char* name = hipKernelNameRefByPtr(kernel, nullptr);
  return name != nullptr ? name : "a kernel";
}

std::string ExplainMissingGpu(cudaError_t status) {
  if (status != hipErrorNoDevice && status != hipErrorInvalidDevice) {
    return hipGetErrorString(status);
  }
  return "no AMD GPU was found; HIP needs access to /dev/kfd and /dev/dri";
}

// HIP may end the process when it has no code for a chip, so the names are compared first.
void RequireBuiltKernels(const cudaDeviceProp& device) {
  std::string_view chip = device.gcnArchName;
  chip = chip.substr(0, chip.find(':'));
  constexpr std::string_view kBuilt = " " HADAL_HIP_ARCHITECTURES " ";
  if (kBuilt.find(fmt::format(" {} ", chip)) != std::string_view::npos) return;
  Fail(ErrorCode::kUnavailable,
       "this build has no kernels for {}, only for {}; -DCMAKE_HIP_ARCHITECTURES takes gfx90a and "
       "gfx942",
       chip, HADAL_HIP_ARCHITECTURES);
}

std::function<void()> PlanCublasGemm(Stream& /*stream*/, const VendorGemmArgs& /*args*/) {
  Fail(ErrorCode::kUnavailable, "cuBLASLt is only for NVIDIA's GPUs");
}

}  // namespace hadal::gpu
