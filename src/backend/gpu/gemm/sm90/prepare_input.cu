#include "backend/gpu/gemm/elements.cuh"
#include "backend/gpu/gemm/sm90/tiled.h"
#include "base/numeric.h"

namespace hadal::gpu::sm90 {
namespace {

constexpr int kThreads = 256;

// One thread for each eight values, so 16 lanes share an E4M3 scale. Rows are padded with zeros to
// `chunks` of eight. Bound by memory.
template <Operand kOperand>
__global__ void ConvertInputKernel(Tensor x, int chunks, std::byte* out, float* scales) {
  BeginKernel();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = index / chunks;
  const int col = index % chunks * 8;
  float v[8] = {};
  if (row < x.rows && col < x.cols) Load8(x.Row<Bf16>(row) + col, v);
  if constexpr (kOperand == Operand::kF16) {
    if (row >= x.rows) return;
    reinterpret_cast<uint4*>(out)[index] = {PackF16(v[0], v[1]), PackF16(v[2], v[3]),
                                            PackF16(v[4], v[5]), PackF16(v[6], v[7])};
  } else {
    float largest = 1e-4F;
    for (const float value : v) largest = fmaxf(largest, fabsf(value));
    largest = WaveMax<kFp8BlockSize / 8>(largest);
    if (row >= x.rows) return;
    for (float& value : v) value *= kE4m3Max / largest;
    reinterpret_cast<uint2*>(out)[index] = {PackE4m3(v[0], v[1], v[2], v[3]),
                                            PackE4m3(v[4], v[5], v[6], v[7])};
    if (col % kFp8BlockSize == 0) scales[col / kFp8BlockSize * x.rows + row] = largest / kE4m3Max;
  }
}

}  // namespace

Operand OperandFor(const Gemm& gemm) {
  if (gemm.weight.element == Element::kF16) return Operand::kF16;
  const bool fp8_blocks =
      gemm.weight.element == Element::kE4m3 && gemm.weight.row_scales == nullptr;
  return fp8_blocks && gemm.allow_fp8_input ? Operand::kE4m3 : Operand::kBf16;
}

TiledInput PrepareInput(Stream& stream, Scratch& scratch, const Tensor& x, Operand operand) {
  if (operand == Operand::kBf16) {
    return {operand, static_cast<const std::byte*>(x.data), x.stride * ElementBytes(x.dtype)};
  }
  const bool narrow = operand == Operand::kE4m3;
  const int64_t cols = RoundUp(x.cols, kFp8BlockSize);
  const int64_t stride_bytes = narrow ? cols : 2 * cols;
  std::byte* data = scratch.Take<std::byte>(x.rows * stride_bytes);
  float* scales = narrow ? scratch.Take<float>(x.rows * cols / kFp8BlockSize) : nullptr;
  stream.Launch(narrow ? ConvertInputKernel<Operand::kE4m3> : ConvertInputKernel<Operand::kF16>,
                {.grid = dim3(CeilDiv(x.rows * cols / 8, kThreads)), .block = kThreads}, x,
                cols / 8, data, scales);
  return {operand, data, stride_bytes, scales};
}

}  // namespace hadal::gpu::sm90
