// Warps of 32 lanes, and NVIDIA's matrix fragments, on AMD's wavefronts of 64 (CDNA 2 and 3).
//
// A wavefront runs one warp, and two of its lanes, the twins, run each thread in step. Two warps
// would fill it, but they could take different branches, and a matrix instruction writes to all 64
// lanes whether they are active or not. Twins load and store the same bytes, so only atomics must
// tell them apart.
//
// Thread 4g + t of the warp is on lanes 16t + 4(g / 2) + g % 2 and two further. In that order
// MmaBf16's fragments are the matrix instruction's own, so no value moves between lanes.
//
// `Chip` is the hardware (instructions.cuh), or the model of it that warps_test.cc runs on a CPU.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#ifdef __HIP__
#define HADAL_DEVICE __device__
#else
#define HADAL_DEVICE
#endif

namespace hadal::gpu::amd {

inline constexpr int kWavefrontLanes = 64;
inline constexpr int kLanesPerThread = 2;
inline constexpr int kWarpThreads = kWavefrontLanes / kLanesPerThread;
inline constexpr int kTwinBit = 2;

constexpr int ThreadOnLane(int lane) { return (lane & 12) << 1 | (lane & 1) << 2 | lane >> 4; }
constexpr int FirstLaneOf(int thread) {
  return (thread & 3) << 4 | (thread & 24) >> 1 | (thread & 4) >> 2;
}

enum class MatrixType { kBf16, kF16 };

// The whole warp calls each of these together, except Once().
template <typename Chip>
struct Warps {
  HADAL_DEVICE static int Thread() { return ThreadOnLane(Chip::Lane()); }

  // The value that `thread` holds.
  template <typename T>
  HADAL_DEVICE static T Shuffle(T value, int thread) {
    auto words = std::bit_cast<std::array<uint32_t, sizeof(T) / 4>>(value);
    for (uint32_t& word : words) word = Chip::Permute(word, FirstLaneOf(thread));
    return std::bit_cast<T>(words);
  }

  // Bit i is thread i's vote.
  HADAL_DEVICE static uint32_t Ballot(bool vote) {
    return static_cast<uint32_t>(Chip::Ballot(Shuffle(uint32_t{vote}, Chip::Lane()) != 0));
  }

  // Runs an atomic operation in one twin, and gives both its 32-bit result.
  template <typename Operation>
  HADAL_DEVICE static auto Once(Operation operation) {
    decltype(operation()) result = {};
    if ((Chip::Lane() & kTwinBit) == 0) result = operation();
    return std::bit_cast<decltype(result)>(
        Chip::Permute(std::bit_cast<uint32_t>(result), Chip::Lane() & ~kTwinBit));
  }

  // The instruction multiplies 16 x 16 by 16 x 16. Its rows are b's 8 columns, each twice, and its
  // columns are 8 of a's rows, each twice.
  template <MatrixType kType>
  HADAL_DEVICE static void Mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    for (int half = 0; half < 2; ++half) {
      const float left = d[2 * half];
      const float right = d[2 * half + 1];
      const std::array<float, 4> sums =
          Chip::template Mfma<kType>({b0, b1}, {a[half], a[half + 2]}, {left, right, left, right});
      d[2 * half] = sums[0];
      d[2 * half + 1] = sums[1];
    }
  }

  // `row` is an address in shared memory.
  HADAL_DEVICE static void LoadMatrices(uint32_t (&out)[4], uint32_t row) {
    for (int i = 0; i < 4; ++i) {
      const uint32_t address = Shuffle(row, 8 * i + Thread() / 4) + Thread() % 4 * 4;
      out[i] = Chip::template LoadShared<uint32_t>(address);
    }
  }

  HADAL_DEVICE static void LoadMatricesTransposed(uint32_t (&out)[4], uint32_t row) {
    for (int i = 0; i < 4; ++i) {
      out[i] = 0;
      for (int half = 0; half < 2; ++half) {
        const uint32_t address = Shuffle(row, 8 * i + Thread() % 4 * 2 + half) + Thread() / 4 * 2;
        out[i] |= uint32_t{Chip::template LoadShared<uint16_t>(address)} << 16 * half;
      }
    }
  }

  HADAL_DEVICE static uint32_t TransposeFragment(uint32_t fragment) {
    const int column = Thread() / 4;
    const int upper = Thread() % 4 * 8 + column / 2;
    const int shift = column % 2 * 16;
    const uint32_t low = Shuffle(fragment, upper) >> shift & 0xffff;
    return low | Shuffle(fragment, upper + 4) >> shift << 16;
  }
};

}  // namespace hadal::gpu::amd
