// One rank's share of the model and of the cache's memory. It has no scheduler, and carries out the
// leader's orders. One thread at a time uses it.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "backend/communicator.h"
#include "cache/cache_store.h"
#include "engine/ranks/links.h"
#include "engine/ranks/orders.h"
#include "engine/run/memory_plan.h"
#include "engine/run/step_runner.h"

namespace hadal {

// Makes a rank's device. Any thread may use it.
class RankDevices {
 public:
  virtual ~RankDevices() = default;
  virtual std::unique_ptr<Backend> NewBackend(const BackendOptions& options) const;
  // NCCL for a GPU, and the links' own sockets for the CPU.
  virtual std::unique_ptr<Communicator> NewCommunicator(Backend& backend,
                                                        const RankLinks& links) const;
};

// The back end's options for one of this machine's ranks.
BackendOptions BackendOptionsOfRank(const EngineOptions& options, int local_rank);

class Rank {
 public:
  // Borrows `links`.
  Rank(std::unique_ptr<Backend> backend, const RankLinks& links);
  ~Rank();

  // All ranks call this together. They check that they are alike, settle on limits that fit them
  // all, and load their shares. It is no constructor, so that the others hear of a failure before
  // any clean-up can wait for them.
  void Start(const EngineOptions& options, const RankDevices& devices);

  const Backend& backend() const { return *backend_; }
  const Model& model() const { return *model_; }
  const MemoryPlan& plan() const { return plan_; }

  // Returns the reply, if the order has one. After kStop, the device has finished.
  std::optional<std::string> Obey(const std::string& order);
  bool stopped() const { return stopped_; }

 private:
  void RequireAlike(const std::string& settings) const;
  void TryCommunicator();
  void AgreeOnLimits();
  std::string Reply();

  const RankLinks& links_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Communicator> communicator_;  // Outlives the graphs that use it.
  std::optional<Model> model_;
  MemoryPlan plan_;
  std::optional<CacheStore> store_;
  std::optional<StepRunner> runner_;
  bool leads_group_ = false;
  StepReader steps_;
  std::deque<OutputSizes> in_flight_;
  bool stopped_ = false;
};

}  // namespace hadal
