// The ops that are the reference's own steps, spread over the threads, and the embedding.
#include "backend/cpu/ops.h"
#include "backend/reference/dense.h"
#include "backend/reference/sampling.h"
#include "base/error.h"
#include "checkpoint/block_formats.h"

namespace hadal::cpu {

using reference::RowOf;

void Embed(const EmbedArgs& args) {
  const MatrixShape& shape = args.table.shape;
  if (IsBlockFormat(shape.format)) return reference::Embed(args);
  HADAL_CHECK(shape.format == WeightFormat::kF32 || shape.format == WeightFormat::kBf16 ||
              shape.format == WeightFormat::kF16);
  const DType dtype = shape.format == WeightFormat::kF32    ? DType::kF32
                      : shape.format == WeightFormat::kBf16 ? DType::kBf16
                                                            : DType::kF16;
  for (int64_t row = 0; row < args.out.rows; ++row) {
    if (args.tokens[row] == kImageToken) continue;
    const int lane = args.tokens[row] % kPanelRows;
    const std::byte* panel = HostMatrix(args.table).Values(0, args.tokens[row] - lane);
    const reference::Vector out = RowOf(args.out, row);
    for (int col = 0; col < shape.cols; ++col)
      out[col] = LoadFloat(panel, dtype, col * kPanelRows + lane);
    reference::RepeatFirstBlock(out, shape.cols);
  }
}

void HyperConnect(Context context, const HyperConnectArgs& args) {
  constexpr int kRowsPerTask = 16;
  const int64_t num_rows = args.streams.rows;
  const Tensor products = context.TakeRows(num_rows, reference::kMaxFnRows);
  if (context.scratch.measuring()) return;
  if (!args.y.absent()) {
    context.pool.ParallelFor(num_rows, [&](int64_t row, int) { reference::HyperPost(args, row); });
  }
  if (!args.collapses()) return;
  // Split by the rows of `fn`, since reading it is most of the work for one token.
  context.pool.ParallelFor(CeilDiv(num_rows, kRowsPerTask) * args.fn_rows, [&](int64_t task, int) {
    const int n = task % args.fn_rows;
    const reference::ConstVector fn(args.fn + n * args.streams.cols, args.streams.cols);
    const int64_t first = task / args.fn_rows * kRowsPerTask;
    for (int64_t row = first; row < std::min(first + kRowsPerTask, num_rows); ++row) {
      RowOf(products, row)[n] = reference::Dot(fn, RowOf(args.streams, row));
    }
  });
  context.pool.ParallelFor(
      num_rows, [&](int64_t row, int) { reference::HyperPre(args, row, RowOf(products, row)); });
}

void Sample(Context context, const SampleArgs& args) {
  const Tensor work = context.TakeRows(context.pool.num_threads(), 2 * args.logits.cols);
  if (context.scratch.measuring()) return;
  context.pool.ParallelFor(args.logits.rows, [&](int64_t row, int thread) {
    reference::SampleRow(args, row, RowOf(work, thread));
  });
}

}  // namespace hadal::cpu
