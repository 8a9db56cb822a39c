// Puts weights into the layout of packed_layout.h. Both calls wait for their work, because later
// kernels fetch weights before they wait for the kernels ahead of them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/gpu/core/stream.h"
#include "backend/matrix.h"

namespace hadal::gpu {

// `stored` passes through `transit`, device memory of kTransitBytes.
inline constexpr size_t kTransitBytes = size_t{8} << 20;
void LoadMatrix(Stream& stream, const Matrix& matrix, int group, const StoredMatrix& stored,
                std::byte* transit);

void FillMatrix(Stream& stream, const Matrix& matrix, uint64_t seed, float deviation);

}  // namespace hadal::gpu
