// Finds out whether a model would start, before its weights are fetched.
#pragma once

#include "engine/options.h"

namespace hadal {

// Throws the Error with which the engine would refuse the model on this machine: for its config,
// its tensors' names, types or shapes, the platform or the memory plan. It reads only the config
// and the shards' headers, and allocates nothing.
void CheckModelWouldStart(const EngineOptions& options);

}  // namespace hadal
