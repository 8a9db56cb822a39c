// The portable matrix kernel. It is built for few tokens, and handles any number.
#pragma once

#include <span>

#include "backend/gpu/gemm/gemm.h"

namespace hadal::gpu {

// Whether StreamGemms can apply a norm to the input of these itself.
bool CanNormaliseWhileStreaming(const Stream& stream, std::span<const Gemm> gemms);

// All products in one launch. Routed ones must have tiles of one capacity, at most
// kMaxStreamedTokens. Blocks start in the order of `gemms`.
void StreamGemms(Stream& stream, std::span<const Gemm> gemms, const InputNorm& input);

// As RunChainedGemms, in two launches.
void StreamChainedGemms(Stream& stream, std::span<const Gemm> first, std::span<const Gemm> second);

}  // namespace hadal::gpu
