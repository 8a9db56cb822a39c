// `hadal inspect`: says on standard output what serving a checkpoint here would do. It reads
// configs and file headers, and no weights.
#pragma once

#include <cstdint>
#include <string>

#include "engine/options.h"

namespace hadal {

struct InspectOptions {
  EngineOptions engine;
  std::string chat_format;     // The name of the prompt format that `serve` would use.
  int64_t download_bytes = 0;  // What `serve` would still have to fetch.
  bool json = false;
};

// Throws Error, also after it has said that the model does not fit.
void RunInspect(const InspectOptions& options);

}  // namespace hadal
