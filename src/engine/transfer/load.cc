#include "engine/transfer/load.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace hadal {

Load::Load(Dock& dock, int group, int first_page, int end_page)
    : dock_(dock),
      group_(group),
      first_page_(first_page),
      end_page_(end_page),
      has_page_(end_page),
      pages_in_a_row_(first_page),
      snapshot_page_(first_page) {}

void Load::Put(Parcel parcel, std::span<const std::byte> portable) {
  const PortableLayout& layout = dock_.staging().layout();
  HADAL_CHECK(parcel.first_page >= first_page_ && parcel.end_page() <= end_page_ &&
              std::ssize(portable) == layout.BytesOf(parcel));
  do {
    const Parcel part = {parcel.first_page, std::min(parcel.num_pages, dock_.plan().num_pages)};
    const std::optional<int> buffer = dock_.Take(Lane::kIn, stop_.get_token());
    if (!buffer) return;
    try {
      dock_.staging().Write(group_, *buffer, part, portable.data());
    } catch (...) {
      dock_.Return(*buffer);
      throw;
    }
    const std::lock_guard lock(mutex_);
    if (cancelled()) return dock_.Return(*buffer);
    arrivals_.push_back({part, *buffer});
    portable = portable.subspan(layout.BytesOf(part));
    parcel = {part.end_page(), parcel.num_pages - part.num_pages};
  } while (parcel.num_pages > 0);
}

void Load::End() {
  const std::lock_guard lock(mutex_);
  ended_ = true;
}

std::optional<int> Load::Land(CacheMover& mover, std::span<const int32_t> pages, int slot) {
  std::unique_lock lock(mutex_);
  const std::vector<Arrival> arrivals = std::exchange(arrivals_, {});
  const bool ended = ended_;
  lock.unlock();

  for (const auto& [parcel, buffer] : arrivals) {
    if (!parcel.is_snapshot()) {
      mover.ImportPages(buffer, pages.subspan(parcel.first_page, parcel.num_pages));
      std::fill_n(has_page_.begin() + parcel.first_page, parcel.num_pages, true);
      while (pages_in_a_row_ < end_page_ && has_page_[pages_in_a_row_]) ++pages_in_a_row_;
    } else if (parcel.first_page > snapshot_page_ && parcel.first_page <= pages_in_a_row_) {
      // From here on the rings are no longer those with which the sequence came.
      snapshot_page_ = parcel.first_page;
      mover.ImportSnapshot(buffer, snapshot_page_ * kPageTokens, slot);
    } else {
      dock_.Return(buffer);
      continue;
    }
    dock_.AfterCopies(&mover, buffer, [&dock = dock_, lent = buffer] { dock.Return(lent); });
  }

  if (!ended) {
    // Time that a long step took is not the source's fault.
    if (!deadline_ || !arrivals.empty() || std::chrono::steady_clock::now() < *deadline_) {
      return std::nullopt;
    }
    Log(LogLevel::kWarning, "disk cache: a read takes longer than computing, and is given up");
  }
  return dock_.staging().layout().has_snapshots() ? snapshot_page_ : pages_in_a_row_;
}

void Load::Cancel() {
  const std::lock_guard lock(mutex_);
  stop_.request_stop();
  for (const Arrival& arrival : std::exchange(arrivals_, {})) dock_.Return(arrival.buffer);
}

}  // namespace hadal
