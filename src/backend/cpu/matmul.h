// Products of activations with weight matrices, a panel at a time.
#pragma once

#include <array>
#include <span>

#include "backend/blocks/products.h"
#include "backend/cpu/ops.h"

namespace hadal::cpu {

// An op works through a batch in chunks of this many rows, which bounds its scratch.
inline constexpr int kChunkRows = 11 * kTokenBlock;

struct alignas(64) Tile {
  std::array<float, kTokenBlock * kPanelRows> values;

  float* operator[](int token) { return &values[token * kPanelRows]; }
};

// The forms in which some matrices take their input, besides floats.
struct InputForms {
  void Add(const Matrix& matrix) {
    if (matrix.absent()) return;
    mxfp4 |= matrix.shape.format == WeightFormat::kMxfp4;
    blocks |= IsBlockFormat(matrix.shape.format);
  }

  template <typename... Matrices>
  static InputForms Of(const Matrices&... matrices) {
    InputForms forms;
    (forms.Add(matrices), ...);
    return forms;
  }

  bool mxfp4 = false;
  bool blocks = false;
};

// Rows of activations in scratch.
class Activations {
 public:
  Activations(Context& context, int64_t rows, int cols, InputForms forms);

  float* Row(int64_t row) const { return floats_.Row<float>(row); }
  const Int8Block* Blocks(int64_t row) const { return blocks_ + row * blocks_per_row_; }
  const blocks::Input* Inputs(int64_t row) const { return inputs_ + row * inputs_per_row_; }

  bool Serves(const Matrix& matrix) const;

  // Call after writing these columns of a row.
  void Commit(int64_t row, int first_col, int num_cols) const;

  // Writes and commits the first x.rows rows.
  void SetToNormalized(ThreadPool& pool, const Norm& norm, const Tensor& x) const;

 private:
  const Kernels& kernels_;
  Tensor floats_;
  int blocks_per_row_;
  Int8Block* blocks_;
  int inputs_per_row_;
  blocks::Input* inputs_;
};

// Up to kTokenBlock rows of activations, from a column on.
class TokenBlock {
 public:
  TokenBlock(const Activations& x, int first_row, int count, int first_col = 0);
  TokenBlock(const Activations& x, std::span<const int32_t> rows);

  // The products with the panel that starts at `first_row` of one group of the matrix.
  void Multiply(const Kernels& kernels, const HostMatrix& matrix, int group, int first_row,
                Tile& tile) const;

 private:
  int count_;
  std::array<const float*, kTokenBlock> floats_;
  std::array<const Int8Block*, kTokenBlock> blocks_;
  std::array<const blocks::Input*, kTokenBlock> inputs_;
};

inline int NumPanels(const MatrixShape& shape) { return CeilDiv(shape.rows, kPanelRows); }

// Projects the first `count` rows of x to the rows of each output from `first_row` on.
void Project(const Context& context, const Activations& x, std::span<const Projection> projections,
             int first_row, int count);

}  // namespace hadal::cpu
