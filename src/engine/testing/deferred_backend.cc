#include "engine/testing/deferred_backend.h"

#include <deque>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "backend/create.h"
#include "backend/expert_store.h"
#include "base/error.h"

namespace hadal {
namespace {

using Work = std::function<void()>;

class DeferredBackend final : public Backend {
 public:
  DeferredBackend(DeferredCounts& counts, size_t free_bytes)
      : inner_(CreateBackend({.device = Device::kReference})),
        info_(inner_->info()),
        counts_(counts),
        free_bytes_(free_bytes) {
    info_.asynchronous = true;
    info_.shares_host_memory = false;
  }

  const BackendInfo& info() const override { return info_; }
  size_t FreeBytes() const override { return free_bytes_; }
  double MeasureReadBandwidth() override { return inner_->MeasureReadBandwidth(); }

  Buffer Allocate(size_t bytes, MemoryKind kind) override {
    HADAL_CHECK(recording_ == nullptr, "a capture allocates");
    Buffer inner = inner_->Allocate(bytes, kind);
    allocations_[inner.get()] = bytes;
    return {inner.release(), [this, free = inner.get_deleter()](std::byte* data) {
              RunUntil(num_enqueued_);
              allocations_.erase(data);
              free(data);
            }};
  }

  void Copy(void* destination, const void* source, size_t bytes) override {
    if (measuring_) return;
    ++counts_.copies;
    if (IsAllocated(source, bytes)) {
      Enqueue([=, this] { inner_->Copy(destination, source, bytes); });
      return;
    }
    HADAL_CHECK(recording_ == nullptr && IsAllocated(destination, bytes));
    const auto* first = static_cast<const std::byte*>(source);
    Enqueue([=, this, values = std::vector(first, first + bytes)] {
      inner_->Copy(destination, values.data(), bytes);
    });
  }

  void Zero(void* destination, size_t bytes) override {
    Enqueue([=, this] { inner_->Zero(destination, bytes); });
  }

  size_t MatrixBytes(const MatrixShape& shape) const override { return inner_->MatrixBytes(shape); }
  void LoadMatrix(const Matrix& matrix, int group, const StoredMatrix& stored) override {
    inner_->LoadMatrix(matrix, group, stored);
  }
  void FillMatrix(const Matrix& matrix, uint64_t seed, float deviation) override {
    inner_->FillMatrix(matrix, seed, deviation);
  }
  std::unique_ptr<ExpertStore> OpenExpertStore(const ExpertStoreSpec& spec) override {
    return inner_->OpenExpertStore(spec);
  }

  size_t MeasureScratch(const Work& step) override {
    measuring_ = true;
    const size_t bytes = inner_->MeasureScratch(step);
    measuring_ = false;
    return bytes;
  }
  void ReserveScratch(size_t bytes) override { inner_->ReserveScratch(bytes); }

  void Synchronize() override {
    ++counts_.synchronizations;
    RunUntil(num_enqueued_);
  }
  std::unique_ptr<Event> CreateEvent() override { return std::make_unique<QueueEvent>(*this); }

  std::unique_ptr<Graph> Capture(Work step) override {
    auto graph = std::make_unique<RecordedGraph>(*this);
    recording_ = &graph->work;
    step();
    recording_ = nullptr;
    return graph;
  }

  void Linear(const LinearArgs& args) override {
    ++counts_.ops;
    Enqueue(
        [this, args, projections = std::vector(args.projections.begin(), args.projections.end())] {
          LinearArgs owned = args;
          owned.projections = projections;
          inner_->Linear(owned);
        });
  }

  void Embed(const EmbedArgs& args) override { Defer(&Backend::Embed, args); }
  void RmsNorm(const RmsNormArgs& args) override { Defer(&Backend::RmsNorm, args); }
  void CopyRows(const CopyRowsArgs& args) override { Defer(&Backend::CopyRows, args); }
  void AddBlocks(const AddBlocksArgs& args) override { Defer(&Backend::AddBlocks, args); }
  void FeedForward(const FeedForwardArgs& args) override { Defer(&Backend::FeedForward, args); }
  void HyperConnect(const HyperConnectArgs& args) override { Defer(&Backend::HyperConnect, args); }
  void AddMemory(const AddMemoryArgs& args) override { Defer(&Backend::AddMemory, args); }
  void Sample(const SampleArgs& args) override { Defer(&Backend::Sample, args); }
  void ArgMax(const ArgMaxArgs& args) override { Defer(&Backend::ArgMax, args); }
  void Logprobs(const LogprobsArgs& args) override { Defer(&Backend::Logprobs, args); }
  void BuildRows(const BuildRowsArgs& args) override { Defer(&Backend::BuildRows, args); }
  void Accept(const AcceptArgs& args) override { Defer(&Backend::Accept, args); }

  void GqaAttention(const Batch& batch, const GqaAttentionArgs& args) override {
    Defer(&Backend::GqaAttention, batch, args);
  }
  void MlaAttention(const Batch& batch, const MlaAttentionArgs& args) override {
    Defer(&Backend::MlaAttention, batch, args);
  }
  void StoreIndexKeys(const Batch& batch, const StoreIndexKeysArgs& args) override {
    Defer(&Backend::StoreIndexKeys, batch, args);
  }
  void Compress(const Batch& batch, const CompressArgs& args) override {
    Defer(&Backend::Compress, batch, args);
  }
  void LookUpNgrams(const Batch& batch, const LookUpNgramsArgs& args) override {
    Defer(&Backend::LookUpNgrams, batch, args);
  }
  VisionOps& vision() override { Fail(ErrorCode::kInternal, "images are not deferred"); }
  void SelectEntries(const Batch& batch, const SelectEntriesArgs& args) override {
    Defer(&Backend::SelectEntries, batch, args);
  }
  void WindowAttention(const Batch& batch, const WindowAttentionArgs& args) override {
    Defer(&Backend::WindowAttention, batch, args);
  }

 private:
  friend void hadal::EnqueueDeferred(Backend& backend, Work work);

  struct QueueEvent final : Event {
    explicit QueueEvent(DeferredBackend& owner) : backend(owner) {}
    void Record() override { position = backend.num_enqueued_; }
    void Wait() override { backend.RunUntil(position); }

    DeferredBackend& backend;
    size_t position = 0;
  };

  struct RecordedGraph final : Graph {
    explicit RecordedGraph(DeferredBackend& owner) : backend(owner) {}
    void Launch() override {
      ++backend.counts_.graph_launches;
      for (const Work& item : work) backend.Enqueue(item);
    }

    DeferredBackend& backend;
    std::vector<Work> work;
  };

  template <typename Args>
  void Defer(void (Backend::*op)(const Args&), const Args& args) {
    ++counts_.ops;
    Enqueue([=, this] { (*inner_.*op)(args); });
  }

  template <typename Args>
  void Defer(void (Backend::*op)(const Batch&, const Args&), const Batch& batch, const Args& args) {
    ++counts_.ops;
    Enqueue([=, this, prefills = std::vector(batch.prefills.begin(), batch.prefills.end())] {
      Batch owned = batch;
      owned.prefills = prefills;
      (*inner_.*op)(owned, args);
    });
  }

  void Enqueue(Work work) {
    if (measuring_) {
      work();
    } else if (recording_ != nullptr) {
      recording_->push_back(std::move(work));
    } else {
      queue_.push_back(std::move(work));
      ++num_enqueued_;
    }
  }

  void RunUntil(size_t position) {
    HADAL_CHECK(recording_ == nullptr, "a capture waits");
    try {
      for (; num_enqueued_ - queue_.size() < position; queue_.pop_front()) queue_.front()();
    } catch (...) {
      queue_.clear();
      throw;
    }
  }

  bool IsAllocated(const void* address, size_t bytes) const {
    const auto* first = static_cast<const std::byte*>(address);
    auto allocation = allocations_.upper_bound(first);
    if (allocation == allocations_.begin()) return false;
    --allocation;
    return first + bytes <= allocation->first + allocation->second;
  }

  std::unique_ptr<Backend> inner_;
  BackendInfo info_;
  DeferredCounts& counts_;
  size_t free_bytes_;
  std::map<const std::byte*, size_t> allocations_;
  std::deque<Work> queue_;
  size_t num_enqueued_ = 0;
  std::vector<Work>* recording_ = nullptr;
  bool measuring_ = false;
};

}  // namespace

std::unique_ptr<Backend> CreateDeferredBackend(DeferredCounts& counts, size_t free_bytes) {
  return std::make_unique<DeferredBackend>(counts, free_bytes);
}

void EnqueueDeferred(Backend& backend, Work work) {
  dynamic_cast<DeferredBackend&>(backend).Enqueue(std::move(work));
}

}  // namespace hadal
