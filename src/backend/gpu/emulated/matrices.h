// The tensor cores' instructions for a whole warp, each a Finish. nvidia/instructions.cuh gives
// their layouts.
#pragma once

#include <array>
#include <cstdint>

namespace hadal::gpu::emulated {

struct MmaSlot {
  std::array<float, 4> d;
  std::array<uint32_t, 4> a;
  std::array<uint32_t, 2> b;
};
void FinishMmaBf16(void* const* slots);
void FinishMmaF16(void* const* slots);

struct LoadSlot {
  const void* row;
  std::array<uint32_t, 4> out;
};
void FinishLoad(void* const* slots);
void FinishTransposedLoad(void* const* slots);

// Its slots are uint32_t.
void FinishTranspose(void* const* slots);

}  // namespace hadal::gpu::emulated
