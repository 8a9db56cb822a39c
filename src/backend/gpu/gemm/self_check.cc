#include "backend/gpu/gemm/self_check.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <memory>
#include <vector>

#include "backend/gpu/gemm/gemm.h"
#include "backend/gpu/gemm/weights.h"
#include "base/log.h"
#include "base/numeric.h"

namespace hadal::gpu {
namespace {

// No edge of these is a tile's, and the stages go round.
constexpr int kTrialTokens = 150;
constexpr int kTrialRows = 200;
constexpr int kTrialCols = 928;
constexpr int kTrialExperts = 2;
// Rounding the inputs to E4M3 leaves 0.027 of the sums' deviation in each, and so 0.2 is over seven
// times that.
constexpr float kLargestTrialError = 0.2F;

struct Trial {
  TileKernel ChipKernels::* kernel;  // Null: the pair that takes all products.
  WeightFormat format;
  int capacity;  // Of the experts' tiles.
};

// Each way of decoding that a chip has, and for AMD's the sums that wavefronts share.
constexpr std::array<Trial, 9> kTrials = {{
    {&ChipKernels::fp8_tiles, WeightFormat::kFp8Block, kTileTokens},
    {&ChipKernels::mxfp4_tiles, WeightFormat::kMxfp4, kTileTokens},
    {&ChipKernels::nvfp4_tiles, WeightFormat::kNvfp4, kTileTokens},
    {nullptr, WeightFormat::kBf16, kTileTokens},
    {nullptr, WeightFormat::kFp8Block, kTileTokens},
    {nullptr, WeightFormat::kF16, 32},
    {nullptr, WeightFormat::kQ8Zero, 32},
    {nullptr, WeightFormat::kFp8Block, 8},
    {nullptr, WeightFormat::kMxfp4, 16},
}};

std::shared_ptr<void> AllocateForTrial(size_t bytes) {
  void* memory = nullptr;
  CheckCuda(cudaMalloc(&memory, bytes));
  return {memory, [](void* data) { cudaFree(data); }};
}

// The tokens go to two experts in turn, `capacity` at a time. Inputs and sums both have a deviation
// of about 1, and an output that is not written is no number.
std::vector<float> TrialProduct(Stream& stream, WeightFormat format, int capacity, int tile_rows) {
  std::vector<uint16_t> inputs(kTrialTokens * kTrialCols);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const float range = 0.5F + 0.5F * static_cast<float>(MixBits(i / 32) % 5);
    inputs[i] = FloatToBf16(range * (static_cast<float>(MixBits(~i) >> 40) * 0x1p-23F - 1));
  }
  std::vector<ExpertTile> tiles;
  for (int row = 0; row < kTrialTokens; row += tile_rows) {
    tiles.push_back({.expert = row / capacity % kTrialExperts,
                     .first_row = row,
                     .rows = std::min(tile_rows, kTrialTokens - row)});
  }
  std::vector<float> sums(kTrialTokens * kTrialRows, NAN);
  const auto upload = [&](const auto& values) {
    const size_t bytes = values.size() * sizeof(values[0]);
    std::shared_ptr<void> copy = AllocateForTrial(bytes);
    CheckCuda(
        cudaMemcpyAsync(copy.get(), values.data(), bytes, cudaMemcpyDefault, stream.handle()));
    return copy;
  };
  const MatrixShape shape = {format, kTrialExperts, kTrialRows, kTrialCols};
  const std::shared_ptr<void> weights = AllocateForTrial(PackedBytes(shape));
  const std::shared_ptr<void> x = upload(inputs);
  const std::shared_ptr<void> routing = upload(tiles);
  const std::shared_ptr<void> out = upload(sums);
  FillMatrix(stream, {shape, weights.get()}, 1, 1 / std::sqrt(float{kTrialCols}));
  // Kernels read weights without waiting for the kernel ahead.
  CheckCuda(cudaStreamSynchronize(stream.handle()));
  const Gemm gemm = {.weight = Packed({shape, weights.get()}),
                     .x = Tensor::Dense(x.get(), DType::kBf16, kTrialTokens, kTrialCols),
                     .out = Tensor::Dense(out.get(), DType::kF32, kTrialTokens, kTrialRows),
                     .routing = {.tiles = static_cast<const ExpertTile*>(routing.get()),
                                 .count = static_cast<int>(tiles.size()),
                                 .capacity = tile_rows},
                     .allow_fp8_input = true};
  RunGemms(stream, {&gemm, 1});
  CheckCuda(cudaMemcpyAsync(sums.data(), out.get(), sums.size() * sizeof(float), cudaMemcpyDefault,
                            stream.handle()));
  CheckCuda(cudaStreamSynchronize(stream.handle()));
  return sums;
}

}  // namespace

void CheckChipKernels(Stream& stream) {
  const auto start = std::chrono::steady_clock::now();
  ChipKernels kept = stream.chip();
  stream.ReserveScratch(size_t{1} << 20);
  for (const auto& [kernel, format, capacity] : kTrials) {
    if (kernel != nullptr ? kept.*kernel == nullptr : kept.run_gemms == nullptr) continue;
    // By the streaming kernel, which every chip has and which shares the least with the others.
    stream.set_chip(kPortableKernels);
    const std::vector<float> expected =
        TrialProduct(stream, format, capacity, std::min(capacity, kMaxStreamedTokens));
    stream.set_chip(kept);
    const std::vector<float> actual = TrialProduct(stream, format, capacity, capacity);
    int num_wrong = 0;
    for (size_t i = 0; i < actual.size(); ++i)
      num_wrong += !(std::fabs(actual[i] - expected[i]) <= kLargestTrialError);
    if (num_wrong == 0) continue;
    Log(LogLevel::kWarning,
        "this GPU's own kernel for {} got {} of {} test results wrong, so the slower portable one "
        "is used; please report this",
        TraitsOf(format).name, num_wrong, actual.size());
    if (kernel != nullptr) {
      kept.*kernel = nullptr;
    } else {
      kept.takes_gemm = nullptr;
      kept.run_gemms = nullptr;
    }
  }
  stream.set_chip(kept);
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  Log(LogLevel::kDebug, "checked the {} kernels in {:.0f} ms", kept.name, took.count());
}

}  // namespace hadal::gpu
