// Fetches the same unit of all strips in half a tile with one instruction.
#pragma once

#include "backend/gpu/core/sm90.cuh"
#include "backend/gpu/core/unit_map.h"
#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu::sm90 {

// It must be part of a __grid_constant__. Strips past the last read as zero.
struct UnitBoxes {
  static UnitBoxes Of(const Stream& stream, const Gemm& gemm, int strips) {
    UnitBoxes boxes = {.parts = UnitParts(gemm.weight.unit_bytes)};
    for (int half = 0; half < 2 && !stream.measuring(); ++half) {
      const PackedMatrix& matrix = gemm.gated() && half == 1 ? gemm.up : gemm.weight;
      const Tensor units = Tensor::Dense(matrix.values, DType::kU8, matrix.strips(),
                                         int64_t{matrix.units_per_strip} * matrix.unit_bytes);
      // A routed tile may name any group that is not far.
      boxes.halves[half] =
          MapUnits(units, matrix.unit_bytes, gemm.routed() ? INT32_MAX : matrix.groups,
                   matrix.group_bytes, strips);
    }
    return boxes;
  }

  CUtensorMap halves[2];
  int parts;  // Of a unit.
};

// One lane of the warp starts a copy of the box at (part, strip, group), and makes `barrier` expect
// it.
__device__ inline void FetchUnits(void* shared, const CUtensorMap& map, int3 place, int bytes,
                                  Barrier& barrier) {
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff;"
      "@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%5], %6;"
      "@p cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
      "[%1, {0, %2, %3, %4}], [%5]; }" ::"r"(SharedAddress(shared)),
      "l"(&map), "r"(place.x), "r"(place.y), "r"(place.z), "r"(barrier.address()), "r"(bytes)
      : "memory");
}

}  // namespace hadal::gpu::sm90
