// Data-parallel attention. Each group of ranks has its own requests, pages and prefix tree, but all
// meet in every feed-forward layer, so their steps must match. The driver owns this.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "cache/page_cache.h"
#include "engine/schedule/scheduler.h"

namespace hadal {

struct AttentionGroup {
  AttentionGroup(const PageCacheOptions& pages, CacheMover& mover, const StepLimits& limits,
                 const DraftPolicy& draft_policy, Dock* dock, int number)
      : cache(pages, mover), scheduler(limits, cache, draft_policy, dock, number) {}

  PageCache cache;
  Scheduler scheduler;
};

// Of the groups that are not much busier than the others, the one that has most of the prompt.
int ChooseGroup(std::deque<AttentionGroup>& groups, const Request& request, int max_sequences);

// A step for each group, all of one depth. Some may be empty.
std::vector<Step> ScheduleTogether(std::deque<AttentionGroup>& groups);

// Makes the steps run the same passes, and tells each the size of the others.
void AlignSteps(std::vector<Step>& steps);

EngineStats SumOfStats(const std::deque<AttentionGroup>& groups);

}  // namespace hadal
