// Seeded test data that is the same on every platform.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "backend/matrix.h"
#include "base/portable.h"

namespace hadal::blocks {
class RandomBlocks;
}

namespace hadal::suite {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(MixBits(seed)) {}

  uint64_t Bits() { return MixBits(state_++); }
  int Below(int limit) { return static_cast<int>(Bits() % limit); }
  float Normal();  // Nearly so, and exact in BF16.

  std::vector<int32_t> Integers(int count, int limit);
  std::vector<int32_t> Permutation(int count);
  std::vector<int32_t> AscendingSubset(int count, int limit);

 private:
  uint64_t state_;
};

// Weights as a checkpoint might hold them: unaligned, strided, and with scales that differ enough
// for a misplaced one to show.
class RandomWeights {
 public:
  RandomWeights(const MatrixShape& shape, float deviation, Random& random);
  StoredMatrix Group(int group) const;

 private:
  StoredMatrix first_group_;
  std::vector<std::byte> values_;
  std::vector<std::byte> scales_;
  std::shared_ptr<const blocks::RandomBlocks> blocks_;
};

}  // namespace hadal::suite
