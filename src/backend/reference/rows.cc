// The ops that move and scale whole rows.
#include <algorithm>
#include <cstring>

#include "backend/host/host_matrix.h"
#include "backend/reference/dense.h"

namespace hadal::reference {

void RepeatFirstBlock(Vector row, int width) {
  for (size_t first = width; first < row.size(); first += width) {
    std::copy_n(row.begin(), width, row.begin() + first);
  }
}

void Embed(const EmbedArgs& args) {
  const HostMatrix table(args.table);
  for (int64_t row = 0; row < args.out.rows; ++row) {
    if (args.tokens[row] == kImageToken) continue;
    table.DecodeRow(0, args.tokens[row], args.out.Row<float>(row));
    RepeatFirstBlock(RowOf(args.out, row), table.shape().cols);
  }
}

void RmsNorm(const RmsNormArgs& args) {
  for (int64_t row = 0; row < args.x.rows; ++row) {
    Normalize(args.norm, RowOf(args.x, row), RowOf(args.out, row));
  }
}

void CopyRows(const CopyRowsArgs& args) {
  for (int i = 0; i < args.count; ++i) {
    const Tensor from = args.x.Rows(args.x_rows != nullptr ? args.x_rows[i] : i, 1);
    const Tensor to = args.out.Rows(args.out_rows != nullptr ? args.out_rows[i] : i, 1);
    std::memmove(to.data, from.data, from.cols * ElementBytes(from.dtype));
  }
}

void AddBlocks(const AddBlocksArgs& args) {
  for (int64_t row = 0; row < args.x.rows; ++row) {
    const ConstVector x = RowOf(args.x, row);
    const Vector out = RowOf(args.out, row);
    for (int col = 0; col < args.width; ++col) {
      float sum = 0;
      for (size_t i = col; i < x.size(); i += args.width) sum += x[i];
      for (size_t i = col; i < out.size(); i += args.width) {
        out[i] = (args.keep == 0 ? 0 : args.keep * out[i]) + args.scale * sum;
      }
    }
  }
}

}  // namespace hadal::reference
