// Reads a buffer and computes nothing, to measure the memory's bandwidth.
#include <algorithm>
#include <chrono>

#include "backend/gpu/core/device.cuh"
#include "backend/gpu/core/probe.h"

namespace hadal::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 8;  // Of 16 bytes, for each thread.

// Random bits, since zeros read faster than real data.
__global__ void ScrambleKernel(ulonglong2* data) {
  BeginKernel();
  for (int i = 0; i < kLoads; ++i) {
    const size_t index = (size_t{blockIdx.x} * kLoads + i) * kThreads + threadIdx.x;
    data[index] = {MixBits(index), MixBits(~index)};
  }
}

__global__ void ReadKernel(ulonglong2* data) {
  BeginKernel();
  uint64_t folded = 0;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const ulonglong2 value = data[(size_t{blockIdx.x} * kLoads + i) * kThreads + threadIdx.x];
    folded ^= value.x ^ value.y;
  }
  if (folded == 0) data->x = 0;  // Keeps the loads alive.
}

}  // namespace

double MeasureReadBandwidth(Stream& stream, void* buffer, size_t bytes) {
  constexpr size_t kBlockBytes = kThreads * kLoads * sizeof(ulonglong2);
  constexpr int kPasses = 8;
  const LaunchShape shape = {.grid = dim3(bytes / kBlockBytes), .block = kThreads};
  auto* data = static_cast<ulonglong2*>(buffer);
  stream.Launch(ScrambleKernel, shape, data);
  double best = 0;
  for (int trial = 0; trial < 4; ++trial) {
    CheckCuda(cudaStreamSynchronize(stream.handle()));
    const auto start = std::chrono::steady_clock::now();
    for (int pass = 0; pass < kPasses; ++pass) stream.Launch(ReadKernel, shape, data);
    CheckCuda(cudaStreamSynchronize(stream.handle()));
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, kPasses * shape.grid.x * kBlockBytes / seconds.count());
  }
  return best;
}

}  // namespace hadal::gpu
