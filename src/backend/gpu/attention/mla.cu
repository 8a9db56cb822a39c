// Multi-head latent attention. Decode rows, sparse rows and short chunks attend to the latents
// themselves (the absorbed form); other chunks expand them to keys and values first.
#include <algorithm>

#include "backend/gpu/attention/flash.h"
#include "backend/gpu/attention/shared_kv.cuh"
#include "backend/gpu/attention/unpack.h"
#include "backend/gpu/gemm/latent.h"
#include "backend/gpu/ops.h"

namespace hadal::gpu {
namespace {

constexpr int kQueryDim = kNopeDim + kRopeDim;
constexpr int kExpandedDim = 2 * kNopeDim;

// Limits on scratch: rows times heads absorbed at once, and keys times heads expanded at once.
constexpr int kMaxAbsorbedHeads = 1 << 17;
constexpr int64_t kMaxExpandedHeads = 1 << 20;

constexpr int kGatherWarps = 8;

int Heads(const MlaAttentionArgs& args) { return static_cast<int>(args.q.cols / kQueryDim); }

// Compares the multiply-adds of the two forms for one head.
bool ShouldExpand(const Segment& segment, const MlaAttentionArgs& args) {
  const int keys = segment.first_position + segment.num_tokens;
  if (!args.selection.absent() && keys > args.selection.cols) return false;
  const int64_t pairs = int64_t{segment.num_tokens} * (segment.first_position + keys) / 2;
  const int64_t saved = pairs * (kLatentEntryDim + kLatentDim - kQueryDim - kNopeDim);
  return saved >= int64_t{segment.first_position} * kExpandedDim * kLatentDim;
}

SharedKvArgs ArgsForRows(const Batch& batch, const MlaAttentionArgs& args, int first, int count) {
  return {.rows = TokenRows(batch, first, count),
          .heads = Heads(args),
          .q_rope = args.q.Rows(first, count).Cols(kNopeDim, args.q.cols - kNopeDim),
          .rope = args.rope,
          .scale = args.scale,
          .format = args.cache.format,
          .paged = args.cache,
          .selection = args.selection.Rows(first, count),
          .fresh = {args.kv.Rows(first, count), args.kv_norm}};
}

// Both forms take their scratch by the size of the batch alone, whichever of them gets the rows, so
// that measuring one batch covers all smaller ones.
class AbsorbedForm {
 public:
  AbsorbedForm(Stream& stream, const Batch& batch, const MlaAttentionArgs& args)
      : stream_(stream),
        batch_(batch),
        args_(args),
        scratch_(stream),
        unpacker_(stream, scratch_, batch, ArgsForRows(batch, args, 0, batch.num_tokens)) {
    const int64_t rows = std::min(batch.num_tokens, kMaxAbsorbedHeads / Heads(args));
    const int64_t cols = Heads(args) * kLatentDim;
    queries_ = Tensor::Dense(scratch_.Take<Bf16>(rows * cols), DType::kBf16, rows, cols);
    latents_ = Tensor::Dense(scratch_.Take<Bf16>(rows * cols), DType::kBf16, rows, cols);
  }

  void AttendDecodes(bool stored) {
    Attend(0, batch_.num_decode_tokens, batch_.rows_per_decode, [&](SharedKvArgs shared, int) {
      if (stored) shared.fresh = {};
      AttendSharedKv(stream_, shared);
    });
  }

  // Its entries have been stored.
  void AttendPrompt(const Segment& prompt) {
    Attend(prompt.first_row, prompt.num_tokens, prompt.num_tokens,
           [&](SharedKvArgs shared, int first) {
             shared.fresh = {};
             const Segment part = {prompt.slot, first, shared.rows.count,
                                   prompt.first_position + first - prompt.first_row};
             AttendSharedKv(stream_,
                            unpacker_.Pays(shared, part) ? unpacker_.Unpack(shared, part) : shared);
           });
  }

 private:
  template <typename AttendRows>
  void Attend(int first_row, int num_rows, int rows_per_sequence, AttendRows attend_rows) {
    const int room = static_cast<int>(queries_.rows);
    const int step = num_rows <= room ? room : room - room % std::min(rows_per_sequence, room);
    for (int first = first_row; first < first_row + num_rows; first += step) {
      const int count = std::min(step, first_row + num_rows - first);
      SharedKvArgs shared = ArgsForRows(batch_, args_, first, count);
      shared.rows_per_sequence = rows_per_sequence;
      shared.q = queries_.Rows(0, count);
      shared.out = latents_.Rows(0, count);
      AbsorbQueries(stream_, args_.kv_b, args_.q.Rows(first, count), shared.q);
      attend_rows(shared, first);
      ExpandValues(stream_, args_.kv_b, shared.out, args_.out.Rows(first, count));
    }
  }

  Stream& stream_;
  const Batch& batch_;
  const MlaAttentionArgs& args_;
  Scratch scratch_;
  Unpacker unpacker_;
  Tensor queries_;
  Tensor latents_;
};

// A warp takes a position of a segment. It copies the entry to `entries` as BF16 and, if the
// position is in the chunk, rotates its queries into `q_tails`.
__global__ void __launch_bounds__(kGatherWarps* kWarpSize)
    GatherLatentsKernel(const __grid_constant__ SegmentTable table, MlaAttentionArgs args,
                        Tensor page_table, Bf16* entries, Bf16* q_tails) {
  BeginKernel();
  const Segment segment = table.segments[blockIdx.y];
  const int position = blockIdx.x * kGatherWarps + WarpIndex();
  const int token = position - segment.first_position;
  if (token >= segment.num_tokens) return;

  const std::byte* entry = PagedEntry(args.cache, page_table.Row<int32_t>(segment.slot), position);
  Bf16* copy = entries + int64_t{table.first_keys[blockIdx.y] + position} * kLatentEntryDim;
  for (int column = 8 * LaneIndex(); column < kLatentEntryDim; column += 8 * kWarpSize) {
    *reinterpret_cast<uint4*>(copy + column) =
        args.cache.format == CacheFormat::kBf16
            ? LoadEntryRun<EntryKind<true, false>>(entry, column)
            : LoadEntryRun<EntryKind<true, true>>(entry, column);
  }
  if (token < 0) return;

  const Turn turn = TurnOf(args.rope, position, LaneIndex());
  const int heads = args.q.cols / kQueryDim;
  const int64_t row = segment.first_row + token;
  const auto* source = reinterpret_cast<const uint32_t*>(args.q.Row<Bf16>(row) + kNopeDim);
  auto* rotated = reinterpret_cast<uint32_t*>(q_tails + row * heads * kRopeDim);
  constexpr int kInFlight = 8;
  for (int first = 0; first < heads; first += kInFlight) {
    uint32_t pairs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      pairs[i] = source[min(first + i, heads - 1) * (kQueryDim / 2) + LaneIndex()];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i >= heads) break;
      rotated[(first + i) * (kRopeDim / 2) + LaneIndex()] = RotateBf16(pairs[i], turn);
    }
  }
}

// A long prefix is expanded for a few heads at a time, so that nothing has to be merged.
class ExpandedForm {
 public:
  ExpandedForm(Stream& stream, const Batch& batch, const MlaAttentionArgs& args)
      : stream_(stream), batch_(batch), args_(args), scratch_(stream) {
    max_keys_ = int64_t{batch.position_limit} + batch.num_tokens;
    if (!args.selection.absent()) {
      max_keys_ = std::min(max_keys_, args.selection.cols + batch.num_tokens);
    }
    max_vectors_ = std::max(max_keys_, std::min(max_keys_ * Heads(args), kMaxExpandedHeads));
    entries_ = scratch_.Take<Bf16>(max_keys_ * kLatentEntryDim);
    expanded_ = scratch_.Take<Bf16>(max_vectors_ * kExpandedDim);
    q_tails_ = scratch_.Take<Bf16>(int64_t{batch.num_tokens} * Heads(args) * kRopeDim);
  }

  void AttendPrefills() {
    SegmentTable table;
    for (const Segment& segment : batch_.prefills) {
      if (!ShouldExpand(segment, args_)) continue;
      if (table.size == SegmentTable::kCapacity ||
          table.total_keys + segment.first_position + segment.num_tokens > max_keys_) {
        Attend(table);
        table = {};
      }
      table.Add(segment);
    }
    if (table.size > 0) Attend(table);
  }

 private:
  void Attend(const SegmentTable& table) {
    const dim3 grid(CeilDiv(table.max_keys, kGatherWarps), table.size);
    stream_.Launch(GatherLatentsKernel, {grid, kGatherWarps * kWarpSize}, table, args_,
                   batch_.page_table, entries_, q_tails_);
    const Tensor latents = {entries_, DType::kBf16, table.total_keys, kLatentDim, kLatentEntryDim};
    const int heads = Heads(args_);
    const int passes = static_cast<int>(CeilDiv(int64_t{heads}, max_vectors_ / table.total_keys));
    const int step = CeilDiv(heads, passes);
    for (int first = 0; first < heads; first += step) {
      const int count = std::min(step, heads - first);
      const int64_t width = count * kExpandedDim;
      ExpandLatents(stream_, args_.kv_b, first, count, latents,
                    Tensor::Dense(expanded_, DType::kBf16, table.total_keys, width));
      FlashPrefill(stream_,
                   {.kv_heads = count,
                    .head_dim = kNopeDim,
                    .has_tail = true,
                    .scale = args_.scale,
                    .q = {args_.q.Row<Bf16>(0) + first * kQueryDim, args_.q.stride, kQueryDim},
                    .q_tail = {q_tails_ + first * kRopeDim, heads * kRopeDim, kRopeDim},
                    .keys = {expanded_, width, kExpandedDim},
                    .key_tail = {entries_ + kLatentDim, kLatentEntryDim, 0},
                    .values = {expanded_ + kNopeDim, width, kExpandedDim},
                    .out = args_.out.Cols(first * kNopeDim, count * kNopeDim)},
                   table);
    }
  }

  Stream& stream_;
  const Batch& batch_;
  const MlaAttentionArgs& args_;
  Scratch scratch_;
  int64_t max_keys_;
  int64_t max_vectors_;
  Bf16* entries_;
  Bf16* expanded_;
  Bf16* q_tails_;
};

}  // namespace

void MlaAttention(Stream& stream, const Batch& batch, const MlaAttentionArgs& args) {
  if (batch.num_tokens == 0) return;
  const bool has_prefills = !batch.prefills.empty();
  if (has_prefills) {
    StoreFreshEntries(stream, ArgsForRows(batch, args, 0, batch.num_tokens));
    ExpandedForm(stream, batch, args).AttendPrefills();
  }
  AbsorbedForm absorbed(stream, batch, args);
  absorbed.AttendDecodes(has_prefills);
  for (const Segment& segment : batch.prefills) {
    if (!ShouldExpand(segment, args)) absorbed.AttendPrompt(segment);
  }
}

}  // namespace hadal::gpu
