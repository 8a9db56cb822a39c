// Hopper's matrix kernel for many tokens.
#pragma once

#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu::sm90 {

enum class Operand { kBf16, kF16, kE4m3 };

// Gemm::x in the type that the tensor cores take.
struct TiledInput {
  Operand operand = Operand::kBf16;
  const std::byte* data = nullptr;
  int64_t stride_bytes = 0;
  const float* scales = nullptr;  // kE4m3: [blocks of 128 columns, rows]
};

Operand OperandFor(const Gemm& gemm);

// Converts `x`, if it has to, into memory from `scratch`.
TiledInput PrepareInput(Stream& stream, Scratch& scratch, const Tensor& x, Operand operand);

// Takes every element but kSplitF32. Routed tiles have a capacity of kTileTokens.
void TiledGemm(Stream& stream, const Gemm& gemm, const TiledInput& input);

}  // namespace hadal::gpu::sm90
