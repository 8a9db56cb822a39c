#include "engine/schedule/groups.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <tuple>

namespace hadal {
namespace {

// The busiest group sets the pace of all, so a cached prefix may draw only this many more requests.
constexpr int kMaxExtraRequests = 4;

int LoadOf(const EngineStats& stats) { return stats.num_running + stats.num_waiting; }

GroupLoad LoadOf(const Step& step) {
  GroupLoad load = {.num_decoding = static_cast<int>(step.decode_slots.size())};
  for (const PrefillChunk& chunk : step.chunks) {
    load.num_prefill_tokens += chunk.num_tokens;
    if (chunk.is_last()) ++load.num_last_chunks;
  }
  return load;
}

}  // namespace

int ChooseGroup(std::deque<AttentionGroup>& groups, const Request& request, int max_sequences) {
  if (groups.size() == 1) return 0;
  int least_load = std::numeric_limits<int>::max();
  for (const AttentionGroup& group : groups) {
    least_load = std::min(least_load, LoadOf(group.scheduler.Stats()));
  }
  // No request should wait for a slot in one group while another has one free.
  int most_load = least_load + kMaxExtraRequests;
  if (least_load < max_sequences) most_load = std::min(most_load, max_sequences - 1);

  std::vector<std::tuple<int, int, int64_t, int>> candidates;
  for (int i = 0; i < std::ssize(groups); ++i) {
    const EngineStats stats = groups[i].scheduler.Stats();
    if (LoadOf(stats) > most_load) continue;
    // Among equals they take turns, so that all the caches fill.
    candidates.emplace_back(-groups[i].cache.MatchedTokens(request.prompt, request.cache_salt),
                            LoadOf(stats), stats.prompt_tokens, i);
  }
  return std::get<3>(std::ranges::min(candidates));
}

std::vector<Step> ScheduleTogether(std::deque<AttentionGroup>& groups) {
  std::optional<int> depth;
  for (AttentionGroup& group : groups) {
    if (const std::optional<int> wanted = group.scheduler.ChooseDepth()) {
      depth = std::min(depth.value_or(*wanted), *wanted);
    }
  }
  std::vector<Step> steps;
  steps.reserve(groups.size());
  for (AttentionGroup& group : groups) steps.push_back(group.scheduler.Schedule(depth.value_or(0)));
  return steps;
}

void AlignSteps(std::vector<Step>& steps) {
  if (steps.size() == 1) return;
  Step widest;
  bool only_decodes = true;
  for (Step& step : steps) {
    // A group with nothing to sample still lends its experts to the others' passes and drafts.
    const GroupLoad load = LoadOf(step);
    if (load.num_decoding + load.num_last_chunks == 0 && (step.chunks.empty() || step.depth > 0)) {
      step.decode_slots = {kIdleSlot};
      step.position_limit = std::max(step.position_limit, 2 * kMaxDecodeRows);
    }
    widest.groups.push_back(LoadOf(step));
    widest.position_limit = std::max(widest.position_limit, step.position_limit);
    widest.logprobs = std::max(widest.logprobs, step.logprobs);
    widest.constrained = widest.constrained || step.constrained;
    only_decodes = only_decodes && step.chunks.empty();
  }
  for (Step& step : steps) {
    step.groups = widest.groups;
    step.least_chance = 0;  // Pooled rows all take their experts.
    step.constrained = widest.constrained;
    if (!only_decodes) continue;
    // NCCL needs all ranks to capture or replay a collective together, so they choose one graph.
    step.position_limit = widest.position_limit;
    step.logprobs = widest.logprobs;
  }
}

EngineStats SumOfStats(const std::deque<AttentionGroup>& groups) {
  EngineStats sum;
  for (const AttentionGroup& group : groups) {
    const EngineStats stats = group.scheduler.Stats();
    sum.num_running += stats.num_running;
    sum.num_waiting += stats.num_waiting;
    for (int64_t EngineStats::* const field :
         {&EngineStats::used_pages, &EngineStats::cached_pages, &EngineStats::host_pages,
          &EngineStats::prompt_tokens, &EngineStats::cached_tokens, &EngineStats::generated_tokens,
          &EngineStats::preemptions, &EngineStats::drafts, &EngineStats::draft_tokens,
          &EngineStats::accepted_tokens, &EngineStats::pending_prompt_tokens,
          &EngineStats::prefill_tokens, &EngineStats::num_exports, &EngineStats::disk_tokens,
          &EngineStats::received_tokens}) {
      sum.*field += stats.*field;
    }
  }
  return sum;
}

}  // namespace hadal
