// Lets small ops run beside a large one that does not depend on them, where a back end can.
#pragma once

#include <functional>

#include "backend/backend.h"

namespace hadal {

class SideQueue {
 public:
  virtual ~SideQueue() = default;

  // What `ops` enqueues follows everything so far, forked or not. Ops after it need not wait for it
  // until Join(), so they must not touch what it writes, nor change what it reads.
  virtual void Fork(const std::function<void()>& ops) = 0;
  virtual void Join() = 0;
};

// The same for any back end. One without such a queue runs the ops in order.
inline void Fork(Backend& backend, const std::function<void()>& ops) {
  auto* side = dynamic_cast<SideQueue*>(&backend);
  side != nullptr ? side->Fork(ops) : ops();
}

inline void Join(Backend& backend) {
  if (auto* side = dynamic_cast<SideQueue*>(&backend)) side->Join();
}

}  // namespace hadal
