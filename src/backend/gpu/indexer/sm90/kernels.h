// Hopper's indexer, as ChipKernels describes it.
#pragma once

#include "backend/gpu/core/chip_kernels.h"

namespace hadal::gpu::sm90 {

GatheredKeys TakeGatheredKeys(Scratch& scratch, int64_t count);
void ScorePrompt(Stream& stream, const int32_t* pages, int first_position,
                 const SelectEntriesArgs& args, const GatheredKeys& keys, RoundedQuery* queries,
                 const Scores& scores);
void ScorePackedKeys(Stream& stream, const Batch& batch, const SelectEntriesArgs& args,
                     RoundedQuery* queries, const Scores& scores);

}  // namespace hadal::gpu::sm90
