// Makes a rank's back end and communicator. Any thread may use it.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/communicator.h"
#include "engine/options.h"

namespace hadal {

class RankLinks;

class RankDevices {
 public:
  virtual ~RankDevices() = default;
  virtual std::unique_ptr<Backend> NewBackend(const BackendOptions& options) const;
  // NCCL for a GPU, and the links' own sockets for the CPU.
  virtual std::unique_ptr<Communicator> NewCommunicator(Backend& backend,
                                                        const RankLinks& links) const;
};

// The back end's options for one of this machine's ranks.
BackendOptions BackendOptionsOfRank(const EngineOptions& options, int local_rank);

}  // namespace hadal
