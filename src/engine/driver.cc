#include "engine/driver.h"

#include <algorithm>
#include <iterator>
#include <thread>
#include <utility>

#include "base/log.h"
#include "engine/ranks/followers.h"
#include "engine/ranks/peers.h"
#include "engine/run/start_up.h"

namespace hadal {

template <typename Action>
void Driver::Guarded(const Action& action) {
  followers_ != nullptr ? followers_->links().Guard(action) : action();
}

Driver::Driver(const EngineOptions& options, std::shared_ptr<const RankDevices> devices)
    : devices_(std::move(devices)) {
  const ParallelOptions& parallel = options.parallel;
  rank_.emplace(devices_->NewBackend(BackendOptionsOfRank(options, 0)));
  if (parallel.tp_size == 1) {
    rank_->Start(options);
  } else {
    ModelOptionsFor(options, rank_->backend().info());  // Refuses bad options before others start.
    followers_ = std::make_unique<Followers>(options, *devices_, *rank_);
    Guarded([&] {
      LinkedPeers peers(followers_->links(), *devices_);
      rank_->Start(options, &peers);
    });
    followers_->links().LogFailures();
  }

  const DraftPolicy draft_policy(StepCostOf(rank_->model(), rank_->backend().info()),
                                 FixedDepth(options, rank_->plan().limits));
  const MemoryPlan& plan = rank_->plan();
  for (int group = 0; group < parallel.dp_size; ++group) {
    groups_.emplace_back(plan.cache, followers_ != nullptr ? followers_->mover(group) : *rank_,
                         plan.limits, draft_policy);
  }
  prompts_wait_ = plan.economy.stores_experts && rank_->backend().info().asynchronous;
  info_ = InfoOf(options, rank_->backend(), rank_->model().config(), plan);
}

Driver::~Driver() {
  if (followers_ == nullptr) return;
  try {
    Guarded([&] { followers_->Stop(); });
  } catch (const Error& error) {
    Log(LogLevel::kDebug, "the ranks did not stop together: {}", error.what());
  }
}

bool Driver::lost_rank() const { return followers_ != nullptr && followers_->links().failed(); }

void Driver::Add(RequestId id, Request request, Clock::time_point arrival) {
  const int group = ChooseGroup(groups_, request.prompt, rank_->plan().limits.max_sequences);
  groups_[group].scheduler.Add(id, std::move(request), arrival);
}

void Driver::Cancel(RequestId id) {
  for (AttentionGroup& group : groups_) group.scheduler.Cancel(id);
}

bool Driver::idle() const {
  return std::ranges::all_of(groups_, &Scheduler::idle, &AttentionGroup::scheduler);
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
  constexpr std::chrono::microseconds kNapForMasks{500};
  Guarded([&] {
    const bool launched = !MustCompleteFirst() && Launch();
    if (!launched && flights_.empty() && !idle()) std::this_thread::sleep_for(kNapForMasks);
    const int steps_to_leave = rank_->backend().info().asynchronous && launched ? 1 : 0;
    if (steps_in_flight() > steps_to_leave) Complete();
  });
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
  flights_.pop_front();
}

}  // namespace hadal
