#include "engine/ranks/leader.h"

#include <algorithm>
#include <deque>
#include <iterator>
#include <thread>
#include <utility>
#include <vector>

#include "base/log.h"
#include "engine/ranks/follower.h"
#include "engine/ranks/groups.h"
#include "engine/ranks/processes.h"
#include "engine/ranks/rendezvous.h"
#include "engine/run/start_up.h"

namespace hadal {
namespace {

// Enough for the server to end its open streams first.
constexpr std::chrono::seconds kExitDelay{5};

class Leader final : public Driver {
 public:
  Leader(const EngineOptions& options, std::shared_ptr<const RankDevices> devices)
      : parallel_(options.parallel), devices_(std::move(devices)) {
    std::unique_ptr<Backend> backend = devices_->NewBackend(BackendOptionsOfRank(options, 0));
    ModelOptionsFor(options, backend->info());  // Refuses bad options before anything starts.
    StartOthers(options, *backend);
    rank_.emplace(std::move(backend), *links_);
    links_->Guard([&] { rank_->Start(options, *devices_); });
    links_->LogFailures();

    const MemoryPlan& plan = rank_->plan();
    const DraftPolicy draft_policy(StepCostOf(rank_->model(), rank_->backend().info()),
                                   options.speculative_num_steps);
    for (int i = 0; i < parallel_.dp_size; ++i) groups_.emplace_back(plan, draft_policy);
    info_ = InfoOf(rank_->backend(), rank_->model().config(), plan);
    info_.tp_size = parallel_.tp_size;
    info_.dp_size = parallel_.dp_size;
    info_.max_running_requests *= parallel_.dp_size;
    info_.num_pages *= parallel_.dp_size;
    info_.num_host_pages *= parallel_.dp_size;
    Log(LogLevel::kInfo, "{} ranks{}: context {} tokens, cache {} tokens, {} requests at once",
        parallel_.tp_size,
        parallel_.dp_size > 1 ? fmt::format(" in {} attention groups", parallel_.dp_size) : "",
        info_.context_length, info_.num_pages * kPageTokens, info_.max_running_requests);
  }

  ~Leader() override {
    try {
      links_->Guard([&] {
        Command(BeginOrders(OrderKind::kStop));
        LeaveTogether(*links_);
      });
    } catch (const Error& error) {
      Log(LogLevel::kDebug, "the ranks did not stop together: {}", error.what());
    }
  }

  const EngineInfo& info() const override { return info_; }
  bool lost_rank() const override { return links_->failed(); }

  void Add(RequestId id, Request request, Clock::time_point arrival) override {
    const int group = ChooseGroup(groups_, request.prompt, rank_->plan().limits.max_sequences);
    groups_[group].scheduler.Add(id, std::move(request), arrival);
  }

  void Cancel(RequestId id) override {
    for (AttentionGroup& group : groups_) group.scheduler.Cancel(id);
  }

  void FlushCache() override {
    for (AttentionGroup& group : groups_) group.cache.Flush();
  }

  // As Generator::Advance.
  void Advance() override {
    links_->Guard([&] {
      const bool launched = Launch();
      const size_t steps_to_leave = rank_->backend().info().asynchronous && launched ? 1 : 0;
      if (flights_.size() > steps_to_leave) Complete();
    });
  }

  bool idle() const override {
    return std::ranges::all_of(groups_, &Scheduler::idle, &AttentionGroup::scheduler);
  }

  std::vector<AddressedEvent> TakeEvents() override {
    std::vector<AddressedEvent> events;
    for (AttentionGroup& group : groups_) {
      std::ranges::move(group.scheduler.TakeEvents(), std::back_inserter(events));
    }
    return events;
  }

  EngineStats Stats() const override {
    EngineStats stats = SumOfStats(groups_);
    stats.steps = num_steps_;
    return stats;
  }

 private:
  // For each group, whether its scheduler has a part in the step.
  using Flight = std::vector<bool>;

  int group_size() const { return parallel_.tp_size / parallel_.dp_size; }

  void StartOthers(EngineOptions options, Backend& backend) {
    std::vector<RankLink> remote = AwaitOtherNodes(parallel_);
    const bool in_process =
        parallel_.nnodes == 1 && dynamic_cast<StreamOwner*>(&backend) == nullptr;
    if (in_process && options.backend.device == Device::kAuto)
      options.backend.device = Device::kCpu;
    std::vector<RankLink> links(parallel_.ranks_per_node() - 1);
    for (int rank = 1; rank < parallel_.ranks_per_node(); ++rank) {
      RankLink far_end;
      for (int channel = 0; channel < kNumChannels; ++channel) {
        std::tie(links[rank - 1][channel], far_end[channel]) = Socket::Pair();
      }
      if (in_process) {
        threads_.emplace_back(RunFollowerThread, options, std::cref(*devices_), rank,
                              std::move(far_end));
      } else {
        processes_.Start(options, backend.info().name, rank, far_end);
      }
    }
    std::ranges::move(remote, std::back_inserter(links));
    links_.emplace(0, std::move(links), parallel_,
                   in_process ? std::nullopt : std::optional(kExitDelay));
  }

  std::vector<WireWriter> BeginOrders(OrderKind kind) {
    std::vector<WireWriter> orders;
    orders.reserve(groups_.size());
    for (AttentionGroup& group : groups_) orders.push_back(group.moves.BeginOrder(kind));
    return orders;
  }

  // Gives each rank its group's order, and returns this rank's reply. The others come first, since
  // obeying may wait for them.
  std::optional<std::string> Command(const std::vector<WireWriter>& orders) {
    for (int rank = 1; rank < parallel_.tp_size; ++rank) {
      links_->Send(rank, orders[rank / group_size()].bytes());
    }
    return rank_->Obey(orders.front().bytes());
  }

  bool Launch() {
    std::vector<Step> steps = ScheduleTogether(groups_);
    Flight flight;
    for (const Step& step : steps) flight.push_back(!step.empty());
    if (std::ranges::count(flight, true) == 0) return false;
    AlignSteps(steps);
    std::vector<WireWriter> orders = BeginOrders(OrderKind::kLaunch);
    std::vector<int> num_samples;
    for (size_t i = 0; i < steps.size(); ++i) {
      WriteStep(steps[i], orders[i]);
      num_samples.push_back(OutputSizes::Of(steps[i]).num_samples);
    }
    Command(orders);
    if (steps.front().constrained) {
      if (!flights_.empty()) Complete();
      Resume(num_samples);
    }
    for (size_t i = 0; i < groups_.size(); ++i) {
      if (flight[i]) groups_[i].scheduler.Launched();
    }
    flights_.push_back(std::move(flight));
    return true;
  }

  void Resume(const std::vector<int>& num_samples) {
    const int words_per_mask = CeilDiv(info_.vocab_size, kTokensPerMaskWord);
    mask_words_.resize(rank_->plan().limits.max_decode_rows * words_per_mask);
    std::vector<WireWriter> orders = BeginOrders(OrderKind::kResume);
    for (size_t i = 0; i < groups_.size(); ++i) {
      SampleMasks masks = {.words = mask_words_,
                           .words_per_mask = words_per_mask,
                           .indices = std::vector<int32_t>(num_samples[i], kNoMask)};
      if (num_samples[i] > 0) groups_[i].scheduler.MaskSamples(masks);
      WriteMasks(masks, orders[i]);
    }
    Command(orders);
  }

  // A group's ranks each sample for themselves, from the same logits. If they ever disagreed their
  // caches would part, and all later text would be wrong.
  void Complete() {
    std::vector<std::string> replies = {*Command(BeginOrders(OrderKind::kWait))};
    for (int rank = 1; rank < parallel_.tp_size; ++rank) {
      std::string reply = links_->Receive(rank);
      if (rank % group_size() == 0) {
        replies.push_back(std::move(reply));
      } else if (!replies.back().starts_with(reply)) {
        Fail(ErrorCode::kInternal,
             "ranks {} and {} drew different tokens; a group needs devices of one kind",
             rank - rank % group_size(), rank);
      }
    }
    for (size_t i = 0; i < groups_.size(); ++i) {
      if (flights_.front()[i]) groups_[i].scheduler.Complete(ReceivedOutput(replies[i]).View());
    }
    flights_.pop_front();
    ++num_steps_;
  }

  ParallelOptions parallel_;
  std::shared_ptr<const RankDevices> devices_;
  // These two wait for the other ranks, which end when the links close.
  std::vector<std::jthread> threads_;
  RankProcesses processes_;
  std::optional<RankLinks> links_;
  std::optional<Rank> rank_;
  EngineInfo info_;
  std::deque<AttentionGroup> groups_;
  std::deque<Flight> flights_;
  std::vector<uint32_t> mask_words_;
  int64_t num_steps_ = 0;
};

}  // namespace

std::unique_ptr<Driver> StartLeader(const EngineOptions& options,
                                    std::shared_ptr<const RankDevices> devices) {
  return std::make_unique<Leader>(options, std::move(devices));
}

}  // namespace hadal
