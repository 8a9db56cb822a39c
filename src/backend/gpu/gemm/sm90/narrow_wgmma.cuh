// wgmma with its 64 rows from registers, and as many columns as a tile has tokens.
#pragma once

#include <type_traits>

#include "backend/gpu/core/sm90.cuh"

namespace hadal::gpu::sm90 {

inline constexpr int kColumnStep = 16;

// d = a * b + (accumulate ? d : 0) for the first kColumns columns of `d`.
template <int kColumns>
struct NarrowWgmma;

#define HADAL_DEFINE_NARROW(n, registers)                                                       \
  template <>                                                                                   \
  struct NarrowWgmma<n> {                                                                       \
    __device__ static void Bf16(float (&d)[64], const uint32_t (&a)[4], uint64_t b,             \
                                bool accumulate) {                                              \
      asm volatile(HADAL_WGMMA("m64n" #n "k16.f32.bf16.bf16", "%64", registers,                 \
                               "{%65,%66,%67,%68}, %69, p, 1, 1, 0")                            \
                   : HADAL_D32(0), HADAL_D32(32)                                                \
                   : "r"(int{accumulate}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
    }                                                                                           \
  };

HADAL_DEFINE_NARROW(16, "%0,%1,%2,%3,%4,%5,%6,%7")
HADAL_DEFINE_NARROW(32, "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15")
HADAL_DEFINE_NARROW(48, "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" HADAL_TENS(1) ",%20,%21,%22,%23")
HADAL_DEFINE_NARROW(64, HADAL_FIRST30 ",%30,%31")
HADAL_DEFINE_NARROW(80, HADAL_FIRST30 HADAL_TENS(3))
HADAL_DEFINE_NARROW(96, HADAL_FIRST30 HADAL_TENS(3) ",%40,%41,%42,%43,%44,%45,%46,%47")
HADAL_DEFINE_NARROW(112, HADAL_FIRST30 HADAL_TENS(3) HADAL_TENS(4) ",%50,%51,%52,%53,%54,%55")
HADAL_DEFINE_NARROW(128, HADAL_FIRST60 ",%60,%61,%62,%63")

// Calls `visit` with the fewest columns that hold `tokens`, as a constant.
template <int kFewest = kColumnStep, int kMost = 128, typename Visitor>
__device__ HADAL_INLINE void VisitColumns(int tokens, const Visitor& visit) {
  constexpr int kMiddle = (kFewest + kMost - kColumnStep) / 2;
  if constexpr (kFewest == kMost) {
    visit(std::integral_constant<int, kMost>());
  } else if (tokens <= kMiddle) {
    VisitColumns<kFewest, kMiddle>(tokens, visit);
  } else {
    VisitColumns<kMiddle + kColumnStep, kMost>(tokens, visit);
  }
}

// Keeps the compiler from computing an operand after BeginWgmma().
__device__ inline void PinOperand(uint32_t (&a)[4]) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

}  // namespace hadal::gpu::sm90
