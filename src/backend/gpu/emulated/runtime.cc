#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "backend/gpu/core/cublas.h"
#include "backend/gpu/core/stream.h"
#include "backend/gpu/emulated/threads.h"
#include "base/error.h"

namespace {

// Only plans go by this: an allocation succeeds as long as the host has room.
constexpr size_t kEmulatedMemoryBytes = size_t{1} << 30;
constexpr size_t kMostPoisonedBytes = size_t{16} << 20;
std::atomic<size_t> allocated_bytes = 0;

cudaError_t Enqueue(cudaStream_t stream, std::function<void()> work) {
  if (stream->capturing != nullptr) {
    stream->capturing->push_back(std::move(work));
  } else {
    work();
  }
  return cudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidValue ? "invalid argument" : "out of memory";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int /*index*/) {
  *device = hadal::gpu::PlannedDevice();
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kEmulatedMemoryBytes;
  *free = *total - std::min<size_t>(*total, allocated_bytes);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  if (posix_memalign(memory, 256, bytes) != 0) return cudaErrorMemoryAllocation;
  allocated_bytes += malloc_usable_size(*memory);
  std::memset(*memory, hadal::gpu::emulated::kPoison, std::min(bytes, kMostPoisonedBytes));
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  allocated_bytes -= malloc_usable_size(memory);
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* memory, int /*flags*/) {
  *on_device = memory;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int /*flags*/) {
  *stream = new EmulatedStream;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return stream->capturing == nullptr ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  return Enqueue(stream, [=] { std::memset(target, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, int /*kind*/,
                            cudaStream_t stream) {
  return Enqueue(stream, [=] { std::memcpy(target, source, bytes); });
}

cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source,
                              size_t source_pitch, size_t row_bytes, size_t rows, int /*kind*/,
                              cudaStream_t stream) {
  if (row_bytes > std::min(target_pitch, source_pitch)) return cudaErrorInvalidValue;
  return Enqueue(stream, [=] {
    for (size_t row = 0; row < rows; ++row) {
      std::memcpy(static_cast<std::byte*>(target) + row * target_pitch,
                  static_cast<const std::byte*>(source) + row * source_pitch, row_bytes);
    }
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int /*mode*/) {
  stream->capturing = new std::vector<std::function<void()>>();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = std::exchange(stream->capturing, nullptr);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t graph) {
  *instance = new std::vector(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return Enqueue(stream, [=] {
    for (const std::function<void()>& work : *graph) work();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming)

namespace hadal::gpu {

// As many SMs as an H100, so that work is divided as it is there.
cudaDeviceProp PlannedDevice() {
  return {.name = "an emulated GPU", .major = 8, .multiProcessorCount = 132, .pciDomainID = -1};
}

bool AddressesHostMemory(const cudaDeviceProp& /*device*/) { return true; }

size_t MaxSharedBytes(const cudaDeviceProp& /*device*/) { return kMaxSharedBytes; }

// Stream::Launch has bound the kernel to its arguments.
cudaError_t EnqueueKernel(const void* /*kernel*/, const LaunchShape& shape, void** params,
                          cudaStream_t stream, bool /*early*/) {
  const dim3 block = shape.block;
  if (block.x == 0 || block.x % emulated::kLanes != 0 || block.x > kMaxBlockThreads ||
      block.y * block.z != 1 || shape.grid.x > INT32_MAX ||
      std::max(shape.grid.y, shape.grid.z) > 65535 || shape.shared_bytes > kMaxSharedBytes) {
    return cudaErrorInvalidValue;
  }
  return Enqueue(stream, [shape, kernel = *static_cast<std::function<void()>*>(params[0])] {
    emulated::RunGrid(shape.grid, shape.block.x, shape.shared_bytes, kernel);
  });
}

std::string KernelName(const void* /*kernel*/) { return "an emulated kernel"; }

std::string ExplainMissingGpu(cudaError_t status) { return cudaGetErrorString(status); }

void RequireBuiltKernels(const cudaDeviceProp& /*device*/) {}

std::function<void()> PlanCublasGemm(Stream& /*stream*/, const VendorGemmArgs& /*args*/) {
  Fail(ErrorCode::kUnavailable, "cuBLASLt is not emulated");
}

}  // namespace hadal::gpu
