// The attention of V4 and V4.1.
#include <cmath>

#include "backend/gpu/attention/shared_kv.h"
#include "backend/gpu/attention/unpack.h"
#include "backend/gpu/ops.h"

namespace hadal::gpu {
namespace {

// The kernels always divide a head's scores by sqrt(mean(q^2) + eps). With the square of this as
// eps, they divide by it whatever q is, and the scale makes up for that.
constexpr float kFixedQueryNorm = 0x1p40F;

SharedKvArgs ArgsForRows(const Batch& batch, const WindowAttentionArgs& args, int first,
                         int count) {
  return {.rows = TokenRows(batch, first, count),
          .rows_per_sequence = first < batch.num_decode_tokens ? batch.rows_per_decode : 0,
          .heads = static_cast<int>(args.q.cols / kLatentDim),
          .q = args.q.Rows(first, count),
          .rope = args.rope,
          .scale = (args.normalizes_queries ? 1 : kFixedQueryNorm) / std::sqrt(float{kLatentDim}),
          .q_eps = args.normalizes_queries ? args.kv_norm.eps : kFixedQueryNorm * kFixedQueryNorm,
          .sinks = args.sinks,
          .format = args.recent.format,
          .paged = args.compressed,
          .selection = args.selection.Rows(first, count),
          .window = args.window,
          .recent = args.recent,
          .sees_later_rows = args.mode == WindowMode::kBlock,
          .fresh = {args.kv.Rows(first, count), args.kv_norm},
          .out = args.out.Rows(first, count),
          .rounds_output = args.rounds_output,
          // One token's routed experts admit no kernel until all before them have ended.
          .pages_are_settled = args.reads_earlier_layer && batch.num_tokens == 1};
}

// Keeps the rows' entries in scratch and leaves the ring as it is.
SharedKvArgs Stage(Stream& stream, Scratch& scratch, SharedKvArgs args) {
  args.staged = scratch.Take<std::byte>(args.rows.count * EntryBytes(args.format, kLatentDim));
  StoreFreshEntries(stream, args);
  args.fresh = {};
  return args;
}

// The ring has room for a decode step beside the window, but not for a chunk of a prompt.
void AttendPrompts(Stream& stream, const Batch& batch, const WindowAttentionArgs& args) {
  const int decodes = batch.num_decode_tokens;
  const SharedKvArgs all = ArgsForRows(batch, args, decodes, batch.num_tokens - decodes);
  Scratch scratch(stream);
  std::byte* const staged = Stage(stream, scratch, all).staged;
  const Unpacker unpacker(stream, scratch, batch, all);
  const auto rows = [&](int first, int end) {
    SharedKvArgs some = ArgsForRows(batch, args, first, end - first);
    some.staged = staged + (first - decodes) * EntryBytes(all.format, kLatentDim);
    some.fresh = {};
    return some;
  };
  int next = decodes;  // Prompts that stay packed share a launch with their neighbours.
  for (const Segment& prompt : batch.prefills) {
    if (!unpacker.Pays(all, prompt)) continue;
    AttendSharedKv(stream, rows(next, prompt.first_row));
    next = prompt.first_row + prompt.num_tokens;
    AttendSharedKv(stream, unpacker.Unpack(rows(prompt.first_row, next), prompt));
  }
  AttendSharedKv(stream, rows(next, batch.num_tokens));
  StoreFreshEntries(stream, all);
}

}  // namespace

void WindowAttention(Stream& stream, const Batch& batch, const WindowAttentionArgs& args) {
  const int decodes = batch.num_decode_tokens;
  switch (args.mode) {
    case WindowMode::kStoreOnly:
      StoreFreshEntries(stream, ArgsForRows(batch, args, 0, batch.num_tokens));
      break;
    case WindowMode::kBlock: {
      Scratch scratch(stream);
      AttendSharedKv(stream, Stage(stream, scratch, ArgsForRows(batch, args, 0, decodes)));
      break;
    }
    case WindowMode::kCausal:
      AttendSharedKv(stream, ArgsForRows(batch, args, 0, decodes));
      AttendPrompts(stream, batch, args);
      break;
  }
}

}  // namespace hadal::gpu
