#include "engine/run/memory_plan.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "engine/run/step_buffers.h"
#include "engine/run/step_program.h"

namespace hadal {
namespace {

constexpr int64_t kMib = int64_t{1} << 20;
constexpr int64_t kGib = int64_t{1} << 30;

// Less than the first is no fit, unless it was asked for. Steps shrink to reach the second.
constexpr int kLeastContext = 1 << 14;
constexpr int kGoodContext = 1 << 17;
// With a store each byte costs speed, so the defaults plan for no more than this, and leave less of
// the device unused.
constexpr int kContextWithStore = 1 << 18;
constexpr int64_t kUnusedWithStore = kGib;
constexpr int64_t kStagingBytes = 640 * kMib;  // What the link brings during a chunk's attention.
constexpr int64_t kLeastCacheBytes = 256 * kMib;

int WantedContext(const EngineOptions& options, const ModelConfig& config) {
  const int longest = config.max_position_embeddings;
  const int context = options.context_length.value_or(longest);
  if (context > longest) {
    Fail(ErrorCode::kInvalidArgument, "--context-length is {}, but this model's context is {}",
         context, longest);
  }
  if (context <= options.max_total_tokens.value_or(context)) return context;
  if (options.context_length) {
    Log(LogLevel::kWarning, "--max-total-tokens cuts the context length from {} to {}", context,
        *options.max_total_tokens);
  }
  return static_cast<int>(*options.max_total_tokens);
}

CacheLayout LayoutOf(const ModelPlan& model) {
  CacheLayout layout;
  for (const PoolPlan& pool : model.pools) layout.page_bytes.push_back(pool.page_bytes);
  for (const RingPlan& ring : model.rings) {
    // A window may be longer than a page, so this asks about an edge that is far along.
    const int entries = ring.PositionsToResume(RoundUp(ring.capacity, kPageTokens));
    layout.rings.push_back({ring.entry_bytes, {ring.capacity, ring.edge_rows}, entries});
  }
  return layout;
}

// An edit resumes from the snapshot before it, so they should be close; but each one ends a chunk.
int SnapshotInterval(const Model& model, const StepLimits& limits) {
  const int affordable = std::max(limits.max_prefill_tokens, 1024);
  const int closest = affordable > kUsualGpuChunk ? affordable : 1;
  const int usual = RoundUp(
      std::clamp(model.config().max_position_embeddings / 64, closest, affordable), kPageTokens);
  // Each snapshot costs a tail in the upper layers.
  return std::max(usual, RoundUp(4 * model.plan().tail_tokens, usual));
}

// Buffers are awaited between steps, so an outgoing lane needs room for what one step publishes.
BufferPlan PlanBuffers(const TransferOptions& options, const MemoryPlan& plan) {
  constexpr int64_t kParcelBytes = 16 * kMib;
  constexpr int kFewest = 6;
  constexpr int kMost = 64;
  const int64_t page_bytes = std::max<int64_t>(plan.layout.PageBytes(), 1);
  const int num_pages =
      static_cast<int>(std::clamp<int64_t>(kParcelBytes / page_bytes, 1, kMostParcelPages));
  const int of_step = CeilDiv(plan.limits.max_prefill_tokens, num_pages * kPageTokens) + 2;
  const bool has_disk = !options.disk_cache.empty();
  const bool decodes = options.mode == DisaggregationMode::kDecode;
  return {.num_pages = num_pages,
          .bytes = std::max(num_pages * page_bytes, plan.layout.SnapshotBytes()),
          .counts = {has_disk || decodes ? 2 * kFewest : 0, has_disk ? kFewest : 0,
                     options.mode == DisaggregationMode::kPrefill
                         ? std::clamp(2 * of_step, kFewest, kMost)
                         : 0}};
}

std::string DescribeDevice(const MemoryPlan& plan) {
  return fmt::format("weights {}, activations {}, scratch {}, cache {}",
                     FormatBytes(plan.weight_bytes + plan.expert_bytes),
                     FormatBytes(plan.activation_bytes),
                     FormatBytes(plan.scratch_bytes + plan.tiers.staging_bytes),
                     FormatBytes(plan.ring_bytes + plan.page_bytes));
}

class Planner {
 public:
  Planner(const EngineOptions& options, Backend& backend, Model& model)
      : options_(options),
        backend_(backend),
        info_(backend.info()),
        model_(model),
        wanted_(WantedContext(options, model.config())),
        asked_(options.context_length || options.max_total_tokens) {
    auto host_bytes = static_cast<int64_t>(AvailableMemoryBytes());
    if (const auto given = options.host_memory_bytes)
      host_bytes = options.only_plans ? *given : std::min(*given, host_bytes);
    plan_.host_free_bytes = host_bytes / options.parallel.ranks_per_node();
    plan_.free_bytes = info_.shares_host_memory ? plan_.host_free_bytes
                                                : static_cast<int64_t>(backend.FreeBytes());
  }

  MemoryPlan Plan(const Economy& least) {
    Economy economy = least;
    economy.stores_experts = least.stores_experts || NeedsStore();
    if (economy.stores_experts) {
      RequireStore();
      Configure(economy);
      if (!asked_) wanted_ = std::min(wanted_, DefaultTokensWithStore());
    }
    Fit(economy);
    if (economy.stores_experts) PlanStore();
    if (!options_.max_total_tokens) GrowCache();
    if (options_.radix_cache) PlanHostCache();
    if (options_.transfer.any()) plan_.buffers = PlanBuffers(options_.transfer, plan_);
    return plan_;
  }

 private:
  double HostShare() const { return options_.host_expert_share.value_or(0); }
  double DiskShare() const { return options_.disk_expert_share.value_or(0); }
  int LeastContext() const { return asked_ ? wanted_ : std::min(wanted_, kLeastContext); }
  int64_t PageBytes() const { return std::max<int64_t>(plan_.layout.PageBytes(), 1); }

  // A store that has nearly all experts on the device costs less speed than smaller steps would.
  bool NeedsStore() {
    const auto& layers = model_.plan().layers;
    if (std::ranges::all_of(layers, std::logical_not(), &LayerPlan::held_experts)) return false;
    if (HostShare() + DiskShare() > 0) return true;
    const auto share = info_.asynchronous ? options_.host_expert_share : options_.disk_expert_share;
    return !share && !Fits({}, LeastContext());
  }

  void RequireStore() const {
    if (info_.addresses_host_memory) return;
    Fail(ErrorCode::kUnsupported,
         "this model needs experts in host memory, but the GPU cannot use the host's addresses, as "
         "under WSL2; run on Linux itself, on more GPUs with --tp, or with --device cpu");
  }

  // The cache takes at most an eighth of the device.
  int DefaultTokensWithStore() const {
    return static_cast<int>(std::clamp<int64_t>(plan_.budget_bytes / 8 / PageBytes() * kPageTokens,
                                                kLeastContext, kContextWithStore));
  }

  // Sizes all that does not depend on the context length.
  void Configure(const Economy& economy) {
    if (configured_ && economy == plan_.economy) return;
    configured_ = true;
    plan_.economy = economy;
    const ModelOptions wanted = ModelOptionsFor(options_, info_, economy);
    ModelOptions next = model_.options();
    if (std::tie(next.use_drafter, next.max_tokens, next.stores_experts) !=
        std::tie(wanted.use_drafter, wanted.max_tokens, wanted.stores_experts)) {
      next.use_drafter = wanted.use_drafter;
      next.max_tokens = wanted.max_tokens;
      next.stores_experts = wanted.stores_experts;
      model_.Replan(next);
    }
    const ModelPlan& needs = model_.plan();
    HADAL_CHECK(needs.drafter.rows_per_sequence < kMaxDecodeRows);
    plan_.budget_bytes = static_cast<int64_t>(
        plan_.free_bytes * options_.mem_fraction_static.value_or(kDefaultMemoryFraction));
    if (economy.stores_experts && !options_.mem_fraction_static && !info_.shares_host_memory) {
      plan_.budget_bytes = std::max(plan_.budget_bytes, plan_.free_bytes - kUnusedWithStore);
    }
    plan_.weight_bytes = needs.weight_bytes;
    plan_.layout = LayoutOf(needs);
    plan_.limits = LimitsFor(options_, info_, economy, needs,
                             plan_.budget_bytes - needs.weight_bytes - needs.activation_bytes);
    plan_.limits.skips_upper_layers = needs.tail_tokens > 0;
    plan_.ring_bytes = needs.SlotBytes() * (plan_.limits.max_sequences + 1);
    plan_.cache = {.snapshot_interval = SnapshotInterval(model_, plan_.limits),
                   .reuse_prefixes = options_.radix_cache,
                   .needs_snapshots = plan_.layout.SnapshotBytes() > 0,
                   .lookahead = needs.drafter.kind == DrafterKind::kMtp ? 1 : 0};
    plan_.tiers = {};
    plan_.expert_bytes = 0;
    if (economy.stores_experts) SetLeastExperts();
  }

  // What the store needs of the device, however little is left.
  void SetLeastExperts() {
    plan_.tiers = PlanTiers(model_.plan().stored_layers, {});
    const int64_t all_bytes = plan_.tiers.ExpertBytes();
    if (info_.shares_host_memory) plan_.expert_bytes = plan_.tiers.HostBytes();
    if (!info_.asynchronous) return;
    int64_t largest = 0;
    int64_t layer_bytes = 0;
    for (const TierSlots& slots : plan_.tiers.sizes) {
      largest = std::max(largest, slots.expert_bytes);
      layer_bytes = std::max(layer_bytes, slots.layer_experts * slots.expert_bytes);
    }
    const int64_t wanted =
        plan_.economy.little_staging() ? 0 : std::min(kStagingBytes, layer_bytes);
    plan_.tiers.staging_bytes =
        std::max<int64_t>(wanted / largest / kStagingSections, 1) * kStagingSections * largest;
    if (options_.host_expert_share) {
      plan_.expert_bytes +=
          static_cast<int64_t>(std::max(1 - HostShare() - DiskShare(), 0.0) * all_bytes);
    } else if (plan_.economy.level < Economy::kLastLevel) {
      plan_.expert_bytes += std::min(plan_.budget_bytes / 32, all_bytes);
    }
  }

  void SetPages(int64_t num_pages) {
    plan_.cache.num_pages = static_cast<int>(num_pages);
    plan_.page_bytes = (num_pages + kReservedPages) * plan_.layout.PageBytes();
  }

  // Sizes the rest too, with the least cache that the options allow.
  bool Fits(const Economy& economy, int context_length) {
    Configure(economy);
    plan_.limits.context_length = context_length;
    const StepMemory step(PlaceholderAddress(), plan_.limits, model_.config().vocab_size);
    plan_.activation_bytes = model_.plan().activation_bytes + static_cast<int64_t>(step.bytes);
    plan_.scratch_bytes = static_cast<int64_t>(MeasureStepScratch(backend_, model_, plan_.limits));
    SetPages(CeilDiv(options_.max_total_tokens.value_or(context_length) + kOvershootTokens,
                     kPageTokens));
    return plan_.TotalBytes() <= plan_.budget_bytes;
  }

  // Leaves the plan there. `fitting` is a context that does.
  int LongestContext(const Economy& economy, int fitting) {
    if (Fits(economy, wanted_)) return wanted_;
    for (int too_long = wanted_; too_long - fitting > kPageTokens;) {
      const int middle = RoundUp((fitting + too_long) / 2 - kPageTokens / 2 + 1, kPageTokens);
      (Fits(economy, middle) ? fitting : too_long) = middle;
    }
    HADAL_CHECK(Fits(economy, fitting));
    return fitting;
  }

  // Steps shrink before the context does, but not for the last fifth of what that can gain.
  void Fit(Economy economy) {
    if (Fits(economy, wanted_)) return;
    int goal = std::min(wanted_, asked_ ? wanted_ : kGoodContext);
    if (!Fits(economy, goal)) {
      const Economy last = {Economy::kLastLevel, economy.stores_experts};
      if (!Fits(last, LeastContext())) FailToFit();
      const int reachable = LongestContext(last, LeastContext());
      if (reachable < goal)
        goal = std::max(LeastContext(), reachable / 5 * 4 / kPageTokens * kPageTokens);
      while (!Fits(economy, goal)) ++economy.level;
    }
    LongestContext(economy, goal);
  }

  [[noreturn]] void FailToFit() const {
    std::string advice = "Use a larger device, or more GPUs with --tp";
    if (plan_.weight_bytes > plan_.budget_bytes) {
      advice =
          "The weights alone do not fit; use a smaller checkpoint, a larger device or more GPUs "
          "with --tp";
    } else if (options_.host_expert_share && plan_.economy.stores_experts) {
      advice = "Raise --host-expert-share, or leave it out";
    } else if (plan_.FixedBytes() < plan_.budget_bytes) {
      advice = options_.max_total_tokens ? "Lower --max-total-tokens"
                                         : "Ask for a shorter --context-length";
      advice += ", or raise --mem-fraction-static";
    } else if (options_.chunked_prefill_size || options_.max_running_requests) {
      advice = "Leave out --chunked-prefill-size and --max-running-requests, or lower them";
    }
    Fail(
        ErrorCode::kOutOfMemory,
        "the model needs {} for a context of {} tokens ({}), but may use {} of the {} that is free "
        "on device {}. {}",
        FormatBytes(plan_.TotalBytes()), plan_.limits.context_length, DescribeDevice(plan_),
        FormatBytes(plan_.budget_bytes), FormatBytes(plan_.free_bytes), info_.name, advice);
  }

  // The rest of the process, page tables and snapshots need some too.
  int64_t HostBytesForExperts() const {
    const int64_t free = plan_.host_free_bytes;
    return free - std::min(2 * kGib, free / 4) - free / 128 - std::min(4 * kGib, free / 32) -
           model_.plan().host_weight_bytes;
  }

  void PlanLoans() {
    plan_.lends = info_.asynchronous && !options_.host_expert_share && DiskShare() == 0 &&
                  options_.placement.swap_interval > 0;
    if (!plan_.lends) return;
    for (size_t i = 0; i < kStepSizes.size(); ++i) {
      StepLimits smaller = plan_.limits;
      smaller.max_prefill_tokens = std::min(smaller.max_prefill_tokens, kStepSizes[i]);
      plan_.step_scratch_bytes[i] =
          static_cast<int64_t>(MeasureStepScratch(backend_, model_, smaller));
    }
    const int64_t idle_rows = std::max(plan_.limits.max_prefill_tokens - kStepSizes[0], 0);
    plan_.lent_bytes = std::max<int64_t>(plan_.scratch_bytes - plan_.step_scratch_bytes[0], 0) +
                       model_.plan().activation_bytes / model_.options().max_tokens * idle_rows;
  }

  // Gives the experts what is left.
  void PlanStore() {
    if (!options_.max_total_tokens) {
      // Short contexts each get their room.
      const int64_t pages =
          std::min<int64_t>((plan_.cache.num_pages + 1) * int64_t{plan_.limits.max_sequences},
                            DefaultTokensWithStore() / kPageTokens);
      const int64_t room = (plan_.budget_bytes - plan_.TotalBytes()) / PageBytes();
      SetPages(std::clamp<int64_t>(pages, plan_.cache.num_pages, plan_.cache.num_pages + room));
    }
    PlanLoans();
    const int64_t all_bytes = plan_.tiers.ExpertBytes();
    const int64_t least_on_host = plan_.tiers.HostBytes();
    const int64_t left = plan_.budget_bytes - plan_.TotalBytes() + plan_.expert_bytes;
    TierBudget budget = {.may_use_disk = options_.disk_expert_share != 0,
                         .lent_bytes = plan_.lent_bytes};
    if (info_.asynchronous) {
      budget.device_bytes =
          std::min(left - (info_.shares_host_memory ? least_on_host : 0),
                   static_cast<int64_t>(std::max(1 - HostShare() - DiskShare(), 0.0) * all_bytes));
    }
    const int64_t host_room =
        info_.shares_host_memory ? left - budget.device_bytes : HostBytesForExperts();
    budget.host_bytes = host_room;
    if (DiskShare() > 0) {
      budget.host_bytes = std::min(
          host_room, static_cast<int64_t>((1 - DiskShare()) * all_bytes) - budget.device_bytes);
    }
    const int64_t staging_bytes = plan_.tiers.staging_bytes;
    plan_.tiers = PlanTiers(model_.plan().stored_layers, budget);
    plan_.tiers.staging_bytes = staging_bytes;
    CheckHost(host_room);
    plan_.expert_bytes = plan_.tiers.DeviceBytes();
    (info_.shares_host_memory ? plan_.expert_bytes : plan_.host_weight_bytes) +=
        plan_.tiers.HostBytes();
    plan_.host_weight_bytes += model_.plan().host_weight_bytes;
  }

  void CheckHost(int64_t room) const {
    if (plan_.tiers.HostBytes() > room) {
      Fail(ErrorCode::kOutOfMemory,
           "{} of experts must go to host memory, which has room for {} of them; {}",
           FormatBytes(plan_.tiers.HostBytes()), FormatBytes(std::max<int64_t>(room, 0)),
           options_.disk_expert_share == 0
               ? "leave out --disk-expert-share 0, so that the rest stay on the disk"
               : "even with the disk it must hold one layer's, so use a host with more memory");
    }
    if (plan_.tiers.UsesDisk() && info_.asynchronous &&
        options_.placement.workers == HostExpertWorkers::kDevice) {
      Fail(ErrorCode::kUnsupported,
           "experts on the disk are computed by the CPU; leave out --host-expert-workers gpu");
    }
  }

  // Grows the cache into the memory that is left, as far as it can be of use. A GPU is there for
  // the model alone, while the CPU's memory is shared with everything else.
  void GrowCache() {
    const int64_t least = plan_.cache.num_pages;
    int64_t bytes = plan_.budget_bytes - plan_.FixedBytes();
    if (!options_.mem_fraction_static) {
      const int64_t weights = plan_.weight_bytes + plan_.expert_bytes;
      bytes = std::min(bytes, info_.asynchronous ? std::max(kGib, 32 * weights)
                                                 : std::max(kLeastCacheBytes, weights / 2));
    }
    // Finished conversations stay in the cache, so it is of use beyond the sequences that run.
    const int64_t useful = least * std::max(plan_.limits.max_sequences, 16) * 4;
    SetPages(std::max(least, std::min({bytes / PageBytes() - kReservedPages, useful, kMaxPages})));
  }

  // Host memory is taken only as it is needed, so these are limits. A store leaves little of it.
  void PlanHostCache() {
    const int64_t free = plan_.host_free_bytes;
    const int64_t left = std::max<int64_t>(
        free - plan_.host_weight_bytes - (info_.shares_host_memory ? plan_.expert_bytes : 0), 0);
    const int64_t kept = plan_.economy.stores_experts ? std::min(4 * kGib, free / 32) / 2 : 0;
    const int64_t spill_bytes =
        info_.shares_host_memory
            ? 0
            : std::min({2 * plan_.page_bytes, std::max(left / 8, kept), 16 * kGib});
    plan_.cache.num_host_pages = static_cast<int>(
        std::min(options_.host_cache_bytes.value_or(spill_bytes) / PageBytes(), kMaxPages));

    if (plan_.layout.SnapshotBytes() == 0) return;
    const int64_t snapshot_bytes = std::min(
        {std::max(left / 16, kept), 8 * kGib, std::max(plan_.weight_bytes, kLeastCacheBytes)});
    plan_.cache.num_snapshots =
        static_cast<int>(std::clamp<int64_t>(snapshot_bytes / plan_.layout.SnapshotBytes(), 1,
                                             plan_.cache.num_pages + plan_.cache.num_host_pages));
  }

  const EngineOptions& options_;
  Backend& backend_;
  const BackendInfo& info_;
  Model& model_;
  int wanted_;  // The context length.
  bool asked_;  // A flag set it.
  bool configured_ = false;
  MemoryPlan plan_;
};

// Each chunk of a long prompt reads nearly all experts that are on the disk. So chunks grow while
// that takes longer than computing them, and their memory, which holds experts between long
// prompts, is at most a quarter of the experts'.
int LevelForDisk(const EngineOptions& options, const MemoryPlan& usual) {
  constexpr int64_t kDiskBytesInATokensTime = 600'000;
  if (!usual.lends || usual.economy.level != 0 || options.chunked_prefill_size) return 0;
  int level = 0;
  for (int factor = 2; level > Economy::kFirstLevel; factor *= 2, --level) {
    const int64_t tokens = int64_t{kUsualGpuChunk} * factor / 2;
    const int64_t further_bytes = (factor - 1) * (usual.activation_bytes + usual.scratch_bytes);
    if (tokens >= usual.limits.context_length || further_bytes > usual.expert_bytes / 4 ||
        usual.tiers.DiskBytes() < tokens * kDiskBytesInATokensTime) {
      break;
    }
  }
  return level;
}

}  // namespace

int64_t MemoryPlan::HostBytes() const {
  return cache.num_host_pages * layout.PageBytes() + cache.num_snapshots * layout.SnapshotBytes() +
         buffers.num_buffers() * buffers.bytes;
}

MemoryPlan PlanMemory(const EngineOptions& options, Backend& backend, Model& model,
                      const Economy& least) {
  const auto plan_from = [&](int level) {
    return Planner(options, backend, model).Plan({level, least.stores_experts});
  };
  const MemoryPlan usual = plan_from(std::max(least.level, 0));
  const int level = std::max(least.level, LevelForDisk(options, usual));
  return level < 0 ? plan_from(level) : usual;
}

std::string DescribeMemory(const MemoryPlan& plan) {
  std::string text = DescribeDevice(plan);
  const TierPlan& tiers = plan.tiers;
  const auto share = [&](int64_t bytes) {
    return 100.0 * std::min(bytes, tiers.ExpertBytes()) / tiers.ExpertBytes();
  };
  if (plan.host_weight_bytes > 0) {
    text += fmt::format("; on the host {:.1f}% of the experts, {}", share(tiers.HostBytes()),
                        FormatBytes(plan.host_weight_bytes));
  }
  if (!tiers.UsesDisk()) return text;
  return fmt::format("{}; on the disk {:.1f}% of the experts, {}", text, share(tiers.DiskBytes()),
                     FormatBytes(tiers.DiskBytes()));
}

std::string FormatBytes(int64_t bytes) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, kUnits[unit]);
}

}  // namespace hadal
