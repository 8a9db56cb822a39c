#include "engine/run/start_up.h"

#include <algorithm>
#include <chrono>

#include "base/log.h"

namespace hadal {

EngineInfo InfoOf(const Backend& backend, const ModelConfig& config, const MemoryPlan& plan) {
  return {.model_type = std::string(NameOf(config.architecture)),
          .device = backend.info().name,
          .vocab_size = config.vocab_size,
          .context_length = plan.limits.context_length,
          .eos_token_ids = config.eos_token_ids,
          .max_running_requests = plan.limits.max_sequences,
          .max_draft_tokens = plan.limits.max_drafts,
          .page_tokens = kPageTokens,
          .num_pages = plan.cache.num_pages,
          .num_host_pages = plan.cache.num_host_pages};
}

StepCost StepCostOf(const Model& model, const BackendInfo& backend) {
  // A GPU's arithmetic is about 300 times its bandwidth at best, and a CPU's about 10 times.
  constexpr double kGpuBalanceRows = 128;
  constexpr double kCpuBalanceRows = 8;
  constexpr double kHostExpertCost = 20;  // Host memory is about this much slower than a GPU's.

  const ModelConfig& config = model.config();
  const ModelPlan& plan = model.plan();
  StepCost cost{.dense_bytes = static_cast<double>(plan.step_weight_bytes),
                .balance_rows = backend.asynchronous ? kGpuBalanceRows : kCpuBalanceRows};
  int drafter_layers = 0;
  for (const LayerPlan& layer : plan.layers) {
    if (layer.drafter) {
      ++drafter_layers;
    } else {
      cost.expert_bytes += layer.expert_bytes *
                           (layer.held_experts + (kHostExpertCost - 1) * layer.num_host_experts);
    }
  }
  cost.expert_share = static_cast<double>(config.moe.num_experts_per_tok) /
                      std::max(config.moe.n_routed_experts, 1);

  const double step_bytes = cost.dense_bytes + cost.expert_bytes * cost.expert_share;
  const double head = std::min(static_cast<double>(plan.head_elements) * 2 / step_bytes, 1.0);
  const double layers = (1 - head) * drafter_layers / config.num_hidden_layers;
  // MTP's layer runs in every step, for its cache, and again for each draft after the first. DSpark
  // drafts a whole block in one pass.
  const bool is_mtp = plan.drafter.kind == DrafterKind::kMtp;
  cost.first_draft = is_mtp ? head : head + layers;
  cost.further_draft = is_mtp ? head + layers : 0;
  return cost;
}

int MaxGraphSequences(const EngineOptions& options, const BackendInfo& backend,
                      const StepLimits& limits) {
  if (!backend.asynchronous || !options.cuda_graph) return 0;
  return options.cuda_graph_max_bs.value_or(limits.max_sequences);
}

LoadProgress LogLoadProgress() {
  using std::chrono::steady_clock;
  static constexpr std::chrono::seconds kInterval{5};
  return [reported = steady_clock::now()](int64_t loaded_bytes, int64_t total_bytes) mutable {
    if (steady_clock::now() - reported < kInterval) return;
    reported = steady_clock::now();
    Log(LogLevel::kInfo, "loaded {} of {}", FormatBytes(loaded_bytes), FormatBytes(total_bytes));
  };
}

void FinishQueuedWork(Backend& backend) {
  try {
    backend.Synchronize();
  } catch (const Error& error) {
    Log(LogLevel::kWarning, "the device did not finish its work: {}", error.what());
  }
}

}  // namespace hadal
