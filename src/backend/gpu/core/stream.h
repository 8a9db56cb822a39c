// The queue that kernels are launched on, with the scratch memory that they share.
// The GPU back end owns it, and one thread at a time uses it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <source_location>
#include <span>
#include <type_traits>
#include <unordered_map>

#include "backend/gpu/core/chip_kernels.h"
#include "backend/gpu/core/runtime.h"
#include "backend/kernel_probe.h"

namespace hadal::gpu {

// Throws kOutOfMemory or kInternal, with the place of the call.
void CheckCuda(cudaError_t status, std::source_location where = std::source_location::current());

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  dim3 cluster = {1, 1, 1};  // Other than 1 only in Hopper kernels.
  OpStage stage = OpStage::kOther;
};

class Stream {
 public:
  // An op's scratch must not shrink as rows or position_limit grow, except by this much in all.
  // It is the room for the partial results of small batches, which are split finer.
  static constexpr size_t kSplitScratchBytes = size_t{96} << 20;
  static constexpr int kNumCounters = 16384;

  // Until Open() it touches no device, and can only measure.
  Stream(const cudaDeviceProp& device, const ChipKernels& chip);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  void Open();

  cudaStream_t handle() const { return handle_; }
  int num_sms() const { return num_sms_; }
  size_t max_shared_bytes() const { return max_shared_bytes_; }
  // Whether a kernel may start while earlier ones run.
  bool early_launch() const { return early_launch_; }
  const ChipKernels& chip() const { return chip_; }
  void set_chip(const ChipKernels& chip) { chip_ = chip; }
  // While scratch is being measured nothing is launched, and no pointer is real.
  bool measuring() const { return measuring_; }

  // The kernel may start before the one ahead of it has ended: see AwaitInputs(). An empty grid
  // launches nothing.
  template <typename... Params>
  void Launch(void (*kernel)(Params...), const LaunchShape& shape,
              std::type_identity_t<Params>... params) {
#ifdef HADAL_EMULATED
    std::function<void()> call = [=] { kernel(params...); };
    void* pointers[] = {&call};
#else
    void* pointers[] = {&params...};
#endif
    LaunchKernel(reinterpret_cast<const void*>(kernel), shape, pointers);
  }

  // Launches `step`, which is being captured, with forks where the chip gains by them. Only in a
  // graph does the host pay nothing for those.
  void LaunchForGraph(const std::function<void()>& step);
  bool forks() const { return forks_; }
  // As in SideQueue. Forked kernels have their own counters, and keep their scratch until Join().
  void Fork(const std::function<void()>& launches);
  void Join();

  // kNumCounters integers that are 0 between kernels, to find the last block of a group.
  int32_t* counters() const { return counters_; }

  // While a stage is set, kernels of the other stages are left out.
  void set_only_stage(std::optional<OpStage> stage) { only_stage_ = stage; }

  size_t MeasureScratch(const std::function<void()>& step);
  void ReserveScratch(size_t bytes);
  std::span<std::byte> ScratchBeyond(size_t bytes) const;

 private:
  friend class Scratch;

  void AwaitOtherQueue();
  void LaunchKernel(const void* kernel, const LaunchShape& shape, void** params);

  cudaStream_t handle_ = nullptr;
  cudaStream_t other_handle_ = nullptr;  // The side queue or, inside Fork(), the main one.
  cudaEvent_t crossing_ = nullptr;       // From one of the two to the other.
  bool forks_ = false;
  bool opens_fork_ = false;  // The next launch does.
  std::optional<size_t> scratch_before_fork_;
  int num_sms_;
  size_t max_shared_bytes_;
  bool early_launch_;
  ChipKernels chip_;
  bool measuring_ = false;
  std::optional<OpStage> only_stage_;
  int32_t* counters_ = nullptr;
  std::byte* scratch_ = nullptr;
  size_t scratch_capacity_ = 0;
  size_t scratch_used_ = 0;
  size_t scratch_peak_ = 0;
  std::unordered_map<const void*, size_t> shared_limits_;
};

// Lends uninitialised scratch, aligned to 1024 bytes, until it goes out of scope. Scopes nest, and
// only the innermost may take.
class Scratch {
 public:
  explicit Scratch(Stream& stream) : stream_(stream), start_(stream.scratch_used_) {}
  ~Scratch() { stream_.scratch_used_ = start_; }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <typename T>
  T* Take(size_t count) {
    return static_cast<T*>(TakeBytes(count * sizeof(T)));
  }

 private:
  void* TakeBytes(size_t bytes);

  Stream& stream_;
  size_t start_;
};

}  // namespace hadal::gpu
