// Pages on their way into a sequence that has its slot. A source's threads put them in, and the
// engine's thread lands them on the device.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <vector>

#include "engine/transfer/dock.h"

namespace hadal {

class Load {
 public:
  // It wants the pages from `first_page` up to `end_page`, and then the snapshot if there are
  // rings.
  Load(Dock& dock, int group, int first_page, int end_page);

  // Any thread may call these.
  int first_page() const { return first_page_; }
  int end_page() const { return end_page_; }
  bool cancelled() const { return stop_.stop_requested(); }
  // Pages may come in any order, but a snapshot counts only after all pages before it. It may be an
  // earlier one than is wanted. Waits for a buffer, and throws as Staging does.
  void Put(Parcel parcel, std::span<const std::byte> portable);
  // Nothing more will come, whether or not all has.
  void End();

  // The rest is for the engine's thread.
  //
  // It counts as ended from then on.
  void SetDeadline(std::chrono::steady_clock::time_point deadline) { deadline_ = deadline; }
  // Enqueues what has come into `pages`, which are all of the sequence's, and into the slot's
  // rings. Once it has ended, returns after how many pages the sequence can go on.
  std::optional<int> Land(CacheMover& mover, std::span<const int32_t> pages, int slot);
  // It must be called before the pages or the slot are given up.
  void Cancel();

 private:
  struct Arrival {
    Parcel parcel;
    int buffer = 0;
  };

  Dock& dock_;
  int group_;
  int first_page_;
  int end_page_;
  std::stop_source stop_;

  std::optional<std::chrono::steady_clock::time_point> deadline_;
  std::vector<bool> has_page_;
  int pages_in_a_row_;
  int snapshot_page_;

  std::mutex mutex_;  // Guards the rest.
  std::vector<Arrival> arrivals_;
  bool ended_ = false;
};

}  // namespace hadal
