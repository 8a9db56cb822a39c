// A process for each further rank of a machine. NCCL can deadlock when the threads of one process
// drive several GPUs, since allocating or loading a kernel for one may wait for the others.
#pragma once

#include <sys/types.h>

#include <string_view>
#include <vector>

#include "engine/options.h"
#include "engine/ranks/links.h"

namespace hadal {

class RankProcesses {
 public:
  RankProcesses() = default;
  RankProcesses(const RankProcesses&) = delete;
  RankProcesses& operator=(const RankProcesses&) = delete;
  // Gives them a few seconds to end, and then kills them.
  ~RankProcesses();

  // Runs this program again, which then calls AdoptParentsLink. It is killed when the calling
  // thread ends.
  void Start(const EngineOptions& options, std::string_view device, int local_rank,
             const RankLink& link);

 private:
  std::vector<pid_t> children_;
};

// Ties this process's life to its parent's, and returns the link that it was started with.
RankLink AdoptParentsLink();

}  // namespace hadal
