#include "engine/preflight.h"

#include "engine/ranks/devices.h"
#include "engine/run/memory_plan.h"

namespace hadal {

// A machine's ranks are taken to have devices like its first.
void CheckModelWouldStart(const EngineOptions& options) {
  const ParallelOptions& parallel = options.parallel;
  const auto backend = RankDevices().NewBackend(BackendOptionsOfRank(options, 0));
  ModelOptions model_options = ModelOptionsFor(options, backend->info());
  model_options.sharding.rank = parallel.node_rank * parallel.ranks_per_node();
  Model model(*backend, model_options);
  PlanMemory(options, *backend, model);
}

}  // namespace hadal
