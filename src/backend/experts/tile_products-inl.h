// The product of E2M1 weights on a matrix unit. products.cc includes this after products-inl.h, in
// a namespace with 64-byte vectors that also has PermuteShorts and MatrixUnit.
//
// A unit of weights becomes four BF16 tiles, exactly, while the matrix unit multiplies those of the
// unit before. Speed is bound by that decoding, and so does not depend on the tokens.

// Maps an index to a BF16 that lacks its scale, which is then added to the exponent. Weights come
// out 2^64 times too large, which leaves room for a zero to become a number too small to matter.
struct WeightTable {
  static constexpr int kExponentShift = 64;
  static constexpr float kSumFactor = 0x1p-64F;

  // The index has the lowest two bits of the magnitude at its bottom.
  constexpr WeightTable(int high_bit, int sign_bit) {
    constexpr int kMagnitudes[8] = {0, 0x3f00, 0x3f80, 0x3fc0, 0x4000, 0x4040, 0x4080, 0x40c0};
    for (int i = 0; i < 32; ++i) {
      const int magnitude = kMagnitudes[(i & 3) | (i >> high_bit & 1) << 2];
      const int shifted = magnitude == 0 ? 0 : magnitude + (kExponentShift - 127) * 128;
      entries[i] = (i >> sign_bit & 1) * 0x8000 + shifted - kE2m1ScaleShift * 128;
    }
  }

  uint16_t entries[32] = {};
};

// Tile j gets columns 2j and 2j + 1 of every eight. See InterleaveE2m1 for the bits.
HADAL_TARGET inline void DecodeUnit(const std::byte* unit, const std::byte* wanted,
                                    Words (&tiles)[kTilesPerUnit][kStripRows]) {
  static constexpr WeightTable kPlain(2, 3);
  static constexpr WeightTable kLast(3, 4);
  const Words pick_scale = LaneIndices() / 4 * 0x01000100 | 0x00800080;
  __builtin_prefetch(wanted + kE2m1ScalesOffset, 0, 2);
#pragma GCC unroll 2
  for (int row = 0; row < kStripRows; ++row) {
    __builtin_prefetch(wanted + row * kE2m1RowBytes, 0, 2);
    const auto w = Load<Words>(unit + row * kE2m1RowBytes);
    uint32_t exponents;
    __builtin_memcpy(&exponents, unit + kE2m1ScalesOffset + 4 * row, 4);
    const auto scales = Halves(LookUp(Words{} + exponents, pick_scale) >> 1);
    constexpr uint32_t kLow = 0x00070007;
    const Words indices[kTilesPerUnit] = {(w >> 6 & kLow) | (w >> 12 & ~kLow),
                                          (w >> 3 & kLow) | (w >> 9 & ~kLow),
                                          (w & kLow) | (w >> 6 & ~kLow), w >> 10};
#pragma GCC unroll 4
    for (int j = 0; j < kTilesPerUnit; ++j) {
      const auto table = Load<Halves>(j < 3 ? kPlain.entries : kLast.entries);
      tiles[j][row] = Words(PermuteShorts(table, Halves(indices[j])) + scales);
    }
  }
}

HADAL_TARGET void MultiplyTiles(const StripProduct& product) {
  const auto* inputs = reinterpret_cast<const TileUnit*>(product.inputs[0]);
  Words tiles[2][kTilesPerUnit][kStripRows];
  MatrixUnit unit;
  for (int index = 0; index <= product.num_units; ++index) {
    if (index < product.num_units) {
      DecodeUnit(product.units + index * UnitBytes(Element::kE2m1),
                 UnitToPrefetch<Element::kE2m1>(product, index), tiles[index % 2]);
    }
    if (index > 0) unit.Add(tiles[(index - 1) % 2], inputs[index - 1]);
  }
  Floats sums[kStripRows];
  unit.Store(sums);
  for (int row = 0; row < kStripRows; ++row) {
    for (int token = 0; token < product.num_tokens; ++token) {
      product.sums[token * kStripRows + LogicalRow(row)] =
          sums[row][token] * WeightTable::kSumFactor;
    }
  }
}
