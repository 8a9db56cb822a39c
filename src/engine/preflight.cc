#include "engine/preflight.h"

#include "backend/create.h"
#include "engine/run/memory_plan.h"

namespace hadal {

void CheckModelWouldStart(const EngineOptions& options) {
  const std::unique_ptr<Backend> backend = CreateBackend(options.backend);
  Model model(*backend, ModelOptionsFor(options, backend->info()));
  PlanMemory(options, *backend, model);
}

}  // namespace hadal
