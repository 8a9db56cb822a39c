// The kernel of streaming.cuh with every decoder in it. The others stay small without them.
#include "backend/gpu/gemm/streaming.cuh"
#include "backend/gpu/gemm/sub_block_ring.cuh"

namespace hadal::gpu::streaming {

Kernel KernelForSubBlocks(int tile_tokens, bool two_strips) {
  return KernelFor<SubBlockRing>(tile_tokens, two_strips);
}

}  // namespace hadal::gpu::streaming
