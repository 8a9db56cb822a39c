#include "engine/ranks/followers.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "engine/ranks/follower.h"
#include "engine/ranks/rendezvous.h"

namespace hadal {
namespace {

// Enough for the server to end its open streams first.
constexpr std::chrono::seconds kLeaderExitDelay{5};

}  // namespace

Followers::Followers(EngineOptions options, const RankDevices& devices, Rank& first)
    : parallel_(options.parallel), first_(first) {
  Backend& backend = first.backend();
  std::vector<RankLink> remote = AwaitOtherNodes(parallel_);
  const bool in_process = parallel_.nnodes == 1 && dynamic_cast<StreamOwner*>(&backend) == nullptr;
  if (in_process && options.backend.device == Device::kAuto) options.backend.device = Device::kCpu;
  std::vector<RankLink> links(parallel_.ranks_per_node() - 1);
  for (int rank = 1; rank < parallel_.ranks_per_node(); ++rank) {
    RankLink far_end;
    for (int channel = 0; channel < kNumChannels; ++channel) {
      std::tie(links[rank - 1][channel], far_end[channel]) = Socket::Pair();
    }
    if (in_process) {
      threads_.emplace_back(RunFollowerThread, options, std::cref(devices), rank,
                            std::move(far_end));
    } else {
      processes_.Start(options, backend.info().name, rank, far_end);
    }
  }
  std::ranges::move(remote, std::back_inserter(links));
  links_.emplace(0, std::move(links), parallel_,
                 in_process ? std::nullopt : std::optional(kLeaderExitDelay));
  for (int group = 0; group < parallel_.dp_size; ++group) {
    moves_.emplace_back(group == 0 ? &first : nullptr);
  }
}

std::vector<WireWriter> Followers::BeginOrders(OrderKind kind) {
  std::vector<WireWriter> orders;
  orders.reserve(moves_.size());
  for (MoveRecorder& moves : moves_) orders.push_back(moves.BeginOrder(kind));
  return orders;
}

void Followers::Send(const std::vector<WireWriter>& orders) {
  for (int rank = 1; rank < parallel_.tp_size; ++rank) {
    links_->Send(rank, orders[rank / group_size()].bytes());
  }
}

void Followers::Launch(std::span<const Step> steps) {
  step_limit_.emplace(*links_, "a step", parallel_.step_limit);
  std::vector<WireWriter> orders = BeginOrders(OrderKind::kLaunch);
  for (size_t group = 0; group < steps.size(); ++group) WriteStep(steps[group], orders[group]);
  in_flight_.push_back(OutputSizes::Of(steps.front()));
  Send(orders);
}

void Followers::Resume(const SampleMasks& first, std::span<const int> num_samples,
                       const std::function<void(size_t, SampleMasks&)>& fill) {
  mask_words_.resize(first.words.size());
  std::vector<WireWriter> orders = BeginOrders(OrderKind::kResume);
  WriteMasks(first, orders.front());
  for (size_t group = 1; group < orders.size(); ++group) {
    SampleMasks masks = {.words = mask_words_,
                         .words_per_mask = first.words_per_mask,
                         .indices = std::vector<int32_t>(num_samples[group], kNoMask)};
    fill(group, masks);
    WriteMasks(masks, orders[group]);
  }
  Send(orders);
}

void Followers::AskForOutputs() { Send(BeginOrders(OrderKind::kWait)); }

// A group's ranks each sample for themselves, from the same logits. If they ever disagreed their
// caches would part, and all later text would be wrong.
void Followers::AppendOutputs(std::vector<StepOutput>& outputs) {
  WireWriter own;
  WriteSamples(outputs.front(), in_flight_.front(), own);
  in_flight_.pop_front();
  outputs_.clear();
  std::string first_of_group = own.bytes();
  for (int rank = 1; rank < parallel_.tp_size; ++rank) {
    std::string reply = links_->Receive(rank);
    StepFailure::Merge(outputs.front().failure, TakeFailure(reply));
    if (rank % group_size() == 0) {
      outputs.push_back(outputs_.emplace_back(reply).View());
      first_of_group = std::move(reply);
    } else if (!first_of_group.starts_with(reply)) {
      Fail(ErrorCode::kInternal,
           "ranks {} and {} drew different tokens; a group needs devices of one kind",
           rank - rank % group_size(), rank);
    }
  }
  for (StepOutput& output : outputs) output.failure = outputs.front().failure;
  if (in_flight_.empty()) step_limit_.reset();
}

void Followers::CountExperts(bool enabled) {
  std::vector<WireWriter> orders = BeginOrders(OrderKind::kCountExperts);
  for (WireWriter& order : orders) order.Put(enabled);
  Send(orders);
}

void Followers::ConfirmMoves() {
  Send(BeginOrders(OrderKind::kConfirm));
  for (int rank = 1; rank < parallel_.tp_size; ++rank) links_->Receive(rank);
}

void Followers::Stop() {
  step_limit_.emplace(*links_, "the last step", parallel_.step_limit);
  Send(BeginOrders(OrderKind::kStop));
  first_.backend().Synchronize();
  LeaveTogether(*links_);
}

}  // namespace hadal
