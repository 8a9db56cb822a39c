#include "backend/gpu/core/stream.h"

#include <algorithm>
#include <utility>

#include "backend/matrix.h"
#include "base/error.h"
#include "base/scoped_flag.h"

namespace hadal::gpu {

void CheckCuda(cudaError_t status, std::source_location where) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const std::string_view file = where.file_name();
  Fail(status == cudaErrorMemoryAllocation ? ErrorCode::kOutOfMemory : ErrorCode::kInternal,
       "{}: {} ({}:{})", kRuntimeName, cudaGetErrorString(status), file.substr(file.rfind('/') + 1),
       where.line());
}

Stream::Stream(const cudaDeviceProp& device, const ChipKernels& chip)
    : num_sms_(device.multiProcessorCount),
      max_shared_bytes_(MaxSharedBytes(device)),
      early_launch_(kIsNvidia && device.major >= 9),
      chip_(chip) {}

void Stream::Open() {
  CheckCuda(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking));
  CheckCuda(cudaStreamCreateWithFlags(&other_handle_, cudaStreamNonBlocking));
  CheckCuda(cudaEventCreateWithFlags(&crossing_, cudaEventDisableTiming));
  CheckCuda(cudaMalloc(&counters_, 2 * kNumCounters * sizeof(int32_t)));
  CheckCuda(cudaMemsetAsync(counters_, 0, 2 * kNumCounters * sizeof(int32_t), handle_));
}

Stream::~Stream() {
  if (handle_ == nullptr) return;
  cudaFree(scratch_);
  cudaFree(counters_);
  cudaEventDestroy(crossing_);
  cudaStreamDestroy(other_handle_);
  cudaStreamDestroy(handle_);
}

void Stream::AwaitOtherQueue() {
  CheckCuda(cudaEventRecord(crossing_, other_handle_));
  CheckCuda(cudaStreamWaitEvent(handle_, crossing_, 0));
}

void Stream::LaunchForGraph(const std::function<void()>& step) {
  if (!chip_.forks_graphs) return step();
  const ScopedFlag forking(forks_);
  step();
  Join();
}

// A branch's first kernel must not start early. If it does, the driver moves the main queue's next
// kernel off that queue, and the one after Join() starts only when both branches have ended.
void Stream::Fork(const std::function<void()>& launches) {
  if (!forks_) return launches();
  if (!scratch_before_fork_) scratch_before_fork_ = scratch_used_;
  scratch_peak_ = scratch_used_;
  const ScopedFlag opening(opens_fork_);
  const auto change_queues = [this](int counters_shift) {
    std::swap(handle_, other_handle_);
    counters_ += counters_shift;
  };
  change_queues(kNumCounters);
  try {
    AwaitOtherQueue();
    launches();
  } catch (...) {
    change_queues(-kNumCounters);
    throw;
  }
  change_queues(-kNumCounters);
  scratch_used_ = scratch_peak_;
}

void Stream::Join() {
  if (!scratch_before_fork_) return;
  scratch_used_ = *scratch_before_fork_;
  scratch_before_fork_.reset();
  AwaitOtherQueue();
}

size_t Stream::MeasureScratch(const std::function<void()>& step) {
  const ScopedFlag measuring(measuring_);
  scratch_peak_ = 0;
  step();
  return scratch_peak_ + kSplitScratchBytes;
}

void Stream::ReserveScratch(size_t bytes) {
  if (bytes <= scratch_capacity_) return;
  CheckCuda(cudaFree(scratch_));
  scratch_ = nullptr;
  scratch_capacity_ = 0;
  CheckCuda(cudaMalloc(&scratch_, bytes + kBufferAlignment));
  scratch_capacity_ = bytes;
}

// The allocation is longer by what its alignment may take.
std::span<std::byte> Stream::ScratchBeyond(size_t bytes) const {
  if (bytes >= scratch_capacity_) return {};
  return {scratch_ + kBufferAlignment + bytes, scratch_capacity_ - bytes};
}

void Stream::LaunchKernel(const void* kernel, const LaunchShape& shape, void** params) {
  if (measuring_ || shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  if (only_stage_.value_or(shape.stage) != shape.stage) return;
  if (size_t& limit = shared_limits_[kernel]; shape.shared_bytes > limit) {
    CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   static_cast<int>(shape.shared_bytes)));
    limit = shape.shared_bytes;
  }
  const bool early = !std::exchange(opens_fork_, false) && early_launch_;
  const cudaError_t status = EnqueueKernel(kernel, shape, params, handle_, early);
  if (status == cudaSuccess) return;
  Fail(ErrorCode::kInternal, "{}: {} when launching {} with {}x{}x{} blocks and {} shared bytes",
       kRuntimeName, cudaGetErrorString(status), KernelName(kernel), shape.grid.x, shape.grid.y,
       shape.grid.z, shape.shared_bytes);
}

void* Scratch::TakeBytes(size_t bytes) {
  const size_t offset = stream_.scratch_used_;
  stream_.scratch_used_ += RoundUp(bytes, kBufferAlignment);
  stream_.scratch_peak_ = std::max(stream_.scratch_peak_, stream_.scratch_used_);
  HADAL_CHECK(stream_.measuring_ || stream_.scratch_used_ <= stream_.scratch_capacity_,
              "an op needs {} bytes of scratch, {} were planned", stream_.scratch_used_,
              stream_.scratch_capacity_);
  const size_t misalignment = reinterpret_cast<uintptr_t>(stream_.scratch_) % kBufferAlignment;
  return stream_.scratch_ + (kBufferAlignment - misalignment) % kBufferAlignment + offset;
}

}  // namespace hadal::gpu
