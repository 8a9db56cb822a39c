#include "backend/cpu/matmul.h"

#include "backend/reference/vectors.h"

namespace hadal::cpu {
namespace {

int NumPanelsInAllGroups(const Projection& projection) {
  return projection.weight.shape.groups * NumPanels(projection.weight.shape);
}

void WriteTile(Tile& tile, const Projection& projection, int first_col, const Tensor& out) {
  for (int token = 0; token < out.rows; ++token) {
    float* sums = tile[token];
    float* row = out.Row<float>(token);
    if (projection.bias != nullptr) {
      for (int i = 0; i < out.cols; ++i) sums[i] += projection.bias[first_col + i];
    }
    for (int i = 0; i < out.cols; ++i) row[i] = projection.accumulate ? row[i] + sums[i] : sums[i];
  }
}

}  // namespace

Activations::Activations(Context& context, int64_t rows, int cols, InputForms forms)
    : kernels_(context.kernels),
      floats_(context.TakeRows(rows, cols)),
      blocks_per_row_(forms.mxfp4 ? cols / kMxfp4GroupSize : 0),
      blocks_(context.scratch.Take<Int8Block>(rows * blocks_per_row_)),
      // An odd number keeps the rows out of each other's cache sets.
      inputs_per_row_(forms.blocks ? cols / blocks::kSubBlockCols | 1 : 0),
      inputs_(context.scratch.Take<blocks::Input>(rows * inputs_per_row_)) {}

bool Activations::Serves(const Matrix& matrix) const {
  const InputForms needed = InputForms::Of(matrix);
  return (!needed.mxfp4 || blocks_per_row_ > 0) && (!needed.blocks || inputs_per_row_ > 0);
}

void Activations::Commit(int64_t row, int first_col, int num_cols) const {
  if (blocks_per_row_ > 0) {
    kernels_.quantize(Row(row) + first_col, num_cols / kMxfp4GroupSize,
                      blocks_ + row * blocks_per_row_ + first_col / kMxfp4GroupSize);
  }
  if (inputs_per_row_ > 0) {
    kernels_.block_products->round(
        Row(row) + first_col, num_cols / blocks::kSubBlockCols,
        inputs_ + row * inputs_per_row_ + first_col / blocks::kSubBlockCols);
  }
}

void Activations::SetToNormalized(ThreadPool& pool, const Norm& norm, const Tensor& x) const {
  pool.ParallelFor(x.rows, [&](int64_t row, int) {
    reference::Normalize(norm, reference::RowOf(x, row), reference::RowOf(floats_, row));
    Commit(row, 0, x.cols);
  });
}

TokenBlock::TokenBlock(const Activations& x, int first_row, int count, int first_col)
    : count_(count) {
  for (int i = 0; i < count; ++i) {
    floats_[i] = x.Row(first_row + i) + first_col;
    blocks_[i] = x.Blocks(first_row + i) + first_col / kMxfp4GroupSize;
    inputs_[i] = x.Inputs(first_row + i) + first_col / blocks::kSubBlockCols;
  }
}

TokenBlock::TokenBlock(const Activations& x, std::span<const int32_t> rows) : count_(rows.size()) {
  for (int i = 0; i < count_; ++i) {
    floats_[i] = x.Row(rows[i]);
    blocks_[i] = x.Blocks(rows[i]);
    inputs_[i] = x.Inputs(rows[i]);
  }
}

void TokenBlock::Multiply(const Kernels& kernels, const HostMatrix& matrix, int group,
                          int first_row, Tile& tile) const {
  const Panel panel = {matrix.shape().format, matrix.shape().cols, matrix.Values(group, first_row),
                       matrix.Scales(group, first_row)};
  if (IsBlockFormat(panel.format)) {
    static_assert(kPanelRows == blocks::kProductRows);
    kernels.block_products->multiply(
        {.format = panel.format,
         .cols = panel.cols,
         .units = panel.values,
         .strip_bytes = matrix.Values(group, first_row + blocks::kUnitRows) - panel.values,
         .next = matrix.Values(group, first_row + kPanelRows),
         .inputs = inputs_.data(),
         .num_tokens = count_,
         .sums = tile[0]});
  } else if (panel.format == WeightFormat::kMxfp4) {
    kernels.multiply_mxfp4(panel, blocks_.data(), count_, tile[0]);
  } else {
    kernels.multiply_floats(panel, floats_.data(), count_, tile[0]);
  }
}

// A task is one panel and one block of tokens. Consecutive tasks share their tokens.
void Project(const Context& context, const Activations& x, std::span<const Projection> projections,
             int first_row, int count) {
  int64_t num_panels = 0;
  for (const Projection& projection : projections) num_panels += NumPanelsInAllGroups(projection);
  context.pool.ParallelFor(CeilDiv(count, kTokenBlock) * num_panels, [&](int64_t task, int) {
    const int first_token = task / num_panels * kTokenBlock;
    const int num_tokens = std::min(kTokenBlock, count - first_token);
    int panel = task % num_panels;
    auto projection = projections.begin();
    while (panel >= NumPanelsInAllGroups(*projection)) panel -= NumPanelsInAllGroups(*projection++);

    const MatrixShape& shape = projection->weight.shape;
    const int group = panel / NumPanels(shape);
    const int panel_row = panel % NumPanels(shape) * kPanelRows;
    Tile tile;
    TokenBlock(x, first_token, num_tokens, group * shape.cols)
        .Multiply(context.kernels, HostMatrix(projection->weight), group, panel_row, tile);
    const int first_col = group * shape.rows + panel_row;
    WriteTile(tile, *projection, first_col,
              projection->out.Rows(first_row + first_token, num_tokens)
                  .Cols(first_col, std::min(kPanelRows, shape.rows - panel_row)));
  });
}

void Linear(Context context, const LinearArgs& args) {
  InputForms forms;
  for (const Projection& projection : args.projections) forms.Add(projection.weight);
  const Activations x(context, std::min<int>(args.x.rows, kChunkRows), args.x.cols, forms);
  if (context.scratch.measuring()) return;
  ForEachChunk(args.x.rows, kChunkRows, [&](int first, int count) {
    x.SetToNormalized(context.pool, args.norm, args.x.Rows(first, count));
    Project(context, x, args.projections, first, count);
  });
}

}  // namespace hadal::cpu
