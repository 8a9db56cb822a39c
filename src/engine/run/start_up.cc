#include "engine/run/start_up.h"

#include <algorithm>
#include <bit>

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
          .dp_size = groups,
          .images = config.vision ? std::optional(config.vision->geometry) : std::nullopt,
          .simulations = SimulationsOf(options)};
}

std::vector<std::string> SimulationsOf(const EngineOptions& options) {
  std::vector<std::string> simulations;
  if (options.load_format == LoadFormat::kDummy) simulations.emplace_back("random weights");
  if (options.num_layers) simulations.push_back(fmt::format("only {} layers", *options.num_layers));
  if (!options.routing_traces.empty()) simulations.emplace_back("replayed routing");
  if (options.simulate_acceptance)
    simulations.push_back(
        fmt::format("simulated acceptance of {} tokens a step", *options.simulate_acceptance));
  return simulations;
}

PortableLayout PortableLayoutOf(const ModelPlan& model, const MemoryPlan& plan) {
  PortableLayout layout = {.lookahead = plan.cache.lookahead};
  for (const PoolPlan& pool : model.pools) {
    layout.pools.push_back(
        {pool.format, kPageTokens / pool.ratio, pool.entry_bytes * pool.ways, pool.ways});
  }
  for (size_t i = 0; i < model.rings.size(); ++i) {
    const RingPlan& ring = model.rings[i];
    layout.rings.push_back({ring.format, plan.layout.rings[i].snapshot_entries, ring.entry_bytes});
  }
  return layout;
}

StepCost StepCostOf(const Model& model, const BackendInfo& backend) {
  // A GPU's arithmetic is about 300 times its bandwidth at best, and a CPU's about 10 times.
  constexpr double kGpuBalanceRows = 128;
  constexpr double kCpuBalanceRows = 8;

  const ModelConfig& config = model.config();
  const ModelPlan& plan = model.plan();
  StepCost cost{.dense_bytes = static_cast<double>(plan.step_weight_bytes),
                .balance_rows = backend.asynchronous ? kGpuBalanceRows : kCpuBalanceRows,
                .rated = plan.drafter.rates_drafts};
  int drafter_layers = 0;
  for (const LayerPlan& layer : plan.layers) {
    if (layer.drafter) {
      ++drafter_layers;
    } else {
      cost.expert_bytes += static_cast<double>(layer.expert_bytes) * layer.held_experts;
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
                      const MemoryPlan& plan) {
  if (!backend.asynchronous || !options.cuda_graph) return 0;
  const int wanted = options.cuda_graph_max_bs.value_or(plan.limits.max_sequences);
  if (!plan.economy.stores_experts) return wanted;
  // A power of two, since padding does not pass one.
  const unsigned most =
      kMaxPostedRows / options.parallel.dp_size / (plan.limits.max_drafts > 0 ? kMaxDecodeRows : 1);
  return std::min<int>(wanted, std::bit_floor(most));
}

void LogPlan(const EngineOptions& options, const Model& model, const MemoryPlan& plan) {
  if (const std::string& release = model.config().v41.release; !release.empty()) {
    Log(LogLevel::kInfo, "V4.1's release: {}", release);
  }
  if (plan.limits.max_drafts < options.speculative_num_steps.value_or(0)) {
    Log(LogLevel::kInfo,
        "--speculative-num-steps is lowered to {}, the most that this drafter makes",
        plan.limits.max_drafts);
  }
  if (plan.economy.level > 0) {
    Log(LogLevel::kInfo, "to make room for the context, a step takes {} prompt tokens{}",
        plan.limits.max_prefill_tokens,
        plan.economy.level == Economy::kLastLevel && plan.limits.max_drafts == 0 ? " and no drafts"
                                                                                 : "");
  }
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
