#include "backend/gpu/core/chip_kernels.h"

namespace hadal::gpu {

const ChipKernels& KernelsForChip([[maybe_unused]] int capability) {
#ifdef HADAL_WITH_SM90
  if (capability == 90) return sm90::kKernels;
#endif
  return kPortableKernels;
}

}  // namespace hadal::gpu
