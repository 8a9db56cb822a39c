#include "engine/run/rank.h"

#include <array>
#include <chrono>
#include <utility>

#include "base/log.h"
#include "engine/run/start_up.h"

namespace hadal {

Rank::Rank(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

// Queued work refers to the memory that is about to be freed.
Rank::~Rank() {
  try {
    backend_->Synchronize();
  } catch (const Error& error) {
    Log(LogLevel::kWarning, "the device did not finish its work: {}", error.what());
  }
}

void Rank::Start(const EngineOptions& options, Peers* peers) {
  Plan(options, peers);
  Load(options, peers);
  if (peers != nullptr) peers->AwaitAll();
}

void Rank::Plan(const EngineOptions& options, Peers* peers) {
  ModelOptions model_options = ModelOptionsFor(options, backend_->info());
  if (peers != nullptr) {
    communicator_ = peers->Connect(options, *backend_);
    model_options.sharding.rank = peers->rank();
    model_options.communicator = communicator_.get();
  }
  model_.emplace(*backend_, model_options);
  if (peers != nullptr) peers->RequireSameModel(*model_);
  plan_ = PlanMemory(options, *backend_, *model_);
  if (peers != nullptr) {
    // Each rank has planned for itself, and less of anything still fits.
    peers->AgreeOnLeast(std::array{&plan_.limits.context_length, &plan_.limits.max_sequences,
                                   &plan_.limits.max_decode_rows, &plan_.cache.num_pages,
                                   &plan_.cache.num_host_pages, &plan_.cache.num_snapshots});
    plan_.page_bytes = (plan_.cache.num_pages + kReservedPages) * plan_.layout.PageBytes();
  }
  if (model_options.sharding.rank == 0) LogPlan(options, *model_, plan_);
}

void Rank::Load(const EngineOptions& options, Peers* peers) {
  using std::chrono::steady_clock;
  static constexpr std::chrono::seconds kLogInterval{5};
  cache_.emplace(*backend_, plan_.layout, plan_.cache.num_pages + kReservedPages,
                 plan_.limits.max_sequences + 1);
  runner_.emplace(*backend_, *model_, plan_.limits,
                  MaxGraphSequences(options, backend_->info(), plan_.limits));
  backend_->ReserveScratch(plan_.scratch_bytes);
  const bool reports = peers == nullptr || peers->rank() == 0;
  steady_clock::time_point logged = steady_clock::now();
  model_->Load([&](int64_t loaded_bytes, int64_t total_bytes) {
    if (peers != nullptr) peers->CheckAlive();
    if (!reports) return;
    if (options.on_load_progress) options.on_load_progress(loaded_bytes, total_bytes);
    if (steady_clock::now() - logged < kLogInterval) return;
    logged = steady_clock::now();
    Log(LogLevel::kInfo, "loaded {} of {}", FormatBytes(loaded_bytes), FormatBytes(total_bytes));
  });
  if (const ExpertPlacement* placement = model_->placement(); placement != nullptr && reports) {
    Log(LogLevel::kInfo, "host experts: {}", placement->Describe());
  }
  model_->BindCache(cache_->pools(), cache_->rings());
  backend_->Synchronize();
}

void Rank::Launch(const Step& step) {
  if (ExpertPlacement* placement = model_->placement()) placement->Rebalance();
  runner_->Launch(step);
}

void Rank::CountExperts(bool enabled) {
  model_->CountExperts(enabled);
  runner_->DropGraphs();
}

bool Rank::SpillPage(int32_t page, int32_t host_page) { return cache_->SpillPage(page, host_page); }

void Rank::RestorePage(int32_t host_page, int32_t page) { cache_->RestorePage(host_page, page); }

bool Rank::SaveSnapshot(int slot, int length, int32_t snapshot) {
  return cache_->SaveSnapshot(slot, length, snapshot);
}

void Rank::RestoreSnapshot(int32_t snapshot, int length, int slot) {
  cache_->RestoreSnapshot(snapshot, length, slot);
}

}  // namespace hadal
