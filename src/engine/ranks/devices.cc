#include "engine/ranks/devices.h"

#include <algorithm>

#include "backend/create.h"
#include "backend/host/socket_communicator.h"
#include "backend/nccl_communicator.h"
#include "base/machine.h"
#include "engine/ranks/links.h"
#include "engine/ranks/wire.h"

namespace hadal {

std::unique_ptr<Backend> RankDevices::NewBackend(const BackendOptions& options) const {
  return CreateBackend(options);
}

std::unique_ptr<Communicator> RankDevices::NewCommunicator(Backend& backend,
                                                           const RankLinks& links) const {
  const std::vector<const Socket*> sockets = links.Sockets(kDataChannel);
  if (dynamic_cast<StreamOwner*>(&backend) == nullptr) {
    return CreateSocketCommunicator(links.rank(), links.num_ranks(), sockets);
  }
  // The first machine's ranks take the interface on which rank 0 met the last one.
  const std::string own = sockets.back()->LocalInterface();
  const std::string first = links.Share(own.empty() ? "lo" : own).front();
  const auto share_id = [&](const NcclId& id) {
    WireWriter writer;
    writer.Put(id);
    return WireReader(links.Share(writer.bytes()).front()).Next<NcclId>();
  };
  return CreateNcclCommunicator(backend, {.rank = links.rank(),
                                          .num_ranks = links.num_ranks(),
                                          .network_interface = own.empty() ? first : own,
                                          .share_id = share_id});
}

BackendOptions BackendOptionsOfRank(const EngineOptions& options, int local_rank) {
  BackendOptions backend = options.backend;
  backend.gpu_index = local_rank;
  if (backend.num_threads == 0 && options.parallel.ranks_per_node() > 1) {
    backend.num_threads = std::max(UsableCores() / options.parallel.ranks_per_node(), 1);
  }
  return backend;
}

}  // namespace hadal
