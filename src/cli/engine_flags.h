// The flags that describe devices, memory and scheduling. Each function borrows its options, which
// parsing fills in.
#pragma once

#include "cli/flag_group.h"
#include "cli/inspect.h"
#include "cli/parallel_flags.h"
#include "engine/options.h"

namespace hadal {

void AddBackendFlags(CLI::App& app, BackendOptions& backend);
// Includes the back end's.
void AddEngineFlags(CLI::App& app, EngineOptions& engine, ParallelSwitches& switches);
void AddInspectFlags(CLI::App& app, EngineOptions& engine, InspectOptions& inspect);

}  // namespace hadal
