// The definitions of the ops in backend/sampling_ops.h. None allocates, and the CPU back end runs
// them as they are.
#pragma once

#include <cstdint>

#include "backend/reference/vectors.h"
#include "backend/sampling_ops.h"

namespace hadal::reference {

// `work` is room for two rows of logits.
void SampleRow(const SampleArgs& args, int64_t row, Vector work);
void LogprobsRow(const LogprobsArgs& args, int64_t row);
void ArgMax(const ArgMaxArgs& args);
void BuildRows(const BuildRowsArgs& args);
void Accept(const AcceptArgs& args);

}  // namespace hadal::reference
