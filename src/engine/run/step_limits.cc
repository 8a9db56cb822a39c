#include "engine/run/step_limits.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string_view>

#include "base/error.h"
#include "engine/run/memory_plan.h"

namespace hadal {
namespace {

// Beyond these, rows would not fit their 32-bit indices.
constexpr int kMaxRunningRequests = 1 << 14;
constexpr int kMaxPrefillTokens = 1 << 17;

// Drafts pay only while a step is bound by memory, which ends at about this many rows.
constexpr int kRowsWorthDrafting = 256;
// With a store each byte costs speed, and so does each request.
constexpr int kRequestsWithStore = 32;
constexpr int kSmallestDefaultChunk = 128;

struct Level {
  double chunk_factor;
  int most_requests;
  bool drafter;
};

const Level& LevelOf(const Economy& economy) {
  static constexpr std::array<Level, Economy::kLastLevel + 1 - Economy::kFirstLevel> kLevels = {{
      {4, kMaxRunningRequests, true},
      {2, kMaxRunningRequests, true},
      {1, kMaxRunningRequests, true},
      {1.0 / 2, kMaxRunningRequests, true},
      {1.0 / 4, kMaxRunningRequests, true},
      {1.0 / 4, 8, true},
      {1.0 / 8, 4, true},
      {1.0 / 16, 2, true},
      {1.0 / 32, 1, false},
  }};
  return kLevels[economy.level - Economy::kFirstLevel];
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
  if (options.transfer.any() && !options.radix_cache) {
    Fail(ErrorCode::kInvalidArgument, "{} needs the prefix cache; leave out --disable-radix-cache",
         options.transfer.disk_cache.empty() ? "--disaggregation-mode" : "--disk-cache");
  }
  CheckRange("--cuda-graph-max-bs", options.cuda_graph_max_bs, 0);
  if (const auto fraction = options.mem_fraction_static;
      fraction && !(*fraction > 0 && *fraction <= 1)) {
    Fail(ErrorCode::kInvalidArgument, "--mem-fraction-static must be above 0 and at most 1, not {}",
         *fraction);
  }
  CheckRange("--host-expert-share", options.host_expert_share, 0, 1);
  CheckRange("--disk-expert-share", options.disk_expert_share, 0, 1);
  CheckRange("--simulate-acceptance", options.simulate_acceptance, 1, kMaxDecodeRows);
  if (options.host_expert_share.value_or(0) + options.disk_expert_share.value_or(0) > 1 + 1e-9) {
    Fail(ErrorCode::kInvalidArgument,
         "--host-expert-share and --disk-expert-share add up to more than 1");
  }
  if ((options.simulate_acceptance || !options.routing_traces.empty()) &&
      options.load_format != LoadFormat::kDummy) {
    Fail(ErrorCode::kInvalidArgument,
         "{} would make the replies wrong, so it needs --load-format dummy",
         options.simulate_acceptance ? "--simulate-acceptance" : "--routing-trace");
  }
}

bool SimulatesDrafts(const EngineOptions& options) {
  return options.simulate_acceptance.value_or(1) > 1;
}

bool HasDrafter(const EngineOptions& options, const Economy& economy) {
  if (options.speculative_num_steps) return *options.speculative_num_steps > 0;
  return LevelOf(economy).drafter || options.simulate_acceptance.has_value();
}

// As in SGLang, the flags for requests and prompt tokens count all attention groups together.
int MostRequests(const EngineOptions& options, const BackendInfo& backend, const Economy& economy) {
  if (options.max_running_requests)
    return CeilDiv(*options.max_running_requests, options.parallel.dp_size);
  const int usual = economy.stores_experts ? kRequestsWithStore : backend.asynchronous ? 256 : 64;
  return std::min(usual, LevelOf(economy).most_requests);
}

StepLimits LimitsOf(const EngineOptions& options, const BackendInfo& backend,
                    const Economy& economy, int max_sequences, int max_drafts) {
  const int all_rows = max_sequences * (max_drafts + 1);
  const int usual = static_cast<int>((backend.asynchronous ? kUsualGpuChunk : 512) *
                                     LevelOf(economy).chunk_factor);
  const int chunk =
      std::min(options.chunked_prefill_size.value_or(std::max(usual, kSmallestDefaultChunk)),
               kMaxPrefillTokens);
  const bool always_drafts = options.speculative_num_steps || SimulatesDrafts(options);
  return {.max_sequences = max_sequences,
          .max_prefill_tokens = CeilDiv(chunk, options.parallel.dp_size),
          .max_decode_rows =
              always_drafts ? all_rows : std::clamp(kRowsWorthDrafting, max_sequences, all_rows),
          .max_drafts = max_drafts,
          .verifies_all_drafts = always_drafts,
          .slow_step_seconds = options.slow_step_seconds,
          .most_beside_others =
              economy.level < 0 ? CeilDiv(kUsualGpuChunk, options.parallel.dp_size) : INT_MAX};
}

// Fewer drafts than were asked for change no result.
int MaxDrafts(const EngineOptions& options, const DrafterPlan& drafter) {
  constexpr int kUsualMtpDrafts = 3;
  int wanted = options.speculative_num_steps.value_or(drafter.max_drafts);
  if (wanted > 0 && drafter.kind == DrafterKind::kNone) {
    Fail(ErrorCode::kUnsupported,
         "--speculative-num-steps is {}, but this checkpoint has no drafter; leave the flag out",
         wanted);
  }
  const int needed = static_cast<int>(std::ceil(options.simulate_acceptance.value_or(1))) - 1;
  if (needed > 0 && !options.speculative_num_steps && drafter.kind == DrafterKind::kMtp) {
    wanted = std::max(needed, kUsualMtpDrafts);
  }
  const int drafts = std::min({wanted, drafter.max_drafts, kMaxDecodeRows - 1});
  if (needed > drafts) {
    Fail(ErrorCode::kInvalidArgument, "--simulate-acceptance is {}, but a step has only {} drafts",
         *options.simulate_acceptance, drafts);
  }
  return drafts;
}

}  // namespace

ModelOptions ModelOptionsFor(const EngineOptions& options, const BackendInfo& backend,
                             const Economy& economy) {
  CheckOptions(options);
  // The checkpoint has not been read yet, so these assume the deepest drafter.
  const int deepest =
      std::min(options.speculative_num_steps.value_or(kMaxDecodeRows), kMaxDecodeRows - 1);
  const StepLimits limits =
      LimitsOf(options, backend, economy, MostRequests(options, backend, economy),
               HasDrafter(options, economy) ? deepest : 0);
  const int drafter_rows = limits.max_drafts == 0 ? 0 : limits.max_sequences * kMaxDecodeRows;
  return {.path = options.model_path,
          .load_format = options.load_format,
          .num_layers = options.num_layers.value_or(0),
          .kv_cache_dtype = options.kv_cache_dtype,
          .fuse_shared_experts = options.shared_experts_fusion,
          .use_drafter = limits.max_drafts > 0,
          .use_vision = !options.language_model_only,
          .image_max_tokens = options.image_max_tokens,
          .max_tokens = std::max(limits.max_prefill_tokens + limits.max_decode_rows, drafter_rows),
          .stores_experts = economy.stores_experts,
          .approximate_tail = options.approximate_prompt_tail,
          .routing_traces = options.routing_traces,
          .sharding = {.tp_size = options.parallel.tp_size,
                       .dp_size = options.parallel.dp_size,
                       .ep_size = options.parallel.ep_size}};
}

StepLimits LimitsFor(const EngineOptions& options, const BackendInfo& backend,
                     const Economy& economy, const ModelPlan& model, int64_t spare_bytes) {
  int sequences = MostRequests(options, backend, economy);
  if (!options.max_running_requests) {
    sequences = static_cast<int>(std::clamp<int64_t>(
        spare_bytes / 4 / std::max<int64_t>(model.SlotBytes(), 1), 1, sequences));
  }
  return LimitsOf(options, backend, economy, sequences, MaxDrafts(options, model.drafter));
}

std::optional<int> FixedDepth(const EngineOptions& options, const StepLimits& limits) {
  if (!options.speculative_num_steps && !SimulatesDrafts(options)) return std::nullopt;
  return limits.max_drafts;
}

float SimulatedChance(const EngineOptions& options, const StepLimits& limits) {
  if (!SimulatesDrafts(options)) return options.simulate_acceptance ? 0 : -1;
  double low = 0;
  double high = 1;
  while (high - low > 1e-6) {
    const double chance = (low + high) / 2;
    double tokens = 0;
    for (int i = 0; i <= limits.max_drafts; ++i) tokens += std::pow(chance, i);
    (tokens < *options.simulate_acceptance ? low : high) = chance;
  }
  return static_cast<float>(high);
}

}  // namespace hadal
