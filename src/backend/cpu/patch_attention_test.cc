#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/reference/reference_backend.h"
#include "backend/vision_ops.h"

namespace hadal {
namespace {

std::vector<float> AttendToRandomPatches(Backend& backend, int across, int down, int head_dim) {
  const int patches = across * down;
  const int width = 2 * head_dim;
  std::mt19937 random(patches);
  std::normal_distribution<float> normal(0, 1.5F);
  std::vector<float> qkv(patches * 3 * width), frequencies(head_dim / 4), out(patches * width, NAN);
  std::ranges::generate(qkv, [&] { return normal(random); });
  std::ranges::generate(frequencies, [&] { return normal(random); });
  const auto attend = [&] {
    backend.vision().PatchAttention(
        {.qkv = Tensor::Dense(qkv.data(), DType::kF32, patches, 3 * width),
         .across = across,
         .head_dim = head_dim,
         .frequencies = frequencies.data(),
         .out = Tensor::Dense(out.data(), DType::kF32, patches, width)});
  };
  backend.ReserveScratch(backend.MeasureScratch(attend));
  attend();
  return out;
}

TEST(PatchAttentionTest, TheCpuGivesTheReferenceAcrossTileEdges) {
  for (const auto [across, down, head_dim] :
       {std::array{1, 1, 64}, {8, 8, 128}, {97, 1, 64}, {13, 17, 20}, {1, 192, 64}}) {
    const auto wanted = AttendToRandomPatches(*CreateReferenceBackend(), across, down, head_dim);
    const auto found = AttendToRandomPatches(*CreateCpuBackend(2), across, down, head_dim);
    for (size_t i = 0; i < wanted.size(); ++i) {
      // Both are float32, and differ in the order of their sums.
      ASSERT_NEAR(found[i], wanted[i], 1e-4) << across << " x " << down << ", value " << i;
    }
  }
}

}  // namespace
}  // namespace hadal
