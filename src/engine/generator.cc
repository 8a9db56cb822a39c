#include "engine/generator.h"

#include "base/log.h"
#include "engine/run/start_up.h"

namespace hadal {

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
  model_.Load([&, log = LogLoadProgress()](int64_t loaded_bytes, int64_t total_bytes) {
    log(loaded_bytes, total_bytes);
    if (options.on_load_progress) options.on_load_progress(loaded_bytes, total_bytes);
  });
  if (const ExpertPlacement* placement = model_.placement()) {
    Log(LogLevel::kInfo, "host experts: {}", placement->Describe());
  }
  model_.BindCache(store_.pools(), store_.rings());
  backend.Synchronize();
}

Generator::~Generator() { FinishQueuedWork(backend_); }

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
