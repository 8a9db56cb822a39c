// The ops of one step: forward pass, scoring, sampling, verifying drafts and making the next ones.
#pragma once

#include <cstddef>

#include "backend/backend.h"
#include "engine/run/step_buffers.h"
#include "model/model.h"

namespace hadal {

enum class StepPart {
  kWhole,
  kLogits,   // Up to the logits of its samples.
  kSamples,  // From there on. No other step may come between the two.
};

// Reads the step's inputs from `memory` and leaves its results there. It only enqueues, so it can
// be captured.
void EnqueueStep(Backend& backend, Model& model, const StepMemory& memory, const StepShape& shape,
                 StepPart part = StepPart::kWhole);

// The scratch that is enough for every step within `limits`. The model need not be loaded.
size_t MeasureStepScratch(Backend& backend, Model& model, const StepLimits& limits);

}  // namespace hadal
