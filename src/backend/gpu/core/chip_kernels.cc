#include "backend/gpu/core/chip_kernels.h"

namespace hadal::gpu {

const ChipKernels& KernelsForChip([[maybe_unused]] int capability) {
#ifdef HADAL_WITH_SM90
  if (capability == 90) return sm90::kKernels;
#endif
#ifndef HADAL_HIP
  if (capability == 89 || capability / 10 == 12) return sm89::kKernels;
#endif
  return kPortableKernels;
}

}  // namespace hadal::gpu
