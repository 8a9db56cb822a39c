// The layout of a Matrix in host memory: the values of all groups, then their scales. Values keep
// their stored format. Scales are f32, or E8M0 in MXFP4. A panel in a block format is two strips of
// units (blocks/units.h), whatever the order.
//
// Each group is padded to whole panels of kPanelRows rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/matrix.h"
#include "base/thread_pool.h"

namespace hadal {

inline constexpr int kPanelRows = 32;

enum class PanelOrder {
  kByRow,
  // Transposed, so that a vector spans rows and a product needs no sum across lanes. In MXFP4 the
  // units that move are 8 values, and single scales.
  kByColumn,
};

class HostMatrix {
 public:
  explicit HostMatrix(const Matrix& matrix);

  const MatrixShape& shape() const { return shape_; }
  size_t total_bytes() const { return scales_offset_ + shape_.groups * group_scale_bytes_; }

  // Where the values and the scales of a row start, or in kByColumn those of a panel.
  std::byte* Values(int group, int64_t row) const;
  std::byte* Scales(int group, int64_t row) const;
  StoredMatrix Group(int group) const;                   // Of panels in kByRow, in no block format.
  void DecodeRow(int group, int row, float* out) const;  // Of a panel in kByRow.

  // Copies one panel from a matrix of one group's shape.
  void LoadPanel(int group, int first_row, const StoredMatrix& stored, PanelOrder order) const;

  // Copies whole panels, from `first_row` on, to group 0.
  void LoadRows(int first_row, const StoredMatrix& rows, PanelOrder order) const;

  // See Backend::FillMatrix. The result is valid in either PanelOrder.
  void Fill(uint64_t seed, float deviation, ThreadPool& pool) const;

 private:
  // `stored` starts at row `stored_first`.
  void CopyIn(int group, int first_row, const StoredMatrix& stored, int stored_first,
              PanelOrder order) const;

  MatrixShape shape_;
  std::byte* data_;
  int64_t padded_rows_;
  int64_t row_bytes_;
  int rows_per_scale_;
  int64_t scales_per_row_ = 0;
  DType scale_dtype_;
  int64_t group_scale_bytes_ = 0;
  int64_t scales_offset_;
};

}  // namespace hadal
