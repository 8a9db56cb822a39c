// Owners of the runtime's events and side streams.
#pragma once

#include "backend/gpu/core/stream.h"

namespace hadal::gpu {

class CudaEvent {
 public:
  CudaEvent() { CheckCuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming)); }
  ~CudaEvent() { cudaEventDestroy(event_); }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  void Record(cudaStream_t stream) { CheckCuda(cudaEventRecord(event_, stream)); }
  void HoldUp(cudaStream_t stream) const { CheckCuda(cudaStreamWaitEvent(stream, event_, 0)); }
  void Wait() const { CheckCuda(cudaEventSynchronize(event_)); }
  bool Done() const {
    const cudaError_t status = cudaEventQuery(event_);
    if (status != cudaErrorNotReady) CheckCuda(status);
    return status == cudaSuccess;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

class CopyStream {
 public:
  CopyStream() { CheckCuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking)); }
  ~CopyStream() {
    cudaStreamSynchronize(stream_);
    cudaStreamDestroy(stream_);
  }
  CopyStream(const CopyStream&) = delete;
  CopyStream& operator=(const CopyStream&) = delete;

  cudaStream_t handle() const { return stream_; }
  void Copy(void* target, const void* source, size_t bytes) const {
    CheckCuda(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream_));
  }
  void Wait() const { CheckCuda(cudaStreamSynchronize(stream_)); }

 private:
  cudaStream_t stream_ = nullptr;
};

}  // namespace hadal::gpu
