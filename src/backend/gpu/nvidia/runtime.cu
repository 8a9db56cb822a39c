#include <array>

#include "backend/gpu/core/stream.h"
#include "base/error.h"

namespace hadal::gpu {
namespace {

// It can be read only on a chip that this build has code for.
__device__ int marker = 1;

}  // namespace

cudaDeviceProp PlannedDevice() {
  cudaDeviceProp device = {.name = "a planned GPU"};
  device.major = 9;
  device.multiProcessorCount = 132;
  device.sharedMemPerBlockOptin = size_t{227} << 10;
  device.canUseHostPointerForRegisteredMem = 1;
  return device;
}

bool AddressesHostMemory(const cudaDeviceProp& device) {
  return device.canUseHostPointerForRegisteredMem != 0;
}

size_t MaxSharedBytes(const cudaDeviceProp& device) { return device.sharedMemPerBlockOptin; }

cudaError_t EnqueueKernel(const void* kernel, const LaunchShape& shape, void** params,
                          cudaStream_t stream, bool early) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config = {.gridDim = shape.grid,
                               .blockDim = shape.block,
                               .dynamicSmemBytes = shape.shared_bytes,
                               .stream = stream,
                               .attrs = attributes.data()};
  if (early) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster.x * shape.cluster.y * shape.cluster.z > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {shape.cluster.x, shape.cluster.y, shape.cluster.z};
  }
  return cudaLaunchKernelExC(&config, kernel, params);
}

std::string KernelName(const void* kernel) {
  const char* name = "a kernel";
  cudaFuncGetName(&name, kernel);
  return name;
}

std::string ExplainMissingGpu(cudaError_t status) {
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  return fmt::format("no NVIDIA driver for CUDA {} was found", CUDART_VERSION / 1000);
}

void RequireBuiltKernels(const cudaDeviceProp& device) {
  int value = 0;
  if (cudaMemcpyFromSymbol(&value, marker, sizeof(value)) == cudaSuccess) return;
  cudaGetLastError();
  if (device.major < 8) {
    Fail(ErrorCode::kUnavailable, "the {} is too old: compute capability 8.0 is needed",
         device.name);
  }
  Fail(ErrorCode::kUnavailable,
       "this build has no kernels for the {}; configure with -DCMAKE_CUDA_ARCHITECTURES={}{}",
       device.name, device.major, device.minor);
}

}  // namespace hadal::gpu
