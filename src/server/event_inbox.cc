#include "server/event_inbox.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace hadal {
namespace {

// Up to this many wait as they are, so that clients usually get an event for each step.
constexpr size_t kUnmergedEvents = 32;

// A failure stays apart, because the reply may turn out to be complete before it.
bool CanFollow(const EventInbox::Item& earlier, const EventInbox::Item& later) {
  const std::optional<FinishReason>& reason = later.event.finish_reason;
  return earlier.attempt == later.attempt && reason != FinishReason::kError &&
         reason != FinishReason::kCancelled;
}

}  // namespace

bool EventInbox::Put(Item item) {
  const std::lock_guard lock(mutex_);
  const auto latest = latest_.find(item.choice);
  if (items_.size() >= kUnmergedEvents && latest != latest_.end() &&
      CanFollow(items_[latest->second], item)) {
    RequestEvent& merged = items_[latest->second].event;
    std::ranges::copy(item.event.tokens, std::back_inserter(merged.tokens));
    std::ranges::move(item.event.scores, std::back_inserter(merged.scores));
    merged.finish_reason = item.event.finish_reason;
    return false;
  }
  latest_[item.choice] = items_.size();
  items_.push_back(std::move(item));
  return items_.size() == 1;
}

std::vector<EventInbox::Item> EventInbox::Take() {
  const std::lock_guard lock(mutex_);
  latest_.clear();
  return std::exchange(items_, {});
}

}  // namespace hadal
