#include "model/gguf/rearranged.h"

#include <algorithm>

namespace hadal {
namespace {

// With the format, sizes and scales of `like`.
RearrangedMatrix RoomFor(const StoredMatrix& like) {
  RearrangedMatrix room = {like, std::vector<std::byte>(like.rows * like.row_stride_bytes)};
  room.matrix.values = room.values.data();
  return room;
}

}  // namespace

RearrangedMatrix Widened(const StoredMatrix& matrix) {
  RearrangedMatrix wide = RoomFor({.format = WeightFormat::kF32,
                                   .rows = matrix.rows,
                                   .cols = matrix.cols,
                                   .row_stride_bytes = RowBytes(WeightFormat::kF32, matrix.cols)});
  for (int64_t row = 0; row < matrix.rows; ++row) {
    matrix.DecodeRow(row, reinterpret_cast<float*>(wide.values.data()) + row * matrix.cols);
  }
  return wide;
}

int64_t PairedRow(int64_t row, int head_dim) {
  const int64_t in_head = row % head_dim;
  const int half = head_dim / 2;
  return row - in_head + 2 * (in_head % half) + in_head / half;
}

RearrangedMatrix Unpaired(const StoredMatrix& heads, int head_dim) {
  RearrangedMatrix plain = RoomFor(heads);
  const int64_t stride = heads.row_stride_bytes;
  for (int64_t row = 0; row < heads.rows; ++row) {
    std::copy_n(heads.values + PairedRow(row, head_dim) * stride, stride,
                plain.values.data() + row * stride);
  }
  return plain;
}

}  // namespace hadal
