// Parts: config.json, generation_config.json and hf_quant_config.json. A config that is accepted
// must also give a plan.
#include "backend/create.h"
#include "fuzz/input.h"
#include "model/model.h"

namespace hadal {

void Fuzz(FuzzInput input) {
  static const auto backend = CreateBackend({.device = Device::kReference});
  const auto& folder = PlaceFiles({{"config.json", input.Part()},
                                   {"generation_config.json", input.Part()},
                                   {"hf_quant_config.json", input.Part()}});
  const Model model(*backend, {.path = folder, .load_format = LoadFormat::kDummy});
  HADAL_CHECK(model.plan().weight_bytes > 0 && model.plan().activation_bytes > 0);
}

}  // namespace hadal
