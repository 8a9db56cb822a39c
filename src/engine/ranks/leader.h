// Rank 0 of several. It starts the others, holds a scheduler and a prefix tree for each attention
// group, and sends every rank its steps. All ranks take each step together.
#pragma once

#include <memory>

#include "engine/driver.h"
#include "engine/options.h"
#include "engine/run/rank.h"

namespace hadal {

// Returns when all ranks have loaded. Throws Error, with the cause from whichever rank failed.
std::unique_ptr<Driver> StartLeader(
    const EngineOptions& options,
    std::shared_ptr<const RankDevices> devices = std::make_shared<RankDevices>());

}  // namespace hadal
