// Engine options for very small models on the reference back end.
#pragma once

#include <fstream>
#include <limits>
#include <string_view>

#include "base/testing/temp_folder.h"
#include "engine/options.h"
#include "model/testing/tiny_config.h"

namespace hadal {

// Random weights. The arguments are TinyConfig's.
class TinyModel {
 public:
  explicit TinyModel(std::string_view name, std::string_view patch = "{}") {
    std::ofstream(folder_.path() / "config.json") << TinyConfig(name, patch);
  }

  // No step counts as slow, so that the order of steps does not depend on the machine.
  EngineOptions options() const {
    return {.model_path = folder_.path(),
            .backend = {.device = Device::kReference},
            .load_format = LoadFormat::kDummy,
            .slow_step_seconds = std::numeric_limits<double>::infinity()};
  }

 private:
  TempFolder folder_;
};

}  // namespace hadal
