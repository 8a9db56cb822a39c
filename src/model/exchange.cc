#include "model/exchange.h"

#include <algorithm>
#include <utility>

#include "model/builder.h"
#include "model/layers/projections.h"

namespace hadal {
namespace {

constexpr int kLogitTileRows = 128;

size_t BytesOf(const Tensor& x) { return x.rows * x.cols * ElementBytes(x.dtype); }

void AddOrCopy(Backend& backend, const Tensor& x, float scale, const Tensor& out, bool accumulate) {
  backend.AddBlocks({.x = x,
                     .out = out,
                     .width = static_cast<int>(x.cols),
                     .scale = scale,
                     .keep = accumulate ? 1.0F : 0.0F});
}

}  // namespace

Exchange::Exchange(Builder& builder, Communicator* communicator)
    : sharding_(builder.options().sharding), communicator_(communicator) {
  if (sharding_.tp_size == 1) return;
  const ModelConfig& config = builder.config();
  const int max_tokens = builder.options().max_tokens;
  const int64_t all_rows = int64_t{sharding_.dp_size} * max_tokens;
  rows_ = builder.Rows(all_rows, config.hidden_size, builder.backend().info().activation_dtype);
  tokens_ = builder.Rows(all_rows, 1, DType::kI32);
  if (sharding_.dp_size > 1) return;
  logits_ = builder.Rows(sharding_.tp_size * std::min(max_tokens, kLogitTileRows),
                         config.vocab_size / sharding_.tp_size, DType::kF32);
}

// Each group sums into its own rows, so that one collective over all ranks serves every group.
void Exchange::ProjectHeads(const Pass& pass, const HeadCut& cut, const Tensor& heads,
                            Projection output) const {
  Backend& backend = pass.backend;
  if (cut.ways == 1) return Project(backend, heads, {}, output);
  const int copies = sharding_.group_size() / cut.ways;
  if (cut.part != 0) output.bias = nullptr;
  if (sharding_.dp_size == 1 && copies == 1 && !output.accumulate) {
    Project(backend, heads, {}, output);
    return AllReduce(output.out);
  }
  const Place place = PlaceOf(pass);
  const Tensor all = rows_.Rows(0, place.total);
  const Tensor own = all.Rows(place.own.first, place.own.count);
  if (sharding_.dp_size > 1) backend.Zero(all.data, BytesOf(all));
  Project(backend, heads, {}, {.weight = output.weight, .out = own, .bias = output.bias});
  AllReduce(all);
  AddOrCopy(backend, own, 1.0F / copies, output.out, output.accumulate);
}

// The residual stays out of the sum, which would round it once for each rank.
void Exchange::FeedForward(const Pass& pass, FeedForwardArgs args) const {
  Backend& backend = pass.backend;
  if (sharding_.tp_size == 1) return backend.FeedForward(args);
  const Tensor result = args.out;
  const bool accumulate = std::exchange(args.accumulate, false);
  const Place place = PlaceOf(pass);
  if (sharding_.dp_size > 1) {
    args.out = args.x = Gather(backend, place, args.x, rows_);
    args.idle_rows = nullptr;  // They are not worth another collective.
    if (args.router.hash_table != nullptr || args.image_bias != nullptr) {
      const Tensor own =
          Tensor::Dense(const_cast<int32_t*>(args.tokens), DType::kI32, place.own.count, 1);
      args.tokens = Gather(backend, place, own, tokens_).Row<int32_t>(0);
    }
  } else if (accumulate) {
    args.out = rows_.Rows(0, place.total);
  }

  if (args.experts.absent() && args.shared.absent()) {
    backend.Zero(args.out.data, BytesOf(args.out));
  } else {
    backend.FeedForward(args);
  }
  AllReduce(args.out);
  if (sharding_.dp_size > 1 || accumulate) {
    AddOrCopy(backend, args.out.Rows(place.own.first, place.own.count), 1, result, accumulate);
  }
}

void Exchange::Logits(Backend& backend, const Matrix& head, const Tensor& x,
                      const Tensor& out) const {
  if (head.shape.rows == out.cols) return Project(backend, x, {}, {.weight = head, .out = out});
  const int ranks = sharding_.tp_size;
  const int64_t width = logits_.cols;
  const int64_t tile_rows = logits_.rows / ranks;
  for (int64_t first = 0; first < out.rows; first += tile_rows) {
    const int rows = std::min(tile_rows, out.rows - first);
    const Tensor tile = out.Rows(first, rows);
    // The parts of a single row already lie as the collective wants them.
    const Tensor parts = rows == 1 ? Tensor::Dense(tile.data, DType::kF32, ranks, width)
                                   : logits_.Rows(0, ranks * rows);
    Project(backend, x.Rows(first, rows), {},
            {.weight = head, .out = parts.Rows(sharding_.rank * rows, rows)});
    AllGather(parts);
    for (int rank = 0; rows > 1 && rank < ranks; ++rank) {
      backend.CopyRows({.x = parts.Rows(rank * rows, rows),
                        .out = tile.Cols(rank * width, width),
                        .count = rows});
    }
  }
}

Exchange::Place Exchange::PlaceOf(const Pass& pass) const {
  const auto& [counts, rows_per_count] = pass.groups;
  Place place = {.own = {.count = pass.batch.num_tokens}};
  for (int group = 0; group < sharding_.dp_size; ++group) {
    const int rows = counts.empty() ? place.own.count : counts[group] * rows_per_count;
    if (group == sharding_.group()) place.own.first = place.total;
    place.total += rows;
    place.even = place.even && rows == place.own.count;
  }
  return place;
}

// Uneven groups meet in a sum with zeros, which is exact and pads nobody's rows.
Tensor Exchange::Gather(Backend& backend, const Place& place, const Tensor& own,
                        const Tensor& room) const {
  const Tensor all = room.Rows(0, place.total);
  const bool in_blocks = place.even && sharding_.group_size() == 1;
  if (!in_blocks) backend.Zero(all.data, BytesOf(all));
  if (sharding_.rank_in_group() == 0) {
    backend.CopyRows(
        {.x = own, .out = all.Rows(place.own.first, place.own.count), .count = place.own.count});
  }
  if (in_blocks) {
    AllGather(all);
  } else {
    AllReduce(all);
  }
  return all;
}

void Exchange::AllReduce(const Tensor& x) const {
  if (communicator_ != nullptr) communicator_->AllReduce(x);
}

void Exchange::AllGather(const Tensor& blocks) const {
  if (communicator_ == nullptr) return;
  communicator_->AllGather(blocks.data, BytesOf(blocks) / sharding_.tp_size);
}

}  // namespace hadal
