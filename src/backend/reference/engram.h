// The definitions of the ops in backend/engram_ops.h, which the CPU back end shares. They do not
// allocate.
#pragma once

#include <cstdint>

#include "backend/engram_ops.h"

namespace hadal::reference {

void LookUpNgrams(const Batch& batch, const LookUpNgramsArgs& args);

void AddMemoryToRow(const AddMemoryArgs& args, int64_t row);

}  // namespace hadal::reference
