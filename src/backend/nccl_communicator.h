// Collectives among GPUs, on NCCL, or for the "hip" back end on RCCL, which has the same interface.
// The library is opened on first use, so no build needs it or its header.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>

#include "backend/backend.h"
#include "backend/communicator.h"

namespace hadal {

// ncclUniqueId
struct NcclId {
  std::array<char, 128> bytes{};
};

struct NcclOptions {
  int rank = 0;
  int num_ranks = 1;
  std::string network_interface;  // Where NCCL listens, unless NCCL_SOCKET_IFNAME is set.
  std::function<NcclId(const NcclId&)> share_id;  // Returns what rank 0 passed.
};

// `backend` is a StreamOwner. All ranks call this together, each in its own process. Throws
// kUnavailable.
std::unique_ptr<Communicator> CreateNcclCommunicator(Backend& backend, const NcclOptions& options);

}  // namespace hadal
