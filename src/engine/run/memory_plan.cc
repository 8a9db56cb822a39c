#include "engine/run/memory_plan.h"

#include <algorithm>
#include <array>
#include <limits>
#include <string_view>

#include "backend/host/machine.h"
#include "base/error.h"
#include "base/log.h"
#include "engine/run/step_buffers.h"
#include "engine/run/step_program.h"

namespace hadal {
namespace {

constexpr int64_t kMib = int64_t{1} << 20;
constexpr int64_t kGib = int64_t{1} << 30;

// Beyond these, rows and positions would not fit their 32-bit indices.
constexpr int kMaxRunningRequests = 1 << 14;
constexpr int kMaxPrefillTokens = 1 << 17;
constexpr int64_t kMaxPages = std::numeric_limits<int32_t>::max() / kPageTokens;

// Drafts pay only while a step is bound by memory, which ends at about this many rows.
constexpr int kRowsWorthDrafting = 256;

// Experts go to the host if the device could not otherwise hold the shorter context. Then each byte
// costs speed, so the defaults plan for less than usual, and leave less of the device unused.
constexpr int kContextBeforeHostExperts = 1 << 14;
constexpr int kContextWithHostExperts = 1 << 18;
constexpr int kRequestsWithHostExperts = 32;
constexpr int64_t kUnusedWithHostExperts = kGib;
constexpr int64_t kHostBytesLeftFree = 2 * kGib;

struct Defaults {
  int max_running_requests;
  int chunked_prefill_size;
  // The cache stops at the larger of these two, unless one context needs more.
  int64_t cache_bytes;
  double cache_per_weight_byte;
};

// A GPU is there for the model alone, while the CPU's memory is shared with everything else.
constexpr Defaults kGpuDefaults{256, 8192, kGib, 32};
constexpr Defaults kCpuDefaults{64, 512, 256 * kMib, 0.5};

const Defaults& DefaultsFor(const BackendInfo& backend) {
  return backend.asynchronous ? kGpuDefaults : kCpuDefaults;
}

template <typename T>
void CheckRange(std::string_view flag, std::optional<T> value, int64_t least,
                int64_t most = std::numeric_limits<T>::max()) {
  if (value && (*value < least || *value > most)) {
    Fail(ErrorCode::kInvalidArgument, "{} must be {} to {}, not {}", flag, least, most, *value);
  }
}

void CheckOptions(const EngineOptions& options) {
  CheckRange("--num-layers", options.num_layers, 1);
  CheckRange("--context-length", options.context_length, 2, kMaxPositions);
  CheckRange("--max-total-tokens", options.max_total_tokens, 2, kMaxPages * kPageTokens / 2);
  CheckRange("--max-running-requests", options.max_running_requests, 1, kMaxRunningRequests);
  CheckRange("--chunked-prefill-size", options.chunked_prefill_size, 1);
  CheckRange<int>("--max-queued-requests", options.max_queued_requests, 0);
  CheckRange("--speculative-num-steps", options.speculative_num_steps, 0);
  CheckRange("--hicache-size", options.host_cache_bytes, 0);
  CheckRange("--cuda-graph-max-bs", options.cuda_graph_max_bs, 0);
  if (const auto fraction = options.mem_fraction_static;
      fraction && !(*fraction > 0 && *fraction <= 1)) {
    Fail(ErrorCode::kInvalidArgument, "--mem-fraction-static must be above 0 and at most 1, not {}",
         *fraction);
  }
  CheckRange("--host-expert-share", options.host_expert_share, 0, 1);
  if (options.host_expert_share.value_or(0) > 0 && options.parallel.tp_size > 1) {
    Fail(ErrorCode::kUnsupported, "--host-expert-share needs --tp 1");
  }
}

// As in SGLang, the flags for requests and prompt tokens count all attention groups together.
std::optional<int> RequestsOfGroup(const EngineOptions& options) {
  if (!options.max_running_requests) return std::nullopt;
  return CeilDiv(*options.max_running_requests, options.parallel.dp_size);
}

// All but the context length.
StepLimits LimitsFor(const EngineOptions& options, const BackendInfo& backend, int max_sequences,
                     int max_drafts) {
  const int all_rows = max_sequences * (max_drafts + 1);
  const int chunk =
      std::min(options.chunked_prefill_size.value_or(DefaultsFor(backend).chunked_prefill_size),
               kMaxPrefillTokens);
  return {.max_sequences = max_sequences,
          .max_prefill_tokens = CeilDiv(chunk, options.parallel.dp_size),
          .max_decode_rows = options.speculative_num_steps
                                 ? all_rows
                                 : std::clamp(kRowsWorthDrafting, max_sequences, all_rows),
          .max_drafts = max_drafts};
}

int MaxDrafts(const EngineOptions& options, const DrafterPlan& drafter) {
  const int wanted = options.speculative_num_steps.value_or(drafter.max_drafts);
  if (wanted > 0 && drafter.kind == DrafterKind::kNone) {
    Fail(ErrorCode::kUnsupported,
         "--speculative-num-steps is {}, but this checkpoint has no drafter; leave the flag out",
         wanted);
  }
  return std::min({wanted, drafter.max_drafts, kMaxDecodeRows - 1});
}

// Each slot has its own rings, and by default they take at most a quarter of the spare memory.
int MaxSequences(const EngineOptions& options, const BackendInfo& backend, const ModelPlan& model,
                 int64_t budget_bytes) {
  if (const std::optional<int> requests = RequestsOfGroup(options)) return *requests;
  const int64_t spare_bytes = budget_bytes - model.weight_bytes - model.activation_bytes;
  return std::clamp<int64_t>(spare_bytes / 4 / std::max<int64_t>(model.SlotBytes(), 1), 1,
                             DefaultsFor(backend).max_running_requests);
}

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
    layout.rings.push_back({ring.entry_bytes, ring.capacity, entries});
  }
  return layout;
}

void SetPages(MemoryPlan& plan, int64_t num_pages) {
  plan.cache.num_pages = static_cast<int>(num_pages);
  plan.page_bytes = (num_pages + kReservedPages) * plan.layout.PageBytes();
}

// Sizes all that depends on the context length, with the least cache that the options allow.
bool TryContext(MemoryPlan& plan, int context_length, const EngineOptions& options,
                Backend& backend, Model& model) {
  plan.limits.context_length = context_length;
  const StepMemory step(PlaceholderAddress(), plan.limits, model.config().vocab_size);
  plan.activation_bytes = model.plan().activation_bytes + static_cast<int64_t>(step.bytes);
  plan.scratch_bytes = static_cast<int64_t>(MeasureStepScratch(backend, model, plan.limits));
  const int64_t num_tokens = options.max_total_tokens.value_or(context_length);
  SetPages(plan, CeilDiv(num_tokens + kOvershootTokens, kPageTokens));
  return plan.TotalBytes() <= plan.budget_bytes;
}

[[noreturn]] void FailToFit(const MemoryPlan& plan, const BackendInfo& backend) {
  const std::string_view advice =
      plan.weight_bytes > plan.budget_bytes
          ? "The weights alone do not fit; use a smaller checkpoint, a larger device or more GPUs "
            "with --tp"
          : "Lower --context-length, --max-total-tokens, --chunked-prefill-size or "
            "--max-running-requests, or raise --mem-fraction-static";
  Fail(ErrorCode::kOutOfMemory,
       "the model needs {} for a context of {} tokens ({}), but may use {} of the {} that is free "
       "on device {}. {}",
       FormatBytes(plan.TotalBytes()), plan.limits.context_length, DescribeMemory(plan),
       FormatBytes(plan.budget_bytes), FormatBytes(plan.free_bytes), backend.name, advice);
}

// Leaves the plan at the wanted context length, or by default at the longest that fits.
void FitContext(MemoryPlan& plan, const EngineOptions& options, Backend& backend, Model& model) {
  const auto fits = [&](int context_length) {
    return TryContext(plan, context_length, options, backend, model);
  };
  const int wanted = WantedContext(options, model.config());
  if (fits(wanted)) return;
  if (options.context_length || wanted <= kPageTokens || !fits(kPageTokens)) {
    FailToFit(plan, backend.info());
  }
  int fitting_pages = 1;
  for (int too_many = CeilDiv(wanted, kPageTokens); too_many - fitting_pages > 1;) {
    const int pages = (fitting_pages + too_many) / 2;
    (fits(pages * kPageTokens) ? fitting_pages : too_many) = pages;
  }
  HADAL_CHECK(fits(fitting_pages * kPageTokens));
}

void SetSequences(MemoryPlan& plan, int max_sequences, const EngineOptions& options,
                  const BackendInfo& backend, const ModelPlan& model) {
  plan.limits = LimitsFor(options, backend, max_sequences, MaxDrafts(options, model.drafter));
  plan.ring_bytes = model.SlotBytes() * (max_sequences + 1);
}

int64_t RoutedExpertBytes(const ModelPlan& model) {
  int64_t bytes = 0;
  for (const LayerPlan& layer : model.layers) bytes += layer.n_routed_experts * layer.expert_bytes;
  return bytes;
}

void SetWeights(MemoryPlan& plan, const ModelPlan& model) {
  plan.weight_bytes = model.weight_bytes;
  plan.host_weight_bytes = model.host_weight_bytes;
  plan.staging_bytes = 0;
  int64_t on_host = 0;
  for (const LayerPlan& layer : model.layers) {
    on_host += layer.num_host_experts * layer.expert_bytes;
    plan.staging_bytes = std::max(plan.staging_bytes, layer.num_host_experts * layer.expert_bytes);
  }
  plan.host_expert_share =
      static_cast<double>(on_host) / std::max<int64_t>(RoutedExpertBytes(model), 1);
}

bool NeedsHostExperts(MemoryPlan plan, const EngineOptions& options, Backend& backend,
                      Model& model) {
  const BackendInfo& info = backend.info();
  if (options.host_expert_share || !info.takes_host_experts || !info.asynchronous ||
      options.parallel.tp_size > 1 || RoutedExpertBytes(model.plan()) == 0) {
    return false;
  }
  const int context = options.context_length.value_or(
      std::min(model.config().max_position_embeddings, kContextBeforeHostExperts));
  return !TryContext(plan, context, options, backend, model);
}

// Moves as few experts as it can. Returns false, with all of them moved, if that is not enough.
bool FitWithHostExperts(MemoryPlan& plan, const EngineOptions& options, Backend& backend,
                        Model& model) {
  if (!options.mem_fraction_static) {
    plan.budget_bytes = std::max(plan.budget_bytes, plan.free_bytes - kUnusedWithHostExperts);
  }
  const int sequences = options.max_running_requests.value_or(kRequestsWithHostExperts);
  SetSequences(plan, sequences, options, backend.info(), model.plan());
  // By default the cache takes at most an eighth of the device. Short contexts each get their room.
  const int64_t default_tokens = std::clamp<int64_t>(
      plan.budget_bytes / 8 / std::max<int64_t>(plan.layout.PageBytes(), 1) * kPageTokens,
      kContextBeforeHostExperts, kContextWithHostExperts);
  int context = WantedContext(options, model.config());
  if (!options.context_length) context = std::min<int>(context, default_tokens);
  const int64_t pages =
      std::min((CeilDiv(int64_t{context} + kOvershootTokens, kPageTokens) + 1) * sequences,
               default_tokens / kPageTokens);

  const auto expert_bytes = static_cast<double>(RoutedExpertBytes(model.plan()));
  const double one_expert = 1.0 / model.config().moe.n_routed_experts / model.plan().layers.size();
  for (double share = 0;;) {
    TryContext(plan, context, options, backend, model);
    if (!options.max_total_tokens) SetPages(plan, std::max<int64_t>(plan.cache.num_pages, pages));
    const int64_t excess = plan.TotalBytes() - plan.budget_bytes;
    if (excess <= 0 || share == 1) return excess <= 0;
    // Any share at all also moves the embedding, so the first step is the smallest.
    share = std::min(share + std::max(share > 0 ? excess / expert_bytes : 0, one_expert), 1.0);
    model.SetHostExpertShare(share);
    SetWeights(plan, model.plan());
  }
}

void CheckHostHasRoom(const MemoryPlan& plan) {
  const auto available = static_cast<int64_t>(AvailableMemoryBytes());
  if (plan.host_weight_bytes <= available - std::min(kHostBytesLeftFree, available / 4)) return;
  Fail(ErrorCode::kOutOfMemory,
       "{} of experts must go to host memory, of which {} is available; use a smaller checkpoint, "
       "more GPUs or a host with more memory",
       FormatBytes(plan.host_weight_bytes), FormatBytes(available));
}

// Grows the cache into the memory that is left, as far as it can be of use.
void GrowCache(MemoryPlan& plan, const EngineOptions& options, const BackendInfo& backend) {
  const int64_t page_bytes = std::max<int64_t>(plan.layout.PageBytes(), 1);
  const int64_t one_context = plan.cache.num_pages;
  int64_t bytes = plan.budget_bytes - plan.FixedBytes();
  if (!options.mem_fraction_static) {
    const Defaults& defaults = DefaultsFor(backend);
    const double by_weights = defaults.cache_per_weight_byte * plan.weight_bytes;
    bytes = std::min(bytes, std::max<int64_t>(defaults.cache_bytes, by_weights));
  }
  // Finished conversations stay in the cache, so it is of use beyond the sequences that run.
  const int64_t useful = one_context * std::max(plan.limits.max_sequences, 16) * 4;
  SetPages(plan, std::max(one_context,
                          std::min({bytes / page_bytes - kReservedPages, useful, kMaxPages})));
}

// An edit resumes from the snapshot before it, so they should be close; but each one ends a chunk.
int SnapshotInterval(const ModelConfig& config, const StepLimits& limits) {
  const int affordable = std::max(limits.max_prefill_tokens, 1024);
  return RoundUp(std::clamp(config.max_position_embeddings / 64, 1, affordable), kPageTokens);
}

// Host memory is taken only as it is needed, so these are limits.
void PlanHostCache(MemoryPlan& plan, const EngineOptions& options, const BackendInfo& backend) {
  const int64_t host_bytes =
      std::max<int64_t>(static_cast<int64_t>(AvailableMemoryBytes()) - plan.host_weight_bytes, 0) /
      options.parallel.ranks_per_node();
  const int64_t default_spill_bytes =
      backend.asynchronous ? std::min({2 * plan.page_bytes, host_bytes / 8, 16 * kGib}) : 0;
  const int64_t page_bytes = std::max<int64_t>(plan.layout.PageBytes(), 1);
  plan.cache.num_host_pages = static_cast<int>(
      std::min(options.host_cache_bytes.value_or(default_spill_bytes) / page_bytes, kMaxPages));

  if (plan.layout.SnapshotBytes() == 0) return;
  const int64_t snapshot_bytes =
      std::min({host_bytes / 16, 8 * kGib, std::max(plan.weight_bytes, kCpuDefaults.cache_bytes)});
  plan.cache.num_snapshots =
      static_cast<int>(std::clamp<int64_t>(snapshot_bytes / plan.layout.SnapshotBytes(), 1,
                                           plan.cache.num_pages + plan.cache.num_host_pages));
}

}  // namespace

int64_t MemoryPlan::HostBytes() const {
  return cache.num_host_pages * layout.PageBytes() + cache.num_snapshots * layout.SnapshotBytes();
}

ModelOptions ModelOptionsFor(const EngineOptions& options, const BackendInfo& backend) {
  CheckOptions(options);
  // The checkpoint has not been read yet, so these assume the deepest drafter.
  const StepLimits limits = LimitsFor(
      options, backend,
      RequestsOfGroup(options).value_or(DefaultsFor(backend).max_running_requests),
      std::min(options.speculative_num_steps.value_or(kMaxDecodeRows), kMaxDecodeRows - 1));
  const int drafter_rows = limits.max_drafts == 0 ? 0 : limits.max_sequences * kMaxDecodeRows;
  if (options.host_expert_share.value_or(0) > 0 && !backend.takes_host_experts) {
    Fail(ErrorCode::kUnsupported, "--host-expert-share needs a GPU, but the device is {}",
         backend.name);
  }
  PlacementOptions placement = options.placement;
  // One core is left to the thread that feeds the device.
  placement.num_threads = options.backend.num_threads > 0 ? options.backend.num_threads
                                                          : std::max(UsableCores() - 1, 1);
  return {.path = options.model_path,
          .load_format = options.load_format,
          .num_layers = options.num_layers.value_or(0),
          .kv_cache_dtype = options.kv_cache_dtype,
          .use_drafter = limits.max_drafts > 0,
          .fuse_shared_experts = options.shared_experts_fusion,
          .max_tokens = std::max(limits.max_prefill_tokens + limits.max_decode_rows, drafter_rows),
          .host_expert_share = options.host_expert_share.value_or(0),
          .placement = placement,
          .sharding = {.tp_size = options.parallel.tp_size,
                       .dp_size = options.parallel.dp_size,
                       .ep_size = options.parallel.ep_size}};
}

MemoryPlan PlanMemory(const EngineOptions& options, Backend& backend, Model& model) {
  const ModelPlan& needs = model.plan();
  const BackendInfo& info = backend.info();
  HADAL_CHECK(needs.drafter.rows_per_sequence < kMaxDecodeRows);

  MemoryPlan plan{.layout = LayoutOf(needs)};
  SetWeights(plan, needs);
  plan.free_bytes = static_cast<int64_t>(backend.FreeBytes());
  if (!info.asynchronous) plan.free_bytes /= options.parallel.ranks_per_node();
  plan.budget_bytes = static_cast<int64_t>(
      plan.free_bytes * options.mem_fraction_static.value_or(kDefaultMemoryFraction));
  SetSequences(plan, MaxSequences(options, info, needs, plan.budget_bytes), options, info, needs);
  plan.cache.reuse_prefixes = options.radix_cache;
  plan.cache.needs_snapshots = plan.layout.SnapshotBytes() > 0;
  plan.cache.snapshot_interval = SnapshotInterval(model.config(), plan.limits);
  plan.cache.lookahead = needs.drafter.kind == DrafterKind::kMtp ? 1 : 0;

  if (!NeedsHostExperts(plan, options, backend, model) ||
      !FitWithHostExperts(plan, options, backend, model)) {
    FitContext(plan, options, backend, model);
  }
  if (options.backend.planned_gpu_bytes == 0) CheckHostHasRoom(plan);
  if (!options.max_total_tokens) GrowCache(plan, options, info);
  if (options.radix_cache) PlanHostCache(plan, options, info);
  return plan;
}

std::string DescribeMemory(const MemoryPlan& plan) {
  std::string text = fmt::format("weights {}, activations {}, scratch {}, cache {}",
                                 FormatBytes(plan.weight_bytes), FormatBytes(plan.activation_bytes),
                                 FormatBytes(plan.scratch_bytes + plan.staging_bytes),
                                 FormatBytes(plan.ring_bytes + plan.page_bytes));
  if (plan.host_weight_bytes == 0) return text;
  return fmt::format("{}; on the host {:.1f}% of the experts, {}", text,
                     100 * plan.host_expert_share, FormatBytes(plan.host_weight_bytes));
}

std::string FormatBytes(int64_t bytes) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, kUnits[unit]);
}

}  // namespace hadal
