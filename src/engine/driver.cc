#include "engine/driver.h"

#include <algorithm>
#include <iterator>
#include <thread>
#include <utility>

#include "base/log.h"
#include "engine/ranks/followers.h"
#include "engine/ranks/peers.h"
#include "engine/ranks/rank_staging.h"
#include "engine/run/start_up.h"
#include "engine/transfer/page_traffic.h"

namespace hadal {

template <typename Action>
void Driver::Guarded(const Action& action) {
  followers_ != nullptr ? followers_->links().Guard(action) : action();
}

Driver::Driver(const EngineOptions& options, std::shared_ptr<const RankDevices> devices)
    : devices_(std::move(devices)) {
  const ParallelOptions& parallel = options.parallel;
  rank_.emplace(devices_->NewBackend(BackendOptionsOfRank(options, 0)));
  const auto open_traffic = [&, opened = std::chrono::system_clock::now()] {
    if (!options.transfer.any()) return;
    traffic_ = std::make_unique<PageTraffic>(options, rank_->model(), rank_->plan(), opened);
  };
  if (parallel.tp_size == 1) {
    rank_->Start(options, nullptr, open_traffic);
  } else {
    ModelOptionsFor(options, rank_->backend().info());  // Refuses bad options before others start.
    followers_ = std::make_unique<Followers>(options, *devices_, *rank_);
    Guarded([&] {
      LinkedPeers peers(followers_->links(), *devices_);
      rank_->Start(options, &peers, open_traffic);
    });
    followers_->links().LogFailures();
  }

  const DraftPolicy draft_policy(StepCostOf(rank_->model(), rank_->backend().info()),
                                 FixedDepth(options, rank_->plan().limits));
  const MemoryPlan& plan = rank_->plan();
  if (traffic_ != nullptr) {
    staging_ = std::make_unique<RankStaging>(*rank_,
                                             followers_ != nullptr
                                                 ? followers_->links().Sockets(kBufferChannel)
                                                 : std::vector<const Socket*>(),
                                             parallel.dp_size);
    dock_ = std::make_unique<Dock>(plan.buffers, *staging_);
  }
  for (int group = 0; group < parallel.dp_size; ++group) {
    groups_.emplace_back(plan.cache, followers_ != nullptr ? followers_->mover(group) : *rank_,
                         plan.limits, draft_policy, dock_.get(), group);
  }
  prompts_wait_ = plan.economy.stores_experts && rank_->backend().info().asynchronous;
  info_ = InfoOf(options, rank_->backend(), rank_->model().config(), plan);
  if (traffic_ != nullptr) traffic_->Announce(info_);
}

Driver::~Driver() {
  // Its threads use the other ranks, and stop waiting for a buffer once their loads are cancelled.
  groups_.clear();
  traffic_.reset();
  if (followers_ == nullptr) return;
  try {
    Guarded([&] { followers_->Stop(); });
  } catch (const Error& error) {
    Log(LogLevel::kDebug, "the ranks did not stop together: {}", error.what());
  }
}

bool Driver::lost_rank() const { return followers_ != nullptr && followers_->links().failed(); }

PageRoutes Driver::RoutesFor(const Request& request) const {
  return traffic_ != nullptr ? traffic_->RoutesFor(request) : PageRoutes();
}

void Driver::Add(RequestId id, Request request, PageRoutes routes, Clock::time_point arrival) {
  const int group = ChooseGroup(groups_, request, rank_->plan().limits.max_sequences);
  groups_[group].scheduler.Add(id, std::move(request), std::move(routes), arrival);
}

void Driver::Add(RequestId id, Request request) {
  PageRoutes routes = RoutesFor(request);
  Add(id, std::move(request), std::move(routes), Clock::now());
}

void Driver::Cancel(RequestId id) {
  for (AttentionGroup& group : groups_) group.scheduler.Cancel(id);
}

bool Driver::idle() const {
  return std::ranges::all_of(groups_, &Scheduler::idle, &AttentionGroup::scheduler) &&
         (dock_ == nullptr || dock_->idle());
}

std::vector<AddressedEvent> Driver::TakeEvents() {
  std::vector<AddressedEvent> events;
  for (AttentionGroup& group : groups_) {
    std::ranges::move(group.scheduler.TakeEvents(), std::back_inserter(events));
  }
  return events;
}

EngineStats Driver::Stats() const {
  EngineStats stats = SumOfStats(groups_);
  stats.steps = totals_.steps;
  stats.prefill_seconds = totals_.prefill_seconds;
  stats.decode_seconds = totals_.decode_seconds;
  stats.experts = rank_->expert_stats();
  if (traffic_ != nullptr) {
    stats.lent_buffers = dock_->num_lent();
    stats.transfers = traffic_->Stats();
  }
  return stats;
}

void Driver::Audit() const {
  for (const AttentionGroup& group : groups_) group.scheduler.Audit();
}

void Driver::FlushCache() {
  for (AttentionGroup& group : groups_) group.scheduler.FlushCache();
}

void Driver::CountExperts(bool enabled) {
  Guarded([&] {
    if (followers_ != nullptr) followers_->CountExperts(enabled);
    rank_->CountExperts(enabled);
  });
}

// Whatever arrives during a long step should have the next one. And tokens that are nearly ready
// should not wait for a launch that takes long.
bool Driver::MustCompleteFirst() const {
  constexpr int kTokensOfLongStep = 1024;
  if (flights_.empty()) return false;
  return flights_.back().prefill_tokens >= kTokensOfLongStep ||
         (prompts_wait_ &&
          std::ranges::any_of(groups_, &Scheduler::HasPrompts, &AttentionGroup::scheduler));
}

void Driver::Advance() {
  // While requests wait for masks or pages, or pages for those who take them.
  constexpr std::chrono::microseconds kNap{500};
  Guarded([&] {
    if (dock_ != nullptr) {
      for (AttentionGroup& group : groups_) group.scheduler.MovePages();
    }
    const bool moved = Settle();
    const bool launched = !MustCompleteFirst() && Launch();
    if (!launched && !moved && flights_.empty() && !idle()) std::this_thread::sleep_for(kNap);
    const int steps_to_leave = rank_->backend().info().asynchronous && launched ? 1 : 0;
    if (steps_in_flight() > steps_to_leave) Complete();
  });
}

bool Driver::Settle() {
  return dock_ != nullptr && dock_->Settle([&] {
    if (followers_ != nullptr) followers_->ConfirmMoves();
  });
}

void Driver::FinishWrites() {
  constexpr std::chrono::seconds kPatience{4};
  if (info_.disk_cache_bytes == 0) return;
  for (const auto deadline = Clock::now() + kPatience; !idle() && Clock::now() < deadline;)
    Advance();
}

// Here and below the others are told first, since this rank may have to wait for them.
bool Driver::Launch() {
  for (AttentionGroup& group : groups_)
    group.scheduler.draft_policy().SetMissBytes(rank_->MissBytesPerRow());
  std::vector<Step> steps = ScheduleTogether(groups_);
  Flight flight = {.launched = Clock::now()};
  for (const Step& step : steps) {
    flight.parts.push_back(!step.empty());
    flight.prefill_tokens += step.num_prefill_tokens();
  }
  if (std::ranges::count(flight.parts, true) == 0) return false;
  AlignSteps(steps);
  if (followers_ != nullptr) followers_->Launch(steps);
  rank_->Launch(steps.front());
  if (steps.front().constrained) Resume(steps);
  if (dock_ != nullptr) dock_->StepLaunched();
  for (size_t i = 0; i < groups_.size(); ++i) {
    if (flight.parts[i]) groups_[i].scheduler.Launched();
  }
  flights_.push_back(std::move(flight));
  return true;
}

// The masks follow from the previous step's tokens. Meanwhile the device runs the model.
void Driver::Resume(const std::vector<Step>& steps) {
  std::vector<int> num_samples(steps.size());
  std::ranges::transform(steps, num_samples.begin(),
                         [](const Step& step) { return OutputSizes::Of(step).num_samples; });
  if (!flights_.empty()) Complete();
  const auto fill = [&](size_t group, SampleMasks& masks) {
    if (num_samples[group] > 0) groups_[group].scheduler.MaskSamples(masks);
  };
  SampleMasks own = rank_->BlankMasks();
  fill(0, own);
  if (followers_ != nullptr) followers_->Resume(own, num_samples, fill);
  rank_->Resume(own);
}

void Driver::Complete() {
  if (followers_ != nullptr) followers_->AskForOutputs();
  std::vector<StepOutput> outputs = {rank_->Wait()};
  if (followers_ != nullptr) followers_->AppendOutputs(outputs);
  const Flight& flight = flights_.front();
  const Clock::time_point began =
      std::max(flight.launched, std::exchange(completed_, Clock::now()));
  const double seconds = std::chrono::duration<double>(completed_ - began).count();
  (flight.prefill_tokens > 0 ? totals_.prefill_seconds : totals_.decode_seconds) += seconds;
  ++totals_.steps;
  for (size_t i = 0; i < groups_.size(); ++i) {
    outputs[i].seconds = seconds;
    if (flight.parts[i]) groups_[i].scheduler.Complete(outputs[i]);
  }
  if (dock_ != nullptr) {
    dock_->StepCompleted();
    if (flight.prefill_tokens > 0) traffic_->ObservePrefill(flight.prefill_tokens, seconds);
  }
  flights_.pop_front();
}

}  // namespace hadal
