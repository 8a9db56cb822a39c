// One rank's share of the model and of the cache's memory, on its back end. It has no scheduler,
// and carries out the steps that it is given. One thread at a time uses it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/communicator.h"
#include "cache/cache_store.h"
#include "cache/portable_layout.h"
#include "engine/run/loans.h"
#include "engine/run/memory_plan.h"
#include "engine/run/step_runner.h"

namespace hadal {

// The other ranks, while all of them start. Every rank makes the same calls.
class Peers {
 public:
  virtual ~Peers() = default;

  virtual int rank() const = 0;
  // Throws unless all have the same flags and can reach each other.
  virtual std::unique_ptr<Communicator> Connect(const EngineOptions& options, Backend& backend) = 0;
  virtual void RequireSameModel(const Model& model) = 0;
  // Lowers each value to the least that any rank has.
  virtual void AgreeOnLeast(std::span<int* const> values) = 0;
  // Those of all ranks in turn.
  virtual std::vector<RankShare> GatherShares(const RankShare& own) = 0;
  // Throws if another has failed. It does not wait.
  virtual void CheckAlive() = 0;
  virtual void AwaitAll() = 0;
};

class Rank final : public CacheMover {
 public:
  explicit Rank(std::unique_ptr<Backend> backend);
  ~Rank() override;

  // Plans memory and loads the weights. It is no constructor, so that the others hear of a failure
  // before any clean-up can wait for them. `on_planned` is optional, and is called in between.
  void Start(const EngineOptions& options, Peers* peers = nullptr,
             const std::function<void()>& on_planned = {});

  Backend& backend() const { return *backend_; }
  Model& model() { return *model_; }
  const Model& model() const { return *model_; }
  const MemoryPlan& plan() const { return plan_; }
  const CacheStore& cache() const { return *cache_; }
  const std::vector<RankShare>& shares() const { return shares_; }  // Of all ranks.

  // As in StepRunner.
  void Launch(const Step& step);
  SampleMasks BlankMasks() const { return runner_->BlankMasks(); }
  void Resume(const SampleMasks& masks) { runner_->Resume(masks); }
  StepOutput Wait();

  ExpertStats expert_stats() const;
  // Of experts and tables. Any thread may ask.
  int64_t BytesFromDisk() const;
  // What a further row of a decode step lately costs in misses, in bytes that the device could
  // read.
  double MissBytesPerRow() const;

  // As in Model.
  void CountExperts(bool enabled);

  bool SpillPage(int32_t page, int32_t host_page) override;
  void RestorePage(int32_t host_page, int32_t page) override;
  bool SaveSnapshot(int slot, int length, int32_t snapshot) override;
  void RestoreSnapshot(int32_t snapshot, int length, int slot) override;
  void ExportPages(std::span<const int32_t> pages, int buffer) override;
  void ExportSnapshot(int32_t snapshot, int buffer) override;
  void ImportPages(int buffer, std::span<const int32_t> pages) override;
  void ImportSnapshot(int buffer, int length, int slot) override;
  void AwaitBuffer(int buffer) override;

 private:
  void Plan(const EngineOptions& options, Peers* peers);
  void Load(const EngineOptions& options, Peers* peers);
  void OpenStore(const EngineOptions& options, std::function<void(int64_t loaded_bytes)> progress);

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Communicator> communicator_;  // Outlives the graphs that use it.
  std::optional<CacheStore> cache_;
  std::optional<Model> model_;
  MemoryPlan plan_;
  std::vector<RankShare> shares_;
  std::optional<Loans> loans_;
  std::optional<StepRunner> runner_;
  double read_bytes_per_second_ = 0;  // Measured only for a store.
  uint32_t num_launched_ = 0;
  uint32_t num_waited_ = 0;
  std::string table_failure_;
  uint32_t steps_to_fail_ = 0;
};

}  // namespace hadal
