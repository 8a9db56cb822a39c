// The engine's events for one generation, on their way from the engine's thread to a worker. When
// the worker falls behind, a choice's events are merged, so that it has less to do and not more.
#pragma once

#include <cstddef>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "engine/request.h"

namespace hadal {

class EventInbox {
 public:
  struct Item {
    int choice = 0;
    int attempt = 0;  // Tells the events of a withdrawn request from those of the next.
    RequestEvent event;
  };

  // Returns true if the inbox was empty, so that someone must come to take it.
  bool Put(Item item);
  std::vector<Item> Take();

 private:
  std::mutex mutex_;
  std::vector<Item> items_;
  std::unordered_map<int, size_t> latest_;  // Each choice's place in `items_`.
};

}  // namespace hadal
