// Ranks that overlap steps and replay graphs, as GPUs do, with collectives in their queues.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "engine/ranks/devices.h"
#include "engine/ranks/links.h"
#include "engine/testing/deferred_backend.h"

namespace hadal {

class DeferredDevices final : public RankDevices {
 public:
  std::unique_ptr<Backend> NewBackend(const BackendOptions& options) const override {
    const std::lock_guard lock(mutex_);
    return CreateDeferredBackend(counts_.emplace_back(), free_bytes(options.gpu_index));
  }

  std::unique_ptr<Communicator> NewCommunicator(Backend& backend,
                                                const RankLinks& links) const override {
    return std::make_unique<Queued>(*this, backend, links.rank(),
                                    RankDevices::NewCommunicator(backend, links));
  }

  // Once the ranks are idle.
  const std::deque<DeferredCounts>& counts() const { return counts_; }

  std::function<size_t(int rank)> free_bytes = [](int) { return size_t{1} << 30; };
  std::function<void(int rank, const Tensor& sum)> after_sum = [](int, const Tensor&) {};

 private:
  struct Queued final : Communicator {
    Queued(const DeferredDevices& owner, Backend& queue, int own_rank,
           std::unique_ptr<Communicator> real)
        : devices(owner), backend(queue), rank(own_rank), inner(std::move(real)) {}

    void AllReduce(const Tensor& x) override {
      EnqueueDeferred(backend, [=, this] {
        inner->AllReduce(x);
        devices.after_sum(rank, x);
      });
    }
    void AllGather(void* blocks, size_t block_bytes) override {
      EnqueueDeferred(backend, [=, this] { inner->AllGather(blocks, block_bytes); });
    }

    const DeferredDevices& devices;
    Backend& backend;
    int rank;
    std::unique_ptr<Communicator> inner;
  };

  mutable std::mutex mutex_;
  mutable std::deque<DeferredCounts> counts_;
};

}  // namespace hadal
