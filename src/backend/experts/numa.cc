#include "backend/experts/numa.h"

#include <numa.h>
#include <numaif.h>

#include <algorithm>
#include <memory>

namespace hadal::experts {
namespace {

bool HasSeveralNodes() { return numa_available() >= 0 && numa_num_task_nodes() > 1; }

}  // namespace

void PlaceOnNodes(std::span<std::byte> memory, std::optional<int> node) {
  if (!HasSeveralNodes()) return;
  const std::unique_ptr<bitmask, void (*)(bitmask*)> nodes(numa_get_mems_allowed(),
                                                           numa_bitmask_free);
  const bool on_one = node && numa_bitmask_isbitset(nodes.get(), *node) != 0;
  if (on_one) numa_bitmask_setbit(numa_bitmask_clearall(nodes.get()), *node);
  // A container may forbid this, which costs only speed.
  mbind(memory.data(), memory.size(), on_one ? MPOL_PREFERRED : MPOL_INTERLEAVE, nodes->maskp,
        nodes->size + 1, 0);
}

ThreadsOnNode::ThreadsOnNode(std::optional<int> node) {
  cpu_set_t allowed;
  if (!node || !HasSeveralNodes() || sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  cpu_set_t local = allowed;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &local) && numa_node_of_cpu(core) != *node) CPU_CLR(core, &local);
  }
  if (sched_setaffinity(0, sizeof(local), &local) != 0) return;
  before_ = allowed;
  num_cores_ = CPU_COUNT(&local);
}

ThreadsOnNode::~ThreadsOnNode() {
  if (before_) sched_setaffinity(0, sizeof(*before_), &*before_);
}

int ThreadsOnNode::Limit(int num_threads) const {
  return before_ ? std::min(num_threads, num_cores_) : num_threads;
}

}  // namespace hadal::experts
