#include "engine/generator.h"

#include <algorithm>
#include <chrono>

#include "base/log.h"

namespace hadal {
namespace {

constexpr std::chrono::seconds kProgressInterval{5};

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

  const ModelConfig& config = model.config();
  const ModelPlan& plan = model.plan();
  StepCost cost{.dense_bytes = static_cast<double>(plan.step_weight_bytes),
                .balance_rows = backend.asynchronous ? kGpuBalanceRows : kCpuBalanceRows};
  int drafter_layers = 0;
  for (const LayerPlan& layer : plan.layers) {
    if (layer.drafter) {
      ++drafter_layers;
    } else {
      cost.expert_bytes += static_cast<double>(layer.expert_bytes) * layer.n_routed_experts;
    }
  }
  cost.expert_share = static_cast<double>(config.moe.num_experts_per_tok) /
                      std::max(config.moe.n_routed_experts, 1);

  const double step_bytes = cost.dense_bytes + cost.expert_bytes * cost.expert_share;
  const double head = std::min(2.0 * config.vocab_size * config.hidden_size / step_bytes, 1.0);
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

}  // namespace

Generator::Generator(Backend& backend, const EngineOptions& options)
    : backend_(backend),
      model_(backend, ModelOptionsFor(options, backend.info())),
      plan_(PlanMemory(options, backend, model_)),
      info_(InfoOf(backend, model_.config(), plan_)),
      store_(backend, plan_.layout, plan_.cache.num_pages + kReservedPages,
             plan_.limits.max_sequences + 1),
      cache_(plan_.cache, store_),
      scheduler_(plan_.limits, cache_,
                 DraftPolicy(StepCostOf(model_, backend.info()), options.speculative_num_steps)),
      runner_(backend, model_, plan_.limits,
              MaxGraphSequences(options, backend.info(), plan_.limits)) {
  Log(LogLevel::kInfo, "memory: {}; context {} tokens, cache {} tokens, {} requests at once",
      DescribeMemory(plan_), info_.context_length, info_.num_pages * kPageTokens,
      info_.max_running_requests);
  backend.ReserveScratch(plan_.scratch_bytes);
  model_.Load([reported = Clock::now()](int64_t loaded_bytes, int64_t total_bytes) mutable {
    if (Clock::now() - reported < kProgressInterval) return;
    reported = Clock::now();
    Log(LogLevel::kInfo, "loaded {} of {}", FormatBytes(loaded_bytes), FormatBytes(total_bytes));
  });
  if (const ExpertPlacement* placement = model_.placement()) {
    Log(LogLevel::kInfo, "host experts: {}", placement->Describe());
  }
  model_.BindCache(store_.pools(), store_.rings());
  backend.Synchronize();
}

// Queued work still refers to the members' memory.
Generator::~Generator() {
  try {
    backend_.Synchronize();
  } catch (const Error& error) {
    Log(LogLevel::kWarning, "the device did not finish its work: {}", error.what());
  }
}

void Generator::Advance() {
  const Step step = scheduler_.Schedule();
  if (!step.empty()) {
    if (ExpertPlacement* placement = model_.placement()) placement->Rebalance();
    runner_.Launch(step);
    if (step.constrained) {
      // The masks follow from the previous step's tokens. Meanwhile the device runs the model.
      if (scheduler_.steps_in_flight() > 1) scheduler_.Complete(runner_.Wait());
      SampleMasks masks = runner_.BlankMasks();
      scheduler_.MaskSamples(masks);
      runner_.Resume(masks);
    }
    scheduler_.Launched();
  }
  const int steps_to_leave = backend_.info().asynchronous && !step.empty() ? 1 : 0;
  if (scheduler_.steps_in_flight() > steps_to_leave) scheduler_.Complete(runner_.Wait());
}

void Generator::CountExperts(bool enabled) {
  model_.CountExperts(enabled);
  runner_.DropGraphs();
}

}  // namespace hadal
