// Places a store's host memory and threads on a machine with several NUMA nodes. With one node
// nothing here does anything.
#pragma once

#include <sched.h>

#include <cstddef>
#include <optional>
#include <span>

namespace hadal::experts {

// Before the memory is touched. With a node it stays there as far as there is room. Without one it
// is spread over all, so that every memory channel serves each expert.
void PlaceOnNodes(std::span<std::byte> memory, std::optional<int> node);

// While it lives, the threads that this thread starts are held to the node's cores, if it has any.
class ThreadsOnNode {
 public:
  explicit ThreadsOnNode(std::optional<int> node);
  ~ThreadsOnNode();
  ThreadsOnNode(const ThreadsOnNode&) = delete;
  ThreadsOnNode& operator=(const ThreadsOnNode&) = delete;

  // How many of the threads that are wanted have a core there.
  int Limit(int num_threads) const;

 private:
  std::optional<cpu_set_t> before_;
  int num_cores_ = 0;
};

}  // namespace hadal::experts
