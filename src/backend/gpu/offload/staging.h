// Device memory for one layer's host experts, which a second stream fills ahead of their use.
//
// The host enqueues far ahead of the GPU, so a copy starts as soon as the layer before has finished
// with its place. Gate and up have one place and down another: one is filled while the other is
// used, and the link never rests.
#pragma once

#include <cstddef>
#include <span>

#include "backend/backend.h"
#include "backend/gpu/core/stream.h"
#include "backend/packed_layout.h"

namespace hadal::gpu {

class CudaEvent {
 public:
  CudaEvent() { CheckCuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming)); }
  ~CudaEvent() { cudaEventDestroy(event_); }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  void Record(cudaStream_t stream) { CheckCuda(cudaEventRecord(event_, stream)); }
  void HoldUp(cudaStream_t stream) const { CheckCuda(cudaStreamWaitEvent(stream, event_, 0)); }

 private:
  cudaEvent_t event_ = nullptr;
};

// Not for use in a capture.
class Staging {
 public:
  enum Part { kGateUp, kDown };

  Staging(Backend& backend, Stream& stream, std::span<const SplitExperts> layers);
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  // Starts the copies, and returns where they go.
  Ffn Fetch(const Ffn& host_experts);
  // The main stream's work between these two calls may read that part.
  void Acquire(Part part) { places_[part].filled.HoldUp(stream_.handle()); }
  void Release(Part part) { places_[part].free.Record(stream_.handle()); }

  // Exchanges two experts on the main stream, between the fetches before and after it.
  void Swap(const Ffn& a, int a_group, const Ffn& b, int b_group);

 private:
  struct Place {
    std::byte* data = nullptr;
    CudaEvent filled;
    CudaEvent free;
  };

  void SwapBytes(void* a, void* b, size_t bytes);

  Stream& stream_;
  Buffer memory_;
  Place places_[2];
  cudaStream_t copies_ = nullptr;
};

}  // namespace hadal::gpu
