#include "model/engram/hashing.h"

#include <bit>

namespace hadal {
namespace {

using Uint128 = __uint128_t;

// One of the two chains of hashes in NumPy's SeedSequence.
class SeedScrambler {
 public:
  SeedScrambler(uint32_t constant, uint32_t step) : constant_(constant), step_(step) {}

  uint32_t operator()(uint32_t value) {
    value ^= constant_;
    constant_ *= step_;
    value *= constant_;
    return value ^ value >> 16;
  }

 private:
  uint32_t constant_;
  uint32_t step_;
};

// What SeedSequence makes of a seed, as two numbers of 128 bits.
std::array<Uint128, 2> SpreadSeed(uint32_t seed) {
  SeedScrambler into_pool(0x43b0d7e5, 0x931e8875);
  std::array<uint32_t, 4> pool = {seed};
  for (uint32_t& word : pool) word = into_pool(word);
  for (size_t from = 0; from < pool.size(); ++from) {
    for (size_t to = 0; to < pool.size(); ++to) {
      if (to == from) continue;
      const uint32_t mixed = 0xca01f9dd * pool[to] - 0x4973f715 * into_pool(pool[from]);
      pool[to] = mixed ^ mixed >> 16;
    }
  }
  SeedScrambler out_of_pool(0x8b51f9dd, 0x58f38ded);
  constexpr std::array kShifts = {64, 96, 0, 32};
  std::array<Uint128, 2> numbers = {};
  for (Uint128& number : numbers) {
    for (size_t i = 0; i < pool.size(); ++i) number |= Uint128{out_of_pool(pool[i])} << kShifts[i];
  }
  return numbers;
}

class Pcg64 {
 public:
  explicit Pcg64(uint32_t seed) {
    const auto [start, stream] = SpreadSeed(seed);
    increment_ = 2 * stream + 1;
    state_ = start + increment_;
    Next();
  }

  // Lemire's method, without bias.
  uint64_t Below(uint64_t bound) {
    while (true) {
      const Uint128 product = Uint128{Next()} * bound;
      if (static_cast<uint64_t>(product) >= -bound % bound) return product >> 64;
    }
  }

 private:
  uint64_t Next() {
    constexpr Uint128 kMultiplier = Uint128{0x2360ed051fc65da4} << 64 | 0x4385df649fccf645;
    state_ = state_ * kMultiplier + increment_;
    return std::rotr(static_cast<uint64_t>(state_ >> 64 ^ state_), static_cast<int>(state_ >> 122));
  }

  Uint128 state_;
  Uint128 increment_;
};

}  // namespace

int32_t NextPrime(int32_t number) {
  for (int32_t candidate = number + 1;; ++candidate) {
    int32_t divisor = 2;
    while (divisor * divisor <= candidate && candidate % divisor != 0) ++divisor;
    if (divisor * divisor > candidate) return candidate;
  }
}

std::array<uint64_t, kMaxNgram> NgramMultipliers(int layer, int num_classes) {
  Pcg64 generator(10007 * layer);
  std::array<uint64_t, kMaxNgram> multipliers;
  for (uint64_t& multiplier : multipliers) {
    multiplier = 2 * generator.Below(INT64_MAX / num_classes / 2) + 1;
  }
  return multipliers;
}

}  // namespace hadal
