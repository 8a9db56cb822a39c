// The life of every rank but the first: it starts, and obeys until it is told to stop.
#pragma once

#include "engine/options.h"
#include "engine/ranks/devices.h"
#include "engine/ranks/links.h"

namespace hadal {

// Whether this process holds no leader, and so calls RunFollowerProcess in place of making an
// Engine.
inline bool IsFollowerProcess(const ParallelOptions& options) {
  return options.node_rank > 0 || options.local_rank > 0;
}

// Returns when the leader stops in good order. Throws Error if any rank fails.
void RunFollowerProcess(const EngineOptions& options);

// A rank as a thread of the leader's process. The leader learns of its failure through the link.
void RunFollowerThread(const EngineOptions& options, const RankDevices& devices, int rank,
                       RankLink link);

// Ends a rank that has obeyed kStop, together with all the others.
void LeaveTogether(RankLinks& links);

}  // namespace hadal
