// Highway includes this file again for each instruction set.
#include "backend/cpu/kernels.h"

#include "backend/blocks/products.h"

// AVX3 is AVX-512, and AVX3_DL adds VNNI. Other sets would cost more compile time than they gain.
#define HWY_WANT_AVX3_DL
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3_DL | HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

// GCC 12 warns about its own AVX-512 intrinsics (GCC bug 105593).
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels.cc"
#include <hwy/foreach_target.h>

// After foreach_target.h.
#include "backend/cpu/gemm-inl.h"
#include "backend/cpu/mxfp4-inl.h"
#include "backend/cpu/vectors-inl.h"

namespace hadal::cpu::HWY_NAMESPACE {

constexpr Kernels kKernels = {.instruction_set = HWY_TARGET == HWY_AVX3_DL ? "AVX-512 VNNI"
                                                 : HWY_TARGET == HWY_AVX3  ? "AVX-512"
                                                 : HWY_TARGET == HWY_AVX2  ? "AVX2"
                                                 : HWY_TARGET == HWY_NEON
                                                     ? "NEON"
                                                     : "no vector instructions",
                              .lanes = kLanes,
                              .multiply_floats = MultiplyFloats,
                              .multiply_mxfp4 = MultiplyMxfp4,
                              .quantize = Quantize,
#if HWY_TARGET == HWY_AVX3_DL
                              .block_products = &blocks::kAvx512Products,
#elif HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
                              .block_products = &blocks::kAvx2Products,
#else
                              .block_products = &blocks::kPortableProducts,
#endif
                              .gemm = Multiply,
                              .decode = Decode,
                              .swiglu = SwiGlu,
                              .softmax_step = StepSoftmax,
                              .sum_positive = SumPositive};

}  // namespace hadal::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace hadal::cpu {

std::vector<const Kernels*> SupportedKernels() {
  std::vector<const Kernels*> supported;
  [[maybe_unused]] const int64_t better_targets = hwy::SupportedTargets() & ~HWY_STATIC_TARGET;
#if HWY_TARGETS & HWY_AVX3_DL
  if ((better_targets & HWY_AVX3_DL) != 0) supported.push_back(&N_AVX3_DL::kKernels);
#endif
#if HWY_TARGETS & HWY_AVX3
  if ((better_targets & HWY_AVX3) != 0) supported.push_back(&N_AVX3::kKernels);
#endif
#if HWY_TARGETS & HWY_AVX2
  if ((better_targets & HWY_AVX2) != 0) supported.push_back(&N_AVX2::kKernels);
#endif
#if HWY_TARGETS & HWY_NEON
  if ((better_targets & HWY_NEON) != 0) supported.push_back(&N_NEON::kKernels);
#endif
  supported.push_back(&HWY_STATIC_DISPATCH(kKernels));
  return supported;
}

}  // namespace hadal::cpu
#endif
