// Where one request's pages may come from, and where they go: the disk, or another server. The
// engine's thread calls these, and none of them waits.
#pragma once

#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "engine/transfer/dock.h"
#include "engine/transfer/load.h"

namespace hadal {

class PageSource {
 public:
  struct Facts {
    int num_pages = 0;      // After which the request could resume.
    int matched_pages = 0;  // More than those if a snapshot is missing there.
    bool is_cache = false;  // Otherwise its pages are computed for this request, and come once.
  };

  explicit PageSource(const Facts& facts) : facts_(facts) {}
  virtual ~PageSource() = default;

  const Facts& facts() const { return facts_; }
  // Begins to fill the load on other threads, unless computing would be faster.
  virtual bool Start(const std::shared_ptr<Load>& load) = 0;

 private:
  Facts facts_;
};

class PageSink {
 public:
  struct Facts {
    Lane lane = Lane::kToDisk;
    int most_pages = std::numeric_limits<int>::max();
    bool takes_every_snapshot = false;  // Otherwise only the last.
  };

  struct Demand {
    enum State { kNotYet, kNow, kOver } state = kNow;
    int first_page = 0;
    bool is_urgent = false;  // A prompt should rather wait than take the memory of these pages.
  };

  explicit PageSink(const Facts& facts) : facts_(facts) {}
  virtual ~PageSink() = default;

  const Facts& facts() const { return facts_; }
  virtual Demand demand() = 0;
  // All of the sequence's tokens, whenever it has a new page.
  virtual void Follow(std::span<const int32_t> /*tokens*/) {}
  // The sequence will have no more pages.
  virtual void Close() {}
  // Pages come in their order, and a snapshot after the pages before it.
  virtual void Take(std::shared_ptr<const Shipment> shipment) = 0;
  // After the last of those.
  virtual void End() = 0;

 private:
  Facts facts_;
};

struct PageRoutes {
  std::shared_ptr<PageSource> source;  // Optional.
  std::vector<std::shared_ptr<PageSink>> sinks;
};

}  // namespace hadal
