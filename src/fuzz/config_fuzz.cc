// Parts: config.json, generation_config.json and hf_quant_config.json. A config that is accepted
// must also give a memory plan.
#include "backend/create.h"
#include "engine/run/memory_plan.h"
#include "fuzz/input.h"

namespace hadal {

void Fuzz(FuzzInput input) {
  static const auto backend = CreateBackend({.device = Device::kReference});
  const auto& folder = PlaceFiles({{"config.json", input.Part()},
                                   {"generation_config.json", input.Part()},
                                   {"hf_quant_config.json", input.Part()}});
  const EngineOptions options = {.model_path = folder,
                                 .load_format = LoadFormat::kDummy,
                                 .max_running_requests = 2,
                                 .chunked_prefill_size = 16};
  Model model(*backend, ModelOptionsFor(options, backend->info()));
  HADAL_CHECK(model.plan().weight_bytes > 0 && model.plan().activation_bytes > 0);
  const MemoryPlan plan = PlanMemory(options, *backend, model);
  HADAL_CHECK(plan.cache.num_pages > 0 && plan.TotalBytes() <= plan.budget_bytes);
}

}  // namespace hadal
