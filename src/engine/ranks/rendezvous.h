// How the ranks of other machines find rank 0.
#pragma once

#include <vector>

#include "engine/options.h"
#include "engine/ranks/links.h"

namespace hadal {

// Listens on dist_init_addr until all have arrived, and no longer. Returns their links in turn.
std::vector<RankLink> AwaitOtherNodes(const ParallelOptions& options);

// A link to rank 0 for each rank of this machine.
std::vector<RankLink> JoinFirstNode(const ParallelOptions& options);

}  // namespace hadal
