// Kernels with one mistake each, which the emulated GPU must show.
#include <gtest/gtest.h>

#include <array>

#include "backend/gpu/core/device.cuh"
#include "backend/gpu/core/stream.h"
#include "base/error.h"

namespace hadal::gpu {
namespace {

constexpr int kThreads = 2 * kWarpSize;
constexpr uint32_t kUnwritten = 0xffffffffU;

// Returns the words, which were 0, 1, 2 and so on.
std::array<uint32_t, kThreads> RunKernel(void (*kernel)(uint32_t*), size_t shared_bytes = 0) {
  alignas(16) std::array<uint32_t, kThreads> words;
  for (int i = 0; i < kThreads; ++i) words[i] = i;
  Stream stream(PlannedDevice(), kPortableKernels);
  stream.Open();
  stream.Launch(kernel, {1, kThreads, shared_bytes}, words.data());
  return words;
}

TEST(EmulatedGpu, StopsAtAMisalignedVector) {
  const auto kernel = [](uint32_t* words) {
    BeginKernel();
    const uint4 vector = *reinterpret_cast<const uint4*>(words + 2);
    words[0] = vector.w;
  };
  EXPECT_DEATH(RunKernel(kernel), "misaligned address");
}

TEST(EmulatedGpu, StopsAtABarrierThatSomeThreadsMiss) {
  const auto returns = [](uint32_t*) {
    if (WarpIndex() == 0) __syncthreads();
  };
  EXPECT_DEATH(RunKernel(returns), "not all threads come");
  const auto parts = [](uint32_t*) {
    if (LaneIndex() == 0) __syncwarp();
    WarpSum(1);
  };
  EXPECT_DEATH(RunKernel(parts), "other threads wait at line");
}

TEST(EmulatedGpu, StopsAKernelThatNeverAwaitsItsInputs) {
  EXPECT_DEATH(RunKernel([](uint32_t*) {}), "never calls AwaitInputs");
}

TEST(EmulatedGpu, KeepsSharedMemoryToItsLimits) {
  const auto kernel = [](uint32_t*) {
    BeginKernel();
    DynamicShared<float>()[threadIdx.x] = BlockSum(1);
  };
  RunKernel(kernel, 4 * kThreads);
  EXPECT_DEATH(RunKernel(kernel, 4 * kThreads - 4), "past its shared memory");
  EXPECT_DEATH(RunKernel(kernel, kMaxSharedBytes), "over the limit");
  EXPECT_THROW(RunKernel(kernel, kMaxSharedBytes + 1), Error);
}

TEST(EmulatedGpu, ShowsAMissingBarrierAsPoison) {
  const auto kernel = [](uint32_t* words) {
    __shared__ uint32_t passed[kThreads];
    BeginKernel();
    passed[threadIdx.x] = threadIdx.x;
    words[threadIdx.x] = passed[threadIdx.x ^ kWarpSize];
  };
  for (int run = 0; run < 2; ++run) EXPECT_EQ(RunKernel(kernel)[0], kUnwritten);
}

TEST(EmulatedGpu, LandsACopyOnlyWhenItsGroupIsAwaited) {
  const auto kernel = [](uint32_t* words) {
    __shared__ uint32_t copies[2];
    BeginKernel();
    if (threadIdx.x != 0) return;
    for (int i = 0; i < 2; ++i) {
      copies[i] = 0;
      CopyAsync4(copies + i, words + 7 + i);
      CommitCopies();
    }
    AwaitCopies<1>();
    words[0] = copies[0];
    words[1] = copies[1];
  };
  EXPECT_EQ(RunKernel(kernel)[0], 7);
  EXPECT_EQ(RunKernel(kernel)[1], kUnwritten);
}

}  // namespace
}  // namespace hadal::gpu
