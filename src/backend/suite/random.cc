#include "backend/suite/random.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/numeric.h"
#include "checkpoint/blocks/values.h"

namespace hadal::suite {
namespace {

// To save time, groups are overlapping windows on one run of random elements, this far apart.
constexpr int kGroupShift = 37;

// Elements drawn from a pool of make()'s results. They start at byte 1.
template <typename Make>
std::vector<std::byte> UnalignedElements(int64_t count, Random& random, Make make) {
  std::array<decltype(make()), 4096> pool;
  std::ranges::generate(pool, make);
  std::vector<std::byte> bytes(1 + count * sizeof(pool[0]));
  uint64_t bits = 0;
  for (int64_t i = 0; i < count; ++i) {
    bits = i % 4 == 0 ? random.Bits() : bits >> 16;
    std::memcpy(&bytes[1 + i * sizeof(pool[0])], &pool[bits % pool.size()], sizeof(pool[0]));
  }
  return bytes;
}

int ValueBytes(WeightFormat format) { return std::max(TraitsOf(format).value_bits / 8, 1); }

}  // namespace

float Random::Normal() {
  const uint64_t bits = Bits();
  const int sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
  return Bf16ToFloat(FloatToBf16(static_cast<float>(sum - 2 * 0xffff) / 37837));
}

std::vector<int32_t> Random::Integers(int count, int limit) {
  std::vector<int32_t> integers(count);
  for (int32_t& integer : integers) integer = Below(limit);
  return integers;
}

std::vector<int32_t> Random::Permutation(int count) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int i = count - 1; i > 0; --i) std::swap(order[i], order[Below(i + 1)]);
  return order;
}

std::vector<int32_t> Random::AscendingSubset(int count, int limit) {
  std::vector<int32_t> subset;
  for (int i = 0; i < limit; ++i) {
    if (Below(limit - i) < count - std::ssize(subset)) subset.push_back(i);
  }
  return subset;
}

RandomWeights::RandomWeights(const MatrixShape& shape, float deviation, Random& random) {
  const FormatTraits& traits = TraitsOf(shape.format);
  StoredMatrix& stored = first_group_;
  stored = {.format = shape.format, .rows = shape.rows, .cols = shape.cols};
  stored.row_stride_bytes = shape.cols * traits.value_bits / 8 + 4;
  const auto fill = [&](auto make) {
    const int64_t count = shape.rows * stored.row_stride_bytes / ValueBytes(shape.format);
    values_ = UnalignedElements(count + shape.groups * kGroupShift, random, make);
    stored.values = &values_[1];
  };
  float scale = 1;
  switch (shape.format) {
    case WeightFormat::kF32:
      fill([&] { return deviation * random.Normal(); });
      return;
    case WeightFormat::kBf16:
      fill([&] { return FloatToBf16(deviation * random.Normal()); });
      return;
    case WeightFormat::kF16:
      fill([&] { return FloatToF16(deviation * random.Normal()); });
      return;
    case WeightFormat::kMxfp4:
      fill([&] { return static_cast<uint8_t>(random.Bits()); });
      scale = deviation / 3;
      break;
    case WeightFormat::kFp8Block:
    case WeightFormat::kFp8SmallBlock:
    case WeightFormat::kFp8Channel:
      // Some of the values are subnormal.
      fill([&] { return FloatToE4m3((random.Below(16) == 0 ? 0.01F : 128) * random.Normal()); });
      scale = deviation / 128;
      break;
    default:
      // Each group starts a row further, and a row a block further than it must.
      blocks_ = std::make_shared<blocks::RandomBlocks>(shape.format, shape.rows + shape.groups,
                                                       shape.cols + traits.col_multiple,
                                                       random.Bits(), deviation, 2);
      stored = blocks_->matrix().Rows(0, shape.rows).Cols(0, shape.cols);
      return;
  }

  stored.scale_stride = 1 + (traits.scale_cols > 0 ? CeilDiv(shape.cols, traits.scale_cols) : 0);
  const int64_t count =
      CeilDiv(shape.rows, traits.scale_rows) * stored.scale_stride + shape.groups * kGroupShift;
  const auto any_scale = [&] { return scale * std::exp2(random.Normal() / 2 - 0.2F); };
  if (shape.format == WeightFormat::kMxfp4 || shape.format == WeightFormat::kFp8SmallBlock ||
      random.Below(3) == 0) {
    stored.scale_dtype = DType::kE8m0;
    // In MXFP4 a few blocks are far smaller than their neighbours.
    int index = 0;
    scales_ = UnalignedElements(count, random, [&] {
      const bool small = shape.format == WeightFormat::kMxfp4 && ++index % 29 == 0;
      return CeilToE8m0(std::ldexp(0.7F * any_scale(), small ? -(index % 40) : 0));
    });
  } else {
    scales_ = UnalignedElements(count, random, any_scale);
  }
  stored.scales = &scales_[1];
}

StoredMatrix RandomWeights::Group(int group) const {
  StoredMatrix stored = first_group_;
  if (blocks_) {
    stored = blocks_->matrix().Rows(group, stored.rows).Cols(0, stored.cols);
    stored.tensor_scale *= 1 + 0.1F * (group % 5);
    return stored;
  }
  stored.values += group * kGroupShift * ValueBytes(stored.format);
  if (!scales_.empty()) stored.scales += group * kGroupShift * ElementBytes(stored.scale_dtype);
  return stored;
}

}  // namespace hadal::suite
