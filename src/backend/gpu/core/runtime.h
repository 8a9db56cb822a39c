// The vendor's runtime, under CUDA's names, and the few things in which vendors differ on the host.
#pragma once

#include <cstddef>
#include <string>

#ifdef HADAL_HIP
#include "backend/gpu/amd/runtime.h"
#elif defined(HADAL_EMULATED)
#include "backend/gpu/emulated/runtime.h"
#else
#include "backend/gpu/nvidia/runtime.h"
#endif

namespace hadal::gpu {

struct LaunchShape;

// The GPU that memory is planned for when there is none: an H100 or H200, or an MI300X.
cudaDeviceProp PlannedDevice();

// Whether kernels can use the addresses of pinned host memory. Under WSL2 they cannot.
bool AddressesHostMemory(const cudaDeviceProp& device);

// What one block may have.
size_t MaxSharedBytes(const cudaDeviceProp& device);

// `early` lets the kernel start before the one ahead of it has ended, where the vendor has that.
cudaError_t EnqueueKernel(const void* kernel, const LaunchShape& shape, void** params,
                          cudaStream_t stream, bool early);

std::string KernelName(const void* kernel);

// Why no GPU can be used, given the status of the first call that failed.
std::string ExplainMissingGpu(cudaError_t status);

// Throws kUnavailable if this build has no code for the current GPU.
void RequireBuiltKernels(const cudaDeviceProp& device);

}  // namespace hadal::gpu
