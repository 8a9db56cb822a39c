// The products, for vectors of any width. products.cc includes this once for each instruction set,
// in a namespace that has HADAL_TARGET, kBytes, the vector types and its primitives.
//
// A vector holds part of one row, so a strip is read in order, and lanes are added up only at its
// end. Sums live in the L1 cache, which leaves the registers to decoded weights that all tokens
// share. With one or two tokens, speed is bound by memory.

constexpr int kLanes = kBytes / 4;
constexpr int kRowsAtOnce = kBytes / 16;  // Wider vectors come with more registers.
constexpr int kLineBytes = 64;
constexpr int kPrefetchBytes = 4352;

using Sums = Floats[kMaxStripTokens][kStripRows];

template <typename Vector>
HADAL_TARGET inline Vector Load(const void* source) {
  Vector vector;
  __builtin_memcpy(&vector, source, kBytes);
  return vector;
}

HADAL_TARGET inline Words LaneIndices() {
  static constexpr uint32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load<Words>(kIndices);
}

HADAL_TARGET inline float SumOfLanes(Floats values) {
#pragma GCC unroll 4
  for (uint32_t step = kLanes / 2; step > 0; step /= 2) {
    values += Floats(Permute(Words(values), LaneIndices() ^ step));
  }
  return values[0];
}

// Part `part` of kRowsAtOnce rows of an E2M1 unit.
HADAL_TARGET inline void AddE2m1(const StripProduct& product, const std::byte* unit, int index,
                                 int first_row, int part, Sums& sums) {
  // Takes each lane's scale to its top byte.
  const Words pick_scale = (LaneIndices() + part * kLanes) / 4 << 24 | 0x808080;
  Words first[kRowsAtOnce];
  Words second[kRowsAtOnce];
  Floats scales[kRowsAtOnce];
#pragma GCC unroll 4
  for (int i = 0; i < kRowsAtOnce; ++i) {
    const int row = first_row + i;
    const auto w = Load<Words>(unit + row * kE2m1RowBytes + part * kBytes);
    first[i] = DecodeE2m1(w, kE2m1Fields[0]);
    second[i] = DecodeE2m1(w, kE2m1Fields[1]);
    uint32_t exponents;
    __builtin_memcpy(&exponents, unit + kE2m1ScalesOffset + 4 * row, 4);
    scales[i] = Floats(LookUp(Words{} + exponents, pick_scale) >> 1);
  }
  for (int token = 0; token < product.num_tokens; ++token) {
    const Int8Unit& x = reinterpret_cast<const Int8Unit*>(product.inputs[token])[index];
    const auto first_x = Load<Words>(x.values[0] + part * kLanes);
    const auto second_x = Load<Words>(x.values[1] + part * kLanes);
    const auto offsets = Load<Ints>(x.offsets + part * kLanes);
    const auto x_scales = Load<Floats>(x.scales + part * kLanes);
#pragma GCC unroll 4
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const Ints dots = AddDots(offsets, first[i], first_x, second[i], second_x);
      Floats& sum = sums[token][first_row + i];
      sum = MulAdd(__builtin_convertvector(dots, Floats), scales[i] * x_scales, sum);
    }
  }
}

// The floats of one vector of weights. E4M3 passes through F16, which leaves it 2^8 times too
// small, since subnormal floats would be slow.
template <Element kElement>
HADAL_TARGET inline void Widen(Words w, Floats* out) {
  if constexpr (kElement == Element::kBf16) {
    out[0] = Floats(w << 16);
    out[1] = Floats(w & 0xffff0000);
  } else if constexpr (kElement == Element::kSplitF32) {
    out[0] = Floats(w << 16) + Floats(w & 0xffff0000);
  } else if constexpr (kElement == Element::kF16) {
    WidenHalves(w, out);
  } else {
    static_assert(kElement == Element::kE4m3 || kElement == Element::kE4m3Small);
    WidenHalves(Words(Shorts(w << 8) >> 1) & 0xbf80bf80, out);
    WidenHalves(Words(Shorts(w) >> 1) & 0xbf80bf80, out + 2);
  }
}

// Likewise for the other elements, whose rows have their 16-byte pieces shuffled.
template <Element kElement>
HADAL_TARGET inline void AddFloats(const StripProduct& product, const std::byte* unit, int index,
                                   int first_row, int part, Sums& sums) {
  constexpr int kCols = UnitCols(kElement);
  constexpr int kVectors = kCols * 4 / kRowBytes;
  constexpr int kPieces = kBytes / 16;
  // The vectors of consecutive columns, in which the input has even and odd ones apart or not.
  constexpr int kRun = SplitsEvenAndOdd(kElement) ? kVectors / 2 : kVectors;
  Floats weights[kRowsAtOnce][kVectors];
#pragma GCC unroll 4
  for (int i = 0; i < kRowsAtOnce; ++i) {
    const int row = first_row + i;
    const auto stored = Load<Words>(unit + row * kRowBytes + (part ^ row % 8 / kPieces) * kBytes);
    Widen<kElement>(Permute(stored, LaneIndices() ^ (i % kPieces * 4)), weights[i]);
    if constexpr (kElement == Element::kE4m3) {
#pragma GCC unroll 4
      for (Floats& weight : weights[i]) weight *= 0x1p8F * product.block_scales[index];
    } else if constexpr (kElement == Element::kE4m3Small) {
      const auto* scales = reinterpret_cast<const float*>(unit + kSmallScalesOffset);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        weights[i][v] *=
            0x1p8F * scales[(part * kRun + v % kRun) * 2 * kLanes / kFp8SmallBlockSize];
      }
    }
  }
  for (int token = 0; token < product.num_tokens; ++token) {
    const float* x = reinterpret_cast<const float*>(product.inputs[token]) + index * kCols;
#pragma GCC unroll 4
    for (int i = 0; i < kRowsAtOnce; ++i) {
      Floats sum = sums[token][first_row + i];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const int col = v / kRun * (kCols / 2) + (part * kRun + v % kRun) * kLanes;
        sum = MulAdd(weights[i][v], Load<Floats>(x + col), sum);
      }
      sums[token][first_row + i] = sum;
    }
  }
}

// The hardware's prefetcher stops at each page. This one goes on into the next strip.
template <Element kElement>
inline const std::byte* UnitToPrefetch(const StripProduct& product, int index) {
  constexpr int kUnitBytes = BytesOfUnit(kElement);
  const int ahead = index + kPrefetchBytes / kUnitBytes;
  if (ahead < product.num_units) return product.units + ahead * kUnitBytes;
  if (product.next != nullptr && ahead < 2 * product.num_units) {
    return product.next + (ahead - product.num_units) * kUnitBytes;
  }
  return product.units + index * kUnitBytes;
}

template <Element kElement>
HADAL_TARGET void MultiplyAs(const StripProduct& given) {
  constexpr bool kNarrow = kElement == Element::kE2m1;
  constexpr int kUnitBytes = BytesOfUnit(kElement);
  constexpr int kStoredRowBytes = kNarrow ? kE2m1RowBytes : kRowBytes;
  const StripProduct product = given;  // A copy cannot be changed by the stores to `sums`.
  Sums sums;
  __builtin_memset(sums, 0, product.num_tokens * sizeof(sums[0]));
  for (int index = 0; index < product.num_units; ++index) {
    const std::byte* unit = product.units + index * kUnitBytes;
    const std::byte* wanted = UnitToPrefetch<kElement>(product, index);
    if constexpr (kNarrow) __builtin_prefetch(wanted + kE2m1ScalesOffset);
#pragma GCC unroll 1
    for (int row = 0; row < kStripRows; row += kRowsAtOnce) {
#pragma GCC unroll 8
      for (int line = 0; line < kRowsAtOnce * kStoredRowBytes; line += kLineBytes) {
        __builtin_prefetch(wanted + row * kStoredRowBytes + line);
      }
#pragma GCC unroll 4
      for (int part = 0; part < kStoredRowBytes / kBytes; ++part) {
        if constexpr (kNarrow) {
          AddE2m1(product, unit, index, row, part, sums);
        } else {
          AddFloats<kElement>(product, unit, index, row, part, sums);
        }
      }
    }
  }
  for (int token = 0; token < product.num_tokens; ++token) {
    for (int row = 0; row < kStripRows; ++row) {
      product.sums[token * kStripRows + LogicalRow(row)] =
          SumOfLanes(sums[token][row]) * (kNarrow ? Int8Unit::kSumFactor : 1);
    }
  }
}

void Multiply(const StripProduct& product) {
  switch (product.element) {
    case Element::kBf16:
      return MultiplyAs<Element::kBf16>(product);
    case Element::kF16:
      return MultiplyAs<Element::kF16>(product);
    case Element::kSplitF32:
      return MultiplyAs<Element::kSplitF32>(product);
    case Element::kE4m3:
      return MultiplyAs<Element::kE4m3>(product);
    case Element::kE2m1:
      return MultiplyAs<Element::kE2m1>(product);
    case Element::kE4m3Small:
      return MultiplyAs<Element::kE4m3Small>(product);
    case Element::kBlocks:
      __builtin_trap();
  }
}

HADAL_TARGET uint32_t Checksum(const std::byte* data, size_t bytes) {
  Words sum = {};
  for (size_t line = 0; line < bytes; line += kLineBytes) {
    if (line + kPrefetchBytes < bytes) __builtin_prefetch(data + line + kPrefetchBytes, 0, 2);
    for (int part = 0; part < kLineBytes; part += kBytes) sum += Load<Words>(data + line + part);
  }
  uint32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += sum[lane];
  return total;
}
