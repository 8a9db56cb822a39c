#include "engine/schedule/importer.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace hadal {

Importer::~Importer() {
  for (const Loading& loading : loads_) loading.load->Cancel();
}

int Importer::TokensOnOffer(const Sequence& sequence) {
  const bool may_reuse = sequence.source != nullptr && !sequence.request().prompt_logprobs;
  return may_reuse ? sequence.source->facts().num_pages * kPageTokens : 0;
}

// The last page alone is compared at first, since most sequences differ there.
bool Importer::IsLoadingPrefixOf(const Sequence& sequence) const {
  return std::ranges::any_of(loads_, [&](const Loading& loading) {
    const auto theirs =
        std::span(loading.sequence->tokens()).first(loading.load->end_page() * kPageTokens);
    if (std::ssize(theirs) >= sequence.length()) return false;
    const auto own = std::span(sequence.tokens()).first(theirs.size());
    return std::ranges::equal(own.last(kPageTokens), theirs.last(kPageTokens)) &&
           std::ranges::equal(own, theirs) &&
           sequence.request().cache_salt == loading.sequence->request().cache_salt;
  });
}

bool Importer::Start(Sequence& sequence, int max_reused_tokens) {
  if (sequence.source == nullptr) return false;
  RunningState& running = sequence.running;
  const PageSource::Facts facts = sequence.source->facts();
  const std::shared_ptr<PageSource> source =
      facts.is_cache ? sequence.source : std::move(sequence.source);
  const int end = facts.num_pages * kPageTokens;
  if (end > max_reused_tokens) return false;
  // The source gets a snapshot where prompts part, as the tree does.
  running.branch_point = std::max(running.branch_point, facts.matched_pages * kPageTokens);
  if (end <= running.num_computed) return false;

  auto load = std::make_shared<Load>(*dock_, group_, running.lease.num_shared(), facts.num_pages);
  if (!source->Start(load)) return false;
  running.load = load;
  loads_.push_back({&sequence, std::move(load), facts.is_cache});
  return true;
}

std::vector<Importer::Loaded> Importer::Land(EngineStats& totals) {
  std::vector<Loaded> loaded;
  for (const auto& [sequence, load, is_cache] : loads_) {
    RunningState& running = sequence->running;
    const std::optional<int> num_pages =
        load->Land(cache_.mover(), running.lease.pages(), running.slot);
    if (!num_pages) continue;
    const int reused = running.num_computed;
    if (*num_pages > load->first_page()) {
      running.num_computed = *num_pages * kPageTokens;
      (is_cache ? totals.disk_tokens : totals.received_tokens) += running.num_computed - reused;
      publisher_.Publish(*sequence, running.num_computed);
      running.kept_snapshot = running.num_computed;
      running.moving_snapshot = 0;
    }
    loaded.push_back({sequence, is_cache ? running.num_computed : reused});
  }
  for (const Loaded& one : loaded) Leave(*one.sequence);
  return loaded;
}

void Importer::Leave(Sequence& sequence) {
  if (sequence.running.load == nullptr) return;
  std::exchange(sequence.running.load, nullptr)->Cancel();
  loads_.erase(std::ranges::find(loads_, &sequence, &Loading::sequence));
}

}  // namespace hadal
