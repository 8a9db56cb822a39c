#include "checkpoint/blocks/values.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "checkpoint/blocks/codebooks.h"

namespace hadal::blocks {
namespace {

template <WeightFormat kFormat>
[[gnu::noinline]] void DecodeValuesAs(const SubBlock<uint32_t>& sub, float* out) {
  constexpr BlockType kType = TypeOf(kFormat);
  constexpr OneLane kLane;
  uint32_t words[8];
  DecodeCodes<kFormat>(kLane, sub, words);
  const auto codes = std::bit_cast<std::array<uint8_t, kSubBlockCols>>(words);
  const Scale<float> head = DecodeHead<kFormat>(kLane, sub.head);
  for (int part = 0; part < kType.num_scales(); ++part) {
    const auto [scale, minimum] = DecodeScale<kFormat>(kLane, sub, head, part);
    for (int col = part * kType.scale_cols; col < (part + 1) * kType.scale_cols; ++col) {
      out[col] = scale * static_cast<float>(codes[col] - kType.zero) + minimum;
    }
  }
}

// With D at 1: the M that centres random values, and their deviation then.
struct RandomSpread {
  float m = 0;
  float deviation = 0;
};

RandomSpread MeasureRandomBlocks(WeightFormat format) {
  constexpr int kSamples = 2048;
  const BlockType type = TypeOf(format);
  const auto moments = [&](uint32_t head) {
    std::array<double, 2> sums = {};
    uint64_t counter = 0;
    for (int sample = 0; sample < kSamples; ++sample) {
      SubBlock<uint32_t> sub = {.head = head};
      for (uint32_t& word : sub.words) word = MixBits(counter++);
      sub.side = MixBits(counter++) & ((1U << type.side_bits) - 1);
      std::array<float, kSubBlockCols> values;
      DecodeValues(format, sub, values.data());
      for (const double value : values) sums = {sums[0] + value, sums[1] + value * value};
    }
    return std::array{sums[0] / kSamples / kSubBlockCols, sums[1] / kSamples / kSubBlockCols};
  };
  uint32_t head = type.head == Head::kExponent ? 127
                  : type.head == Head::kTensor ? std::bit_cast<uint32_t>(1.0F)
                                               : FloatToF16(1);
  RandomSpread spread;
  if (type.has_minimums()) {
    spread.m = static_cast<float>(-moments(head)[0] / moments(head << 16)[0]);
    head |= uint32_t{FloatToF16(spread.m)} << 16;
  }
  spread.deviation = static_cast<float>(std::sqrt(moments(head)[1]));
  return spread;
}

void WriteHead(WeightFormat format, uint32_t head, std::byte* block) {
  const BlockType type = TypeOf(format);
  std::byte* at = block + type.head_offset;
  if (format == WeightFormat::kIq1M) {
    for (int i = 0; i < 4; ++i) {
      at[2 * i + 1] = (at[2 * i + 1] & std::byte{15}) | static_cast<std::byte>(head >> 4 * i << 4);
    }
  } else if (type.head != Head::kTensor) {
    std::memcpy(at, &head, type.head_bytes());
  }
}

}  // namespace

constinit const Codebooks kCodebooks = SpreadCodebooks();

void DecodeValues(WeightFormat format, const SubBlock<uint32_t>& sub, float* out) {
  Visit(format, [&](auto constant) { DecodeValuesAs<constant.value>(sub, out); });
}

void DecodeStoredRow(WeightFormat format, const StoredRow& row, int64_t cols, float* out) {
  Visit(format, [&](auto constant) {
    for (int index = 0; index < cols / kSubBlockCols; ++index) {
      DecodeValuesAs<constant.value>(ReadSubBlock<constant.value>(row, index),
                                     out + index * kSubBlockCols);
    }
  });
}

uint32_t HeadOfRandomBlocks(WeightFormat format, float deviation) {
  const RandomSpread spread = Visit(format, [](auto constant) {
    static const RandomSpread kSpread = MeasureRandomBlocks(constant.value);
    return kSpread;
  });
  const float d = deviation / spread.deviation;
  const Head head = TypeOf(format).head;
  if (head == Head::kExponent) return CeilToE8m0(std::max(d * 0.7071F, 0x1p-125F));
  if (head == Head::kTensor) return std::bit_cast<uint32_t>(d);
  return FloatToF16(d) | uint32_t{FloatToF16(F16ToFloat(FloatToF16(d)) * spread.m)} << 16;
}

RandomBlocks::RandomBlocks(WeightFormat format, int64_t rows, int64_t cols, uint64_t seed,
                           float deviation, float spread) {
  const int64_t row_bytes = RowBytes(format, cols);
  const int64_t row_scales = format == WeightFormat::kNvfp4 ? cols / kNvfp4GroupSize : 0;
  bytes_.resize(RoundUp(rows * (row_bytes + row_scales), 8));
  uint64_t counter = MixBits(seed);
  for (size_t at = 0; at < bytes_.size(); at += 8) {
    const uint64_t bits = MixBits(counter++);
    std::memcpy(&bytes_[at], &bits, sizeof(bits));
  }
  // NVFP4's scales must be numbers. GGUF's reader takes 0x7f for zero.
  const bool in_blocks = format == WeightFormat::kNvfp4Blocks;
  for (int64_t at = in_blocks ? 0 : rows * row_bytes; at < rows * (row_bytes + row_scales); ++at) {
    const bool scale = !in_blocks || at % TypeOf(format).block_bytes < 4;
    if (scale &&
        (bytes_[at] | std::byte{in_blocks ? uint8_t{0} : uint8_t{0x80}}) == std::byte{0xff})
      bytes_[at] ^= std::byte{1};
  }
  std::array<uint32_t, 16> heads;
  for (int i = 0; i < std::ssize(heads); ++i) {
    heads[i] = HeadOfRandomBlocks(format, deviation * std::pow(spread, (i - 7.5F) / 7.5F));
  }
  const auto any_head = [&] { return heads[MixBits(counter++) % heads.size()]; };
  for (int64_t at = 0; at < rows * row_bytes; at += TypeOf(format).block_bytes) {
    WriteHead(format, any_head(), &bytes_[at]);
  }
  matrix_ = {.format = format,
             .rows = rows,
             .cols = cols,
             .values = bytes_.data(),
             .row_stride_bytes = row_bytes,
             .scales = bytes_.data() + rows * row_bytes,
             .scale_dtype = DType::kE4m3,
             .scale_stride = row_scales,
             .tensor_scale = std::bit_cast<float>(any_head())};
}

}  // namespace hadal::blocks
