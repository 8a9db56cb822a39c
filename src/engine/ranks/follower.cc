#include "engine/ranks/follower.h"

#include <cstdlib>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "base/log.h"
#include "engine/ranks/orders.h"
#include "engine/ranks/peers.h"
#include "engine/ranks/processes.h"
#include "engine/ranks/rank_staging.h"
#include "engine/ranks/rendezvous.h"

namespace hadal {
namespace {

constexpr std::chrono::seconds kExitDelay{1};

std::vector<RankLink> Only(RankLink link) {
  std::vector<RankLink> links;
  links.push_back(std::move(link));
  return links;
}

// Returns after kStop, when the device has finished. Only the first rank of a group reports all of
// a step's output.
void ObeyOrders(Rank& rank, const RankLinks& links, bool leads_group) {
  const BufferServer buffers(*links.Sockets(kBufferChannel).front(), rank.cache());
  StepReader steps;
  std::deque<OutputSizes> in_flight;
  for (;;) {
    const std::string order = links.Receive(0);
    WireReader reader(order);
    const auto kind = reader.Next<OrderKind>();
    MoveRecorder::Replay(reader, rank);
    switch (kind) {
      case OrderKind::kLaunch: {
        const Step step = steps.Read(reader);
        in_flight.push_back(OutputSizes::Of(step));
        rank.Launch(step);
        break;
      }
      case OrderKind::kResume: {
        SampleMasks masks = rank.BlankMasks();
        ReadMasks(reader, masks);
        rank.Resume(masks);
        break;
      }
      case OrderKind::kWait: {
        const StepOutput output = rank.Wait();
        WireWriter reply;
        WriteFailure(output.failure, reply);
        if (leads_group) {
          WriteOutput(output, in_flight.front(), rank.plan().limits.max_sequences + 1, reply);
        } else {
          WriteSamples(output, in_flight.front(), reply);
        }
        in_flight.pop_front();
        links.Send(0, reply.bytes());
        break;
      }
      case OrderKind::kCountExperts:
        rank.CountExperts(reader.Next<bool>());
        break;
      case OrderKind::kConfirm:
        links.Send(0, "");
        break;
      case OrderKind::kStop:
        return rank.backend().Synchronize();
    }
  }
}

// Makes the back end unless it is given one.
void Follow(const EngineOptions& options, const RankDevices& devices, RankLinks& links,
            std::unique_ptr<Backend> backend = nullptr) {
  const int local_rank = links.rank() % options.parallel.ranks_per_node();
  std::optional<Rank> rank;
  links.Guard([&] {
    if (backend == nullptr) backend = devices.NewBackend(BackendOptionsOfRank(options, local_rank));
    rank.emplace(std::move(backend));
    LinkedPeers peers(links, devices);
    rank->Start(options, &peers);
    if (local_rank == 0) Log(LogLevel::kInfo, "ready; the first machine takes the requests");
    const int group_size = options.parallel.tp_size / options.parallel.dp_size;
    ObeyOrders(*rank, links, links.rank() % group_size == 0);
    LeaveTogether(links);
  });
}

}  // namespace

void RunFollowerProcess(const EngineOptions& options) {
  const ParallelOptions& parallel = options.parallel;
  const int rank = parallel.node_rank * parallel.ranks_per_node() + parallel.local_rank;
  const RankDevices devices;
  if (parallel.local_rank > 0) {
    RankLinks links(rank, Only(AdoptParentsLink()), parallel, kExitDelay);
    try {
      return Follow(options, devices, links);
    } catch (const Error&) {
      std::_Exit(EXIT_FAILURE);  // Its parent hears of the failure too, and logs it.
    }
  }

  std::unique_ptr<Backend> backend = devices.NewBackend(BackendOptionsOfRank(options, 0));
  RankProcesses processes;
  std::vector<RankLink> node = JoinFirstNode(parallel);
  for (int local_rank = 1; local_rank < std::ssize(node); ++local_rank) {
    processes.Start(options, backend->info().name, local_rank, node[local_rank]);
  }
  node.resize(1);
  RankLinks links(rank, std::move(node), parallel, kExitDelay);
  Follow(options, devices, links, std::move(backend));
}

void RunFollowerThread(const EngineOptions& options, const RankDevices& devices, int rank,
                       RankLink link) {
  try {
    RankLinks links(rank, Only(std::move(link)), options.parallel, std::nullopt);
    Follow(options, devices, links);
  } catch (const std::exception& error) {
    Log(LogLevel::kDebug, "rank {} ends: {}", rank, error.what());
  }
}

// After the first meeting every device is idle. After the second, nobody watches a link, so any may
// close.
void LeaveTogether(RankLinks& links) {
  links.Share();
  links.StopWatching();
  links.Share();
}

}  // namespace hadal
