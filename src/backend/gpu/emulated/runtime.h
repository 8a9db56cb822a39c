// The emulated GPU's side of core/runtime.h. It is for tests: docs/contributing.md says what it
// finds and what it cannot. Any thread may call these. Work is done before the call returns, unless
// its stream is being captured, so there is nothing to wait for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming,google-explicit-constructor): most of these are CUDA's
// names.

struct dim3 {
  constexpr dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
  uint32_t x, y, z;
};

// The sanitizer checks the alignment of a copy only if that is not trivial.
struct CopiedByCall {
  constexpr CopiedByCall() = default;
  constexpr CopiedByCall(const CopiedByCall& /*other*/) {}
  constexpr CopiedByCall& operator=(const CopiedByCall& /*other*/) { return *this; }
};

template <typename T>
struct alignas(2 * sizeof(T)) Vector2 {
  T x, y;
  [[no_unique_address]] CopiedByCall check;
};

template <typename T>
struct alignas(4 * sizeof(T)) Vector4 {
  T x, y, z, w;
  [[no_unique_address]] CopiedByCall check;
};

using int2 = Vector2<int32_t>;
using uint2 = Vector2<uint32_t>;
using float2 = Vector2<float>;
using ulonglong2 = Vector2<uint64_t>;
using int4 = Vector4<int32_t>;
using uint4 = Vector4<uint32_t>;
using float4 = Vector4<float>;
struct float3 {
  float x, y, z;
};

struct cudaDeviceProp {
  const char* name;
  int major, minor, multiProcessorCount, integrated, pciDomainID, pciBusID, pciDeviceID;
};

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorNotReady
};
enum {
  cudaEventDisableTiming,
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaHostRegisterMapped,
  cudaMemcpyDefault,
  cudaMemcpyDeviceToHost,
  cudaMemcpyHostToDevice,
  cudaStreamCaptureModeRelaxed,
  cudaStreamNonBlocking,
};

using cudaGraph_t = std::vector<std::function<void()>>*;
using cudaGraphExec_t = cudaGraph_t;
struct EmulatedStream {
  cudaGraph_t capturing = nullptr;
};
using cudaStream_t = EmulatedStream*;
using cudaEvent_t = void*;

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int index);

cudaError_t cudaMemGetInfo(size_t* free, size_t* total);
cudaError_t cudaMalloc(void** memory, size_t bytes);
template <typename T>
cudaError_t cudaMalloc(T** memory, size_t bytes) {
  return cudaMalloc(reinterpret_cast<void**>(memory), bytes);
}
cudaError_t cudaFree(void* memory);
inline cudaError_t cudaMallocHost(void** memory, size_t bytes) { return cudaMalloc(memory, bytes); }
inline cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }
cudaError_t cudaHostGetDevicePointer(void** on_device, void* memory, int flags);

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, int kind,
                            cudaStream_t stream);
cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source,
                              size_t source_pitch, size_t row_bytes, size_t rows, int kind,
                              cudaStream_t stream);

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t graph);
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
inline cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return cudaGraphDestroy(graph); }

inline constexpr auto kSucceed = [](const auto&... /*arguments*/) { return cudaSuccess; };
inline constexpr auto cudaEventCreateWithFlags = kSucceed, cudaEventDestroy = kSucceed,
                      cudaEventQuery = kSucceed, cudaEventRecord = kSucceed,
                      cudaEventSynchronize = kSucceed, cudaFuncSetAttribute = kSucceed,
                      cudaGetLastError = kSucceed, cudaHostRegister = kSucceed,
                      cudaHostUnregister = kSucceed, cudaSetDevice = kSucceed,
                      cudaStreamWaitEvent = kSucceed;

// NOLINTEND(readability-identifier-naming,google-explicit-constructor)

namespace hadal::gpu {

// It stands in for the smallest of NVIDIA's chips that Hadal supports.
inline constexpr const char* kRuntimeName = "CUDA";
inline constexpr bool kIsNvidia = true;
inline constexpr int kMaxSharedBytes = 99 << 10;
inline constexpr int kMaxBlockThreads = 1024;

struct Bf16 {
  uint16_t bits;
};

}  // namespace hadal::gpu
