// There is no AMD card to test on, so this runs warps.h on a model of a wavefront, with one thread
// for each lane, and holds it to the layouts that nvidia/instructions.cuh describes.
#include "backend/gpu/amd/warps.h"

#include <gtest/gtest.h>

#include <atomic>
#include <barrier>
#include <cmath>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

#include "backend/gpu/amd/numbers.h"
#include "backend/gpu/amd/waves.h"
#include "base/numeric.h"
#include "base/portable.h"

namespace hadal::gpu::amd {
namespace {

using Pairs = std::array<uint32_t, 2>;

struct Wavefront {
  std::barrier<> step{kWavefrontLanes};
  std::array<uint32_t, kWavefrontLanes> posted = {};
  std::array<uint16_t, 1024> shared = {};
};

struct ModelChip {
  static inline thread_local Wavefront* wavefront;
  static inline thread_local int lane;

  static std::array<uint32_t, kWavefrontLanes> Gather(uint32_t value) {
    wavefront->posted[lane] = value;
    wavefront->step.arrive_and_wait();
    const auto all = wavefront->posted;
    wavefront->step.arrive_and_wait();
    return all;
  }

  static int Lane() { return lane; }
  static uint32_t Permute(uint32_t value, int source) { return Gather(value).at(source); }

  static uint64_t Ballot(bool vote) {
    uint64_t mask = 0;
    for (int i = 0; const uint32_t each : Gather(vote)) mask |= uint64_t{each} << i++;
    return mask;
  }

  template <typename T>
  static T LoadShared(uint32_t address) {
    T value;
    std::memcpy(&value, &wavefront->shared.at(address / 2), sizeof(T));
    return value;
  }

  // V_MFMA_F32_16X16X16_BF16, as AMD's matrix instruction calculator gives it for CDNA 2 and 3.
  // With k = 4 * (lane / 16) + i, value i of a lane is a[lane % 16][k], b[k][lane % 16] and
  // c[k][lane % 16].
  template <MatrixType kType>
  static std::array<float, 4> Mfma(Pairs a, Pairs b, std::array<float, 4> c) {
    const std::array all_a = {Gather(a[0]), Gather(a[1])};
    const std::array all_b = {Gather(b[0]), Gather(b[1])};
    const auto at = [](const auto& all, int index, int k) {
      return Bf16ToFloat(all[k / 2 % 2][k / 4 * 16 + index] >> k % 2 * 16);
    };
    for (int i = 0; i < 4; ++i) {
      for (int k = 0; k < 16; ++k) {
        c[i] += at(all_a, lane / 16 * 4 + i, k) * at(all_b, lane % 16, k);
      }
    }
    return c;
  }
};

using Warp = Warps<ModelChip>;

// Calls body(g, t) on both lanes of each thread 4g + t. Shared value i is i.
void RunWarp(const std::function<void(int g, int t)>& body) {
  Wavefront wavefront;
  for (size_t i = 0; i < wavefront.shared.size(); ++i) wavefront.shared[i] = i;
  std::vector<std::jthread> lanes;
  lanes.reserve(kWavefrontLanes);
  for (int lane = 0; lane < kWavefrontLanes; ++lane) {
    lanes.emplace_back([&, lane] {
      ModelChip::wavefront = &wavefront;
      ModelChip::lane = lane;
      body(Warp::Thread() / 4, Warp::Thread() % 4);
    });
  }
}

uint32_t Pair(uint32_t low, uint32_t high) { return low | high << 16; }

TEST(AmdWarps, EachThreadHasTwoLanes) {
  for (int thread = 0; thread < kWarpThreads; ++thread) {
    EXPECT_EQ(FirstLaneOf(thread) & kTwinBit, 0);
    EXPECT_EQ(ThreadOnLane(FirstLaneOf(thread)), thread);
    EXPECT_EQ(ThreadOnLane(FirstLaneOf(thread) | kTwinBit), thread);
  }
}

TEST(AmdWarps, ShufflesAndBallotsCountThreads) {
  RunWarp([](int g, int t) {
    const int thread = 4 * g + t;
    EXPECT_EQ(Warp::Shuffle(MixBits(thread), thread * 7 % 32), MixBits(thread * 7 % 32));
    EXPECT_EQ(Warp::Ballot((0x9234abc1U >> thread & 1) != 0), 0x9234abc1U);
  });
}

TEST(AmdWarps, AnAtomicRunsOnceAndBothTwinsSeeItsResult) {
  std::atomic<int> counter = 0;
  RunWarp([&](int, int) {
    const int ticket = Warp::Once([&] { return counter++; });
    EXPECT_EQ(ModelChip::Permute(ticket, ModelChip::lane ^ kTwinBit), ticket);
  });
  EXPECT_EQ(counter, kWarpThreads);
}

TEST(AmdWarps, MmaTakesNvidiasFragmentsAndKeepsANanInItsRow) {
  // Small integers, so that the sums are exact.
  const auto value = [](int seed) { return static_cast<float>(MixBits(seed) % 15) - 7; };
  const auto a = [&](int row, int k) { return row == 11 ? NAN : value(16 * row + k); };
  const auto b = [&](int column, int k) { return value(1000 + 16 * column + k); };
  const auto pair = [](const auto& matrix, int index, int k) {
    return Pair(FloatToBf16(matrix(index, k)), FloatToBf16(matrix(index, k + 1)));
  };
  RunWarp([&](int g, int t) {
    float d[4] = {1, 2, 3, 4};
    Warp::Mma<MatrixType::kBf16>(d,
                                 {pair(a, g, 2 * t), pair(a, g + 8, 2 * t), pair(a, g, 2 * t + 8),
                                  pair(a, g + 8, 2 * t + 8)},
                                 pair(b, g, 2 * t), pair(b, g, 2 * t + 8));
    for (int i = 0; i < 4; ++i) {
      float expected = i + 1;
      for (int k = 0; k < 16; ++k) expected += a(g + i / 2 * 8, k) * b(2 * t + i % 2, k);
      EXPECT_TRUE(std::isnan(expected) ? std::isnan(d[i]) : d[i] == expected) << g << t << i;
    }
  });
}

TEST(AmdWaves, EveryLaneBringsItsOwnWeightsAndGetsItsOwnSums) {
  using Wave = Waves<ModelChip>;
  // Small integers, so that the sums are exact.
  const auto value = [](int seed) { return static_cast<float>(MixBits(seed) % 15) - 7; };
  const auto weight = [&](int row, int col) { return value(128 * row + col); };
  const auto input = [&](int token, int col) { return value(5000 + 128 * token + col); };
  std::array<std::array<float, kWaveRows>, kWaveRows> products = {};
  RunWarp([&](int, int) {
    uint32_t weights[kQuarterPairs];
    uint32_t inputs[kQuarterPairs];
    for (int i = 0; i < kQuarterPairs; ++i) {
      const auto pair = [col = 32 * Wave::Quarter() + 2 * i](const auto& matrix) {
        return Pair(FloatToBf16(matrix(Wave::Row(), col)),
                    FloatToBf16(matrix(Wave::Row(), col + 1)));
      };
      weights[i] = pair(weight);
      inputs[i] = pair(input);
    }
    float sums[4] = {0.5F, 0.5F, 0.5F, 0.5F};
    Wave::Multiply<MatrixType::kBf16>(sums, weights, inputs);
    for (int i = 0; i < 4; ++i) products.at(Wave::FirstSumRow() + i).at(Wave::Row()) = sums[i];
  });
  for (int row = 0; row < kWaveRows; ++row) {
    for (int token = 0; token < kWaveRows; ++token) {
      float expected = 0.5F;
      for (int col = 0; col < 128; ++col) expected += weight(row, col) * input(token, col);
      EXPECT_EQ(products[row][token], expected) << row << ", " << token;
    }
  }
}

TEST(AmdWarps, LoadsAndTransposesMatrices) {
  const auto start = [](int matrix, int row) { return (8 * matrix + row) * 5 % 32 * 24; };
  RunWarp([&](int g, int t) {
    const uint32_t address = 2 * start(g / 2, g % 2 * 4 + t);
    uint32_t plain[4];
    uint32_t transposed[4];
    Warp::LoadMatrices(plain, address);
    Warp::LoadMatricesTransposed(transposed, address);
    for (int i = 0; i < 4; ++i) {
      EXPECT_EQ(plain[i], Pair(start(i, g) + 2 * t, start(i, g) + 2 * t + 1));
      EXPECT_EQ(transposed[i], Pair(start(i, 2 * t) + g, start(i, 2 * t + 1) + g));
      EXPECT_EQ(Warp::TransposeFragment(plain[i]), transposed[i]);
    }
  });
}

TEST(AmdNumbers, RoundAsTheReferenceDoes) {
  // Every BF16 value, which includes E4M3's ties, with its neighbours and BF16's own tie.
  for (uint32_t high = 0; high <= 0xffff; ++high) {
    for (const uint32_t low : {0, 1, 0x7fff, 0x8000, 0xffff}) {
      const auto value = std::bit_cast<float>(high << 16 | low);
      if (std::isnan(value)) continue;
      ASSERT_EQ(RoundToBf16(value), FloatToBf16(value)) << value;
      ASSERT_EQ(RoundToE4m3(value), FloatToE4m3(value)) << value;
    }
  }
  EXPECT_TRUE(std::isnan(Bf16ToFloat(RoundToBf16(NAN))));
  EXPECT_TRUE(std::isnan(E4m3ToFloat(RoundToE4m3(NAN))));
}

TEST(AmdNumbers, WidenEveryE4m3Exactly) {
  const uint32_t correction = FloatToBf16(0x1p120F);
  for (uint32_t code = 0; code < 0x7f; ++code) {
    const uint32_t pair =
        MultiplyExactly(PlaceE4m3(Pair(code, code | 0x80)), Pair(correction, correction));
    EXPECT_EQ(LowBf16(pair), E4m3ToFloat(code));
    EXPECT_EQ(HighBf16(pair), -E4m3ToFloat(code));
  }
}

}  // namespace
}  // namespace hadal::gpu::amd
