// The three attention ops: each stores its entries, and adapts its queries and outputs to
// TiledAttention.
#include "backend/reference/attention.h"

#include <cmath>
#include <optional>

#include "backend/cpu/entry_tile.h"
#include "backend/cpu/matmul.h"
#include "backend/cpu/tiled_attention.h"
#include "backend/host/sequences.h"
#include "backend/reference/cache_entry.h"

namespace hadal::cpu {
namespace {

using reference::Block;
using reference::ChosenEntries;
using reference::Rotation;
using reference::RowOf;
using reference::Vector;

constexpr int kAttentionRows = TiledAttention::kChunkRows;

class PagedEntries final : public EntryFinder {
 public:
  PagedEntries(const Batch& batch, const PagedCache& cache, const Tensor& selection)
      : batch_(batch), cache_(cache), selection_(selection) {}

  int Count(int row) const override {
    return ChosenEntries(batch_, cache_, selection_, row).size();
  }

  void Find(int row, int first, std::span<FoundEntry> entries) const override {
    const ChosenEntries chosen(batch_, cache_, selection_, row);
    for (size_t i = 0; i < entries.size(); ++i) {
      entries[i] = {PagedEntry(batch_, cache_, batch_.slots[row], chosen[first + i]),
                    cache_.format};
    }
  }

 private:
  const Batch& batch_;
  PagedCache cache_;
  Tensor selection_;
};

// The window, from the ring and from the batch's own entries, and then the compressed entries.
class WindowEntries final : public EntryFinder {
 public:
  WindowEntries(const Batch& batch, const WindowAttentionArgs& args, const std::byte* fresh)
      : batch_(batch),
        args_(args),
        fresh_(fresh),
        compressed_(batch, args.compressed, args.selection) {}

  int Count(int row) const override {
    const auto [oldest, newest] = reference::WindowOf(batch_, args_, row);
    return newest - oldest + 1 + compressed_.Count(row);
  }

  void Find(int row, int first, std::span<FoundEntry> entries) const override {
    const auto [oldest, newest] = reference::WindowOf(batch_, args_, row);
    const int window_size = newest - oldest + 1;
    const int first_row = row - batch_.offsets[row];
    const int num_recent = std::clamp<int>(window_size - first, 0, entries.size());
    for (int i = 0; i < num_recent; ++i) {
      const int position = oldest + first + i;
      const int offset = position - batch_.positions[first_row];
      entries[i].format = args_.recent.format;
      entries[i].bytes =
          offset < 0 ? RingEntry(args_.recent, batch_.slots[row], position)
                     : fresh_ + (first_row + offset) * EntryBytes(args_.recent.format, kLatentDim);
    }
    compressed_.Find(row, first + num_recent - window_size, entries.subspan(num_recent));
  }

 private:
  const Batch& batch_;
  const WindowAttentionArgs& args_;
  const std::byte* fresh_;
  PagedEntries compressed_;
};

// Padding rows share their entries, and threads must not race to write them.
template <typename Store>
void StoreEntries(ThreadPool& pool, const Batch& batch, const Store& store) {
  pool.ParallelFor(batch.num_tokens, [&](int64_t row, int thread) {
    if (batch.slots[row] != kIdleSlot) store(row, thread);
  });
  for (int row = 0; row < batch.num_tokens; ++row) {
    if (batch.slots[row] == kIdleSlot) store(row, 0);
  }
}

// Moves one head's queries into the latent space. The key half of kv_b is stored by rows, which
// makes it the right side of a Gemm once it is decoded.
void AbsorbQueries(const Kernels& kernels, const MlaAttentionArgs& args, const Tensor& q, int head,
                   const Tensor& decoded, const TiledAttention& attention) {
  const HostMatrix kv_b(args.kv_b.whole);
  const FormatTraits& traits = TraitsOf(kv_b.shape().format);
  const DType scale_dtype = kv_b.Group(head).scale_dtype;
  ForEachChunk(kNopeDim, decoded.rows, [&](int first, int count) {
    for (int i = 0; i < count; ++i) {
      if (IsBlockFormat(kv_b.shape().format)) {
        kv_b.DecodeRow(head, first + i, decoded.Row<float>(i));
        continue;
      }
      kernels.decode({.format = kv_b.shape().format,
                      .values = kv_b.Values(head, first + i),
                      .count = kLatentDim,
                      .group_size = traits.scale_cols > 0 ? traits.scale_cols : kLatentDim,
                      .scales = traits.scale_rows > 0 ? kv_b.Scales(head, first + i) : nullptr,
                      .scale_dtype = scale_dtype},
                     decoded.Row<float>(i));
    }
    const auto rows = Addresses<kAttentionRows>(
        q.Row<float>(0) + head * (kNopeDim + kRopeDim) + first, q.stride, q.rows);
    kernels.gemm({.rows = static_cast<int>(q.rows),
                  .cols = kLatentDim,
                  .depth = count,
                  .a = rows.data(),
                  .b = decoded.Row<float>(0),
                  .b_stride = decoded.stride,
                  .c = attention.Query(0, head).data(),
                  .c_stride = attention.query_stride(),
                  .accumulate = first > 0});
  });
}

// Likewise with keys that are stored transposed, through rows of `queries` from `first` on.
void AbsorbBySplitKeys(const Kernels& kernels, const Matrix& keys, const Tensor& q, int head,
                       const Activations& queries, int first, const TiledAttention& attention) {
  for (int row = 0; row < q.rows; ++row) {
    std::copy_n(q.Row<float>(row) + head * (kNopeDim + kRopeDim), kNopeDim,
                queries.Row(first + row));
    queries.Commit(first + row, 0, kNopeDim);
  }
  const TokenBlock tokens(queries, first, q.rows);
  for (int col = 0; col < kLatentDim; col += kPanelRows) {
    Tile tile;
    tokens.Multiply(kernels, HostMatrix(keys), head, col, tile);
    for (int row = 0; row < q.rows; ++row) {
      std::copy_n(tile[row], kPanelRows, attention.Query(row, head).data() + col);
    }
  }
}

// Brings one head's outputs back from the latent space, through rows of `latents` from `first` on.
void ExpandValues(const Kernels& kernels, const LatentUp& kv_b, const TiledAttention& attention,
                  int head, const Activations& latents, int first, const Tensor& out) {
  for (int row = 0; row < out.rows; ++row) {
    attention.ReadOutput(row, head, {latents.Row(first + row), kLatentDim});
    latents.Commit(first + row, 0, kLatentDim);
  }
  const TokenBlock tokens(latents, first, out.rows);
  for (int col = 0; col < kNopeDim; col += kPanelRows) {
    Tile tile;
    tokens.Multiply(kernels, HostMatrix(kv_b.split() ? kv_b.values : kv_b.whole), head,
                    (kv_b.split() ? 0 : kNopeDim) + col, tile);
    for (int row = 0; row < out.rows; ++row) {
      std::copy_n(tile[row], kPanelRows, out.Row<float>(row) + head * kNopeDim + col);
    }
  }
}

void AttendToWindow(ThreadPool& pool, const Batch& batch, const WindowAttentionArgs& args,
                    const std::byte* fresh, TiledAttention& attention) {
  // With one row, tasks of this many heads still give the threads something to share.
  constexpr int kHeadsPerTask = 16;
  const int heads = args.q.cols / kLatentDim;
  const int tasks_per_row = CeilDiv(heads, kHeadsPerTask);
  ForEachChunk(batch.num_tokens, kAttentionRows, [&](int first, int count) {
    const auto for_each_head = [&](const auto& body) {
      pool.ParallelFor(count * tasks_per_row, [&](int64_t task, int) {
        const int row = task / tasks_per_row;
        const int first_head = task % tasks_per_row * kHeadsPerTask;
        const Rotation rotation(args.rope, batch.positions[first + row]);
        for (int head = first_head; head < std::min(first_head + kHeadsPerTask, heads); ++head) {
          body(row, head, rotation);
        }
      });
    };
    for_each_head([&](int row, int head, const Rotation& rotation) {
      reference::PrepareWindowQuery(args, rotation, first + row, head, attention.Query(row, head));
    });
    attention.Run(WindowEntries(batch, args, fresh), first, count);
    for_each_head([&](int row, int head, const Rotation& rotation) {
      const Vector out = Block(RowOf(args.out, first + row), head, kLatentDim);
      attention.ReadOutput(row, head, out, args.sinks[head]);
      reference::FinishWindowOutput(args, rotation, out);
    });
  });
}

}  // namespace

void GqaAttention(Context context, const Batch& batch, const GqaAttentionArgs& args) {
  const int heads = args.q.cols / args.head_dim;
  TiledAttention attention(context,
                           {.heads = heads,
                            .key_dim = args.head_dim,
                            .value_dim = args.head_dim,
                            .kv_heads = static_cast<int>(args.k.cols / args.head_dim),
                            .scale = args.scale},
                           batch.num_tokens);
  const Tensor entries = context.TakeRows(context.pool.num_threads(), args.cache.width);
  if (context.scratch.measuring()) return;

  StoreEntries(context.pool, batch, [&](int row, int thread) {
    reference::StoreGqaEntry(batch, args, row, RowOf(entries, thread));
  });
  ForEachChunk(batch.num_tokens, kAttentionRows, [&](int first, int count) {
    context.pool.ParallelFor(count, [&](int64_t row, int) {
      const Rotation rotation(args.rope, batch.positions[first + row], args.head_dim);
      for (int head = 0; head < heads; ++head) {
        const Vector query = attention.Query(row, head);
        std::ranges::copy(Block(RowOf(args.q, first + row), head, args.head_dim), query.begin());
        rotation.HalfSplit(query);
      }
    });
    attention.Run(PagedEntries(batch, args.cache, {}), first, count);
    context.pool.ParallelFor(count, [&](int64_t row, int) {
      for (int head = 0; head < heads; ++head) {
        attention.ReadOutput(row, head, Block(RowOf(args.out, first + row), head, args.head_dim));
      }
    });
  });
}

void MlaAttention(Context context, const Batch& batch, const MlaAttentionArgs& args) {
  constexpr int kDecodedRows = 32;
  const int heads = args.kv_b.heads();
  const int num_threads = context.pool.num_threads();
  TiledAttention attention(
      context,
      {.heads = heads, .key_dim = kLatentEntryDim, .value_dim = kLatentDim, .scale = args.scale},
      batch.num_tokens);
  const Tensor decoded = context.TakeRows(num_threads * kDecodedRows, kLatentDim);
  const Activations latents(context, num_threads * kAttentionRows, kLatentDim,
                            InputForms::Of(args.kv_b.whole, args.kv_b.keys, args.kv_b.values));
  if (context.scratch.measuring()) return;

  StoreEntries(context.pool, batch,
               [&](int row, int) { reference::StoreMlaEntry(batch, args, row); });
  ForEachChunk(batch.num_tokens, kAttentionRows, [&](int first, int count) {
    const Tensor q = args.q.Rows(first, count);
    context.pool.ParallelFor(heads, [&](int64_t head, int thread) {
      if (args.kv_b.split()) {
        AbsorbBySplitKeys(context.kernels, args.kv_b.keys, q, head, latents,
                          thread * kAttentionRows, attention);
      } else {
        AbsorbQueries(context.kernels, args, q, head,
                      decoded.Rows(thread * kDecodedRows, kDecodedRows), attention);
      }
    });
    context.pool.ParallelFor(count, [&](int64_t row, int) {
      const Rotation rotation(args.rope, batch.positions[first + row]);
      for (int head = 0; head < heads; ++head) {
        const Vector rotary = attention.Query(row, head).last(kRopeDim);
        std::ranges::copy(Block(RowOf(q, row), head, kNopeDim + kRopeDim).last(kRopeDim),
                          rotary.begin());
        rotation.Interleaved(rotary);
      }
    });
    attention.Run(PagedEntries(batch, args.cache, args.selection), first, count);
    context.pool.ParallelFor(heads, [&](int64_t head, int thread) {
      ExpandValues(context.kernels, args.kv_b, attention, head, latents, thread * kAttentionRows,
                   args.out.Rows(first, count));
    });
  });
}

void WindowAttention(Context context, const Batch& batch, const WindowAttentionArgs& args) {
  const bool attends = args.mode != WindowMode::kStoreOnly;
  const int64_t entry_bytes = EntryBytes(args.recent.format, kLatentDim);
  // The batch's entries wait here, since in the ring they would replace some that are still needed.
  auto* fresh = context.scratch.Take<std::byte>(batch.num_tokens * entry_bytes);
  std::optional<TiledAttention> attention;
  if (attends) {
    attention.emplace(context,
                      AttentionShape{.heads = static_cast<int>(args.q.cols / kLatentDim),
                                     .key_dim = kLatentDim,
                                     .value_dim = kLatentDim,
                                     .scale = 1 / std::sqrt(float{kLatentDim})},
                      batch.num_tokens);
  }
  if (context.scratch.measuring()) return;

  context.pool.ParallelFor(batch.num_tokens, [&](int64_t row, int) {
    std::array<float, kLatentDim> entry;
    reference::NormalizeAndRotate(args.kv_norm, Rotation(args.rope, batch.positions[row]),
                                  RowOf(args.kv, row), entry);
    reference::EncodeEntry(args.recent.format, entry, fresh + row * entry_bytes);
  });
  if (attends) AttendToWindow(context.pool, batch, args, fresh, *attention);
  if (args.mode == WindowMode::kBlock) return;
  for (int row = 0; row < batch.num_tokens; ++row) {
    std::copy_n(fresh + row * entry_bytes, entry_bytes,
                RingEntry(args.recent, batch.slots[row], batch.positions[row]));
  }
}

}  // namespace hadal::cpu
