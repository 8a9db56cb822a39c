#include "backend/gpu/gemm/self_check.h"

#include <cmath>
#include <memory>
#include <vector>

#include "backend/gpu/gemm/mma_tiles.h"
#include "backend/gpu/gemm/weights.h"
#include "base/log.h"
#include "base/numeric.h"

namespace hadal::gpu {
namespace {

// No edge of these is a tile's, and the stages go round.
constexpr int kTrialTokens = 150;
constexpr int kTrialRows = 200;
constexpr int kTrialCols = 672;
// Rounding the inputs to E4M3 leaves 0.027 of the sums' deviation in each, and so 0.2 is over seven
// times that.
constexpr float kLargestTrialError = 0.2F;

struct Trial {
  TileKernel ChipKernels::* kernel;
  WeightFormat format;
};

std::shared_ptr<void> AllocateForTrial(size_t bytes) {
  void* memory = nullptr;
  CheckCuda(cudaMalloc(&memory, bytes));
  return {memory, [](void* data) { cudaFree(data); }};
}

// Inputs and sums both have a deviation of about 1. An output that is not written is no number.
std::vector<float> TrialProduct(Stream& stream, WeightFormat format) {
  std::vector<uint16_t> inputs(kTrialTokens * kTrialCols);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const float range = 0.5F + 0.5F * static_cast<float>(MixBits(i / 96) % 5);
    inputs[i] = FloatToBf16(range * (static_cast<float>(MixBits(~i) >> 40) * 0x1p-23F - 1));
  }
  std::vector<float> sums(kTrialTokens * kTrialRows, NAN);
  const auto upload = [&](const auto& values) {
    const size_t bytes = values.size() * sizeof(values[0]);
    std::shared_ptr<void> copy = AllocateForTrial(bytes);
    CheckCuda(
        cudaMemcpyAsync(copy.get(), values.data(), bytes, cudaMemcpyDefault, stream.handle()));
    return copy;
  };
  const MatrixShape shape = {format, 1, kTrialRows, kTrialCols};
  const std::shared_ptr<void> weights = AllocateForTrial(PackedBytes(shape));
  const std::shared_ptr<void> x = upload(inputs);
  const std::shared_ptr<void> out = upload(sums);
  FillMatrix(stream, {shape, weights.get()}, 1, 1 / std::sqrt(float{kTrialCols}));
  RunTiles(stream, {.weight = Packed({shape, weights.get()}),
                    .x = Tensor::Dense(x.get(), DType::kBf16, kTrialTokens, kTrialCols),
                    .out = Tensor::Dense(out.get(), DType::kF32, kTrialTokens, kTrialRows),
                    .allow_fp8_input = true});
  CheckCuda(cudaMemcpyAsync(sums.data(), out.get(), sums.size() * sizeof(float), cudaMemcpyDefault,
                            stream.handle()));
  CheckCuda(cudaStreamSynchronize(stream.handle()));
  return sums;
}

}  // namespace

void CheckChipKernels(Stream& stream) {
  ChipKernels kept = stream.chip();
  stream.ReserveScratch(size_t{1} << 20);
  for (const auto& [kernel, format] : {Trial{&ChipKernels::fp8_tiles, WeightFormat::kFp8Block},
                                       Trial{&ChipKernels::mxfp4_tiles, WeightFormat::kMxfp4}}) {
    stream.set_chip(kPortableKernels);
    const std::vector<float> expected = TrialProduct(stream, format);
    stream.set_chip(kept);
    const std::vector<float> actual = TrialProduct(stream, format);
    int num_wrong = 0;
    for (size_t i = 0; i < actual.size(); ++i)
      num_wrong += !(std::fabs(actual[i] - expected[i]) <= kLargestTrialError);
    if (num_wrong == 0) continue;
    Log(LogLevel::kWarning,
        "this GPU's own kernel for {} got {} of {} test results wrong, so the slower portable one "
        "is used; please report this",
        TraitsOf(format).name, num_wrong, actual.size());
    kept.*kernel = nullptr;
  }
  stream.set_chip(kept);
}

}  // namespace hadal::gpu
