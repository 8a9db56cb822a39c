#include "backend/gpu/core/chip_kernels.h"

#include "backend/gpu/gemm/cdna/kernels.h"

namespace hadal::gpu {

const ChipKernels& KernelsForChip([[maybe_unused]] int capability) {
#ifdef HADAL_WITH_SM90
  if (capability == 90) return sm90::kKernels;
#endif
#ifdef HADAL_WITH_SM120
  if (capability / 10 == 12) return sm120::kKernels;
#endif
#ifdef HADAL_HIP
  return cdna::kKernels;
#else
  return capability == 89 ? sm89::kKernels : kPortableKernels;
#endif
}

}  // namespace hadal::gpu
