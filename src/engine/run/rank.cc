#include "engine/run/rank.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <utility>

#include "base/log.h"
#include "base/machine.h"
#include "engine/run/start_up.h"

namespace hadal {

namespace {

// Made-up routing must neither teach a later run nor learn from an earlier one.
std::filesystem::path ProfileOf(const EngineOptions& options, const Sharding& sharding,
                                const std::filesystem::path& folder) {
  if (options.load_format == LoadFormat::kDummy) return {};
  uint64_t hash = 0;
  for (const char letter : std::filesystem::weakly_canonical(options.model_path).string())
    hash = MixBits(hash + letter);
  return folder / "placement" /
         fmt::format("{:016x}-{}-of-{}", hash, sharding.rank, sharding.tp_size);
}

// Of the machine. A quarter is left for the prefix cache and for requests.
int64_t SpareHostBytes(const EngineOptions& options, const BackendInfo& backend,
                       const MemoryPlan& plan) {
  if (plan.tiers.UsesDisk()) return 0;
  const int64_t used = backend.shares_host_memory ? plan.TotalBytes() : plan.host_weight_bytes;
  return (plan.host_free_bytes - used) / 4 * 3 * options.parallel.ranks_per_node();
}

}  // namespace

Rank::Rank(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

// Queued work refers to the memory that is about to be freed.
Rank::~Rank() {
  try {
    backend_->Synchronize();
  } catch (const Error& error) {
    Log(LogLevel::kWarning, "the device did not finish its work: {}", error.what());
  }
}

void Rank::Start(const EngineOptions& options, Peers* peers,
                 const std::function<void()>& on_planned) {
  Plan(options, peers);
  if (on_planned) on_planned();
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
    std::array negated = {-plan_.economy.level, plan_.economy.stores_experts ? -1 : 0};
    peers->AgreeOnLeast(std::array{&negated[1]});
    if (negated[1] < 0 && !plan_.economy.stores_experts) {
      plan_ = PlanMemory(options, *backend_, *model_,
                         {.level = Economy::kFirstLevel, .stores_experts = true});
      negated[0] = -plan_.economy.level;
    }
    peers->AgreeOnLeast(std::array{&negated[0]});
    if (const Economy agreed = {-negated[0], negated[1] < 0}; agreed != plan_.economy) {
      plan_ = PlanMemory(options, *backend_, *model_, agreed);
    }
    // Each rank has planned for itself, and less of anything still fits.
    peers->AgreeOnLeast(std::array{&plan_.limits.context_length, &plan_.limits.max_sequences,
                                   &plan_.limits.max_decode_rows, &plan_.cache.num_pages,
                                   &plan_.cache.num_host_pages, &plan_.cache.num_snapshots});
    plan_.page_bytes = (plan_.cache.num_pages + kReservedPages) * plan_.layout.PageBytes();
  }
  RankShare share = {backend_->info().page_order};
  for (const PoolPlan& pool : model_->plan().pools) share.parts.push_back(pool.part);
  shares_ = peers != nullptr ? peers->GatherShares(share) : std::vector{share};
  if (model_options.sharding.rank == 0) LogPlan(options, *model_, plan_);
}

void Rank::Load(const EngineOptions& options, Peers* peers) {
  using std::chrono::steady_clock;
  static constexpr std::chrono::seconds kLogInterval{5};
  const bool stores = plan_.economy.stores_experts;
  if (stores && backend_->info().asynchronous)
    read_bytes_per_second_ = backend_->MeasureReadBandwidth();
  cache_.emplace(*backend_, plan_.layout, plan_.cache.num_pages + kReservedPages,
                 plan_.limits.max_sequences + 1);
  cache_->AllocateBuffers(plan_.buffers.num_buffers(), plan_.buffers.bytes);
  runner_.emplace(*backend_, *model_, plan_.limits,
                  StepRunner::Options{
                      .max_graph_sequences = MaxGraphSequences(options, backend_->info(), plan_),
                      .simulated_chance = SimulatedChance(options, plan_.limits)});
  backend_->ReserveScratch(plan_.scratch_bytes);
  const bool reports = peers == nullptr || peers->rank() == 0;
  steady_clock::time_point logged = steady_clock::now();
  const int64_t dense_bytes = model_->plan().weight_bytes + model_->plan().host_weight_bytes;
  const int64_t total_bytes = dense_bytes + plan_.tiers.ExpertBytes() - plan_.tiers.DiskBytes();
  const auto progress = [&](int64_t loaded_bytes) {
    if (peers != nullptr) peers->CheckAlive();
    if (!reports) return;
    loaded_bytes = std::min(loaded_bytes, total_bytes);  // Loans hold some of the disk's share.
    if (options.on_load_progress) options.on_load_progress(loaded_bytes, total_bytes);
    if (steady_clock::now() - logged < kLogInterval) return;
    logged = steady_clock::now();
    Log(LogLevel::kInfo, "loaded {} of {}", FormatBytes(loaded_bytes), FormatBytes(total_bytes));
  };
  model_->Load([&](int64_t loaded_bytes, int64_t) { progress(loaded_bytes); });
  if (stores) {
    OpenStore(options, [&](int64_t loaded_bytes) { progress(dense_bytes + loaded_bytes); });
    if (reports) Log(LogLevel::kInfo, "experts: {}", model_->store()->Describe());
  }
  if (model_->plan().disk_table_bytes > 0) {
    const std::string places =
        model_->PlaceTables({.spare_bytes = SpareHostBytes(options, backend_->info(), plan_),
                             .folder = options.cache_folder.value_or(CacheFolder()),
                             .stand_in_bytes = options.dummy_table_bytes});
    if (reports) Log(LogLevel::kInfo, "Engram tables: {}", places);
  }
  model_->BindCache(cache_->pools(), cache_->rings());
  backend_->Synchronize();
}

void Rank::OpenStore(const EngineOptions& options, std::function<void(int64_t)> progress) {
  const std::filesystem::path folder = options.cache_folder.value_or(CacheFolder());
  const int ranks = options.parallel.ranks_per_node();
  if (plan_.lends) loans_.emplace(*backend_, *model_, plan_, *cache_);
  // Each rank leaves a core to the thread that feeds its device.
  const int threads = options.backend.num_threads > 0 ? options.backend.num_threads
                                                      : std::max(UsableCores() / ranks - 1, 1);
  model_->OpenStore({.tiers = plan_.tiers,
                     .placement = options.placement,
                     .num_threads = threads,
                     .shares_machine = ranks > 1,
                     .loans = loans_ ? loans_->Ranges() : std::vector<std::span<std::byte>>(),
                     .profile = ProfileOf(options, model_->options().sharding, folder),
                     .on_progress = std::move(progress)},
                    folder);
}

void Rank::Launch(const Step& step) {
  if (loans_) loans_->UseFor(*model_->store(), step);
  runner_->Launch(step);
  ++num_launched_;
}

StepOutput Rank::Wait() {
  StepOutput output = runner_->Wait();
  ++num_waited_;
  ExpertStore* store = model_->store();
  if (auto failure = store != nullptr ? store->TakeFailure(num_waited_) : std::nullopt) {
    output.failure = {std::move(failure->message)};
    // Several groups pool their rows.
    if (model_->options().sharding.dp_size == 1) output.failure->rows = std::move(failure->rows);
  }
  // A table does not know whose row it failed to read, nor in which of the steps in flight.
  if (std::optional<std::string> failure = model_->TakeReadFailure()) {
    LogLine(LogLevel::kError, *failure);
    table_failure_ = std::move(*failure);
    steps_to_fail_ = num_launched_ - num_waited_ + 1;
  }
  if (steps_to_fail_ > 0) {
    --steps_to_fail_;
    output.failure = {table_failure_};
  }
  return output;
}

ExpertStats Rank::expert_stats() const {
  return model_->store() != nullptr ? model_->store()->Stats() : ExpertStats();
}

int64_t Rank::BytesFromDisk() const {
  return model_->TableBytesRead() +
         (model_->store() != nullptr ? model_->store()->BytesFromDisk() : 0);
}

double Rank::MissBytesPerRow() const {
  return model_->store() != nullptr
             ? model_->store()->MissSecondsPerToken() * read_bytes_per_second_
             : 0;
}

void Rank::CountExperts(bool enabled) {
  model_->CountExperts(enabled);
  runner_->DropGraphs();
}

bool Rank::SpillPage(int32_t page, int32_t host_page) { return cache_->SpillPage(page, host_page); }

void Rank::RestorePage(int32_t host_page, int32_t page) {
  if (loans_) loans_->UsePage(*model_->store(), page);
  cache_->RestorePage(host_page, page);
}

bool Rank::SaveSnapshot(int slot, int length, int32_t snapshot) {
  return cache_->SaveSnapshot(slot, length, snapshot);
}

void Rank::RestoreSnapshot(int32_t snapshot, int length, int slot) {
  if (loans_) loans_->UseSlot(*model_->store(), slot);
  cache_->RestoreSnapshot(snapshot, length, slot);
}

void Rank::ExportPages(std::span<const int32_t> pages, int buffer) {
  cache_->ExportPages(pages, buffer);
}

void Rank::ExportSnapshot(int32_t snapshot, int buffer) {
  cache_->ExportSnapshot(snapshot, buffer);
}

void Rank::ImportPages(int buffer, std::span<const int32_t> pages) {
  if (loans_) loans_->UsePage(*model_->store(), std::ranges::max(pages));
  cache_->ImportPages(buffer, pages);
}

void Rank::ImportSnapshot(int buffer, int length, int slot) {
  if (loans_) loans_->UseSlot(*model_->store(), slot);
  cache_->ImportSnapshot(buffer, length, slot);
}

void Rank::AwaitBuffer(int buffer) { cache_->AwaitBuffer(buffer); }

}  // namespace hadal
