// Collectives for the back ends that work in host memory. The ranks may be threads of one process
// or on several machines. A rank that waits for another sleeps, so ranks can share a core.
#pragma once

#include <memory>
#include <vector>

#include "backend/communicator.h"
#include "base/socket.h"

namespace hadal {

// Rank 0 borrows a socket to each other rank in turn, and the others one to rank 0. A collective
// has run when its call returns, or throws ConnectionLost.
std::unique_ptr<Communicator> CreateSocketCommunicator(int rank, int num_ranks,
                                                       std::vector<const Socket*> sockets);

}  // namespace hadal
