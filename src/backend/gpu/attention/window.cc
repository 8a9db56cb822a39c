// V4's attention.
#include <cmath>

#include "backend/gpu/attention/shared_kv.h"
#include "backend/gpu/ops.h"

namespace hadal::gpu {
namespace {

SharedKvArgs ArgsForRows(const Batch& batch, const WindowAttentionArgs& args, int first,
                         int count) {
  return {.rows = TokenRows(batch, first, count),
          .rows_per_sequence = first < batch.num_decode_tokens ? batch.rows_per_decode : 0,
          .heads = static_cast<int>(args.q.cols / kLatentDim),
          .q = args.q.Rows(first, count),
          .rope = args.rope,
          .scale = 1 / std::sqrt(float{kLatentDim}),
          .q_eps = args.kv_norm.eps,
          .sinks = args.sinks,
          .format = args.recent.format,
          .paged = args.compressed,
          .selection = args.selection.Rows(first, count),
          .window = args.window,
          .recent = args.recent,
          .sees_later_rows = args.mode == WindowMode::kBlock,
          .fresh = {args.kv.Rows(first, count), args.kv_norm},
          .out = args.out.Rows(first, count)};
}

// Keeps the rows' entries in scratch and leaves the ring as it is.
void AttendStaged(Stream& stream, SharedKvArgs args) {
  Scratch scratch(stream);
  args.staged = scratch.Take<std::byte>(args.rows.count * EntryBytes(args.format, kLatentDim));
  StoreFreshEntries(stream, args);
  args.fresh = {};
  AttendSharedKv(stream, args);
}

}  // namespace

void WindowAttention(Stream& stream, const Batch& batch, const WindowAttentionArgs& args) {
  const int decodes = batch.num_decode_tokens;
  switch (args.mode) {
    case WindowMode::kStoreOnly:
      StoreFreshEntries(stream, ArgsForRows(batch, args, 0, batch.num_tokens));
      break;
    case WindowMode::kBlock:
      AttendStaged(stream, ArgsForRows(batch, args, 0, decodes));
      break;
    case WindowMode::kCausal: {
      // The ring has room for a decode step beside the window, but not for a chunk of a prompt.
      AttendSharedKv(stream, ArgsForRows(batch, args, 0, decodes));
      const SharedKvArgs prefills = ArgsForRows(batch, args, decodes, batch.num_tokens - decodes);
      AttendStaged(stream, prefills);
      StoreFreshEntries(stream, prefills);
      break;
    }
  }
}

}  // namespace hadal::gpu
