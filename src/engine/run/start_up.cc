#include "engine/run/start_up.h"

#include <algorithm>

#include "base/log.h"

namespace hadal {

EngineInfo InfoOf(const EngineOptions& options, const Backend& backend, const ModelConfig& config,
                  const MemoryPlan& plan) {
  const int groups = options.parallel.dp_size;
  return {.model_type = std::string(NameOf(config.architecture)),
          .device = backend.info().name,
          .vocab_size = config.vocab_size,
          .context_length = plan.limits.context_length,
          .eos_token_ids = config.eos_token_ids,
          .max_running_requests = groups * plan.limits.max_sequences,
          .max_draft_tokens = plan.limits.max_drafts,
          .page_tokens = kPageTokens,
          .num_pages = int64_t{groups} * plan.cache.num_pages,
          .num_host_pages = int64_t{groups} * plan.cache.num_host_pages,
          .tp_size = options.parallel.tp_size,
          .dp_size = groups};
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

void LogPlan(const EngineOptions& options, const Model& model, const MemoryPlan& plan) {
  const int ranks = options.parallel.tp_size;
  const int groups = options.parallel.dp_size;
  const std::string limits = fmt::format(
      "context {} tokens, cache {} tokens, {} requests at once", plan.limits.context_length,
      int64_t{groups} * plan.cache.num_pages * kPageTokens, groups * plan.limits.max_sequences);
  if (ranks == 1) return Log(LogLevel::kInfo, "memory: {}; {}", DescribeMemory(plan), limits);
  for (const std::string& note : model.plan().sharding_notes) LogLine(LogLevel::kInfo, note);
  Log(LogLevel::kInfo, "memory of rank 0: {}", DescribeMemory(plan));
  Log(LogLevel::kInfo, "{} ranks{}: {}", ranks,
      groups > 1 ? fmt::format(" in {} attention groups", groups) : "", limits);
}

}  // namespace hadal
