// The table of AMD's CDNA 2 and 3. The emulated GPU has it too, for its tests.
#pragma once

#include "backend/gpu/core/chip_kernels.h"

namespace hadal::gpu::cdna {

extern const ChipKernels kKernels;

}  // namespace hadal::gpu::cdna
