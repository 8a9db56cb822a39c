#include "model/testing/model_runner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/create.h"
#include "base/error.h"

namespace hadal {
namespace {

constexpr int kPositionLimit = ModelRunner::kPagesPerSlot * kPageTokens;

LogitRows SplitRows(const std::vector<float>& values, int width) {
  LogitRows rows;
  for (auto row = values.begin(); row != values.end(); row += width) {
    rows.emplace_back(row, row + width);
  }
  return rows;
}

}  // namespace

std::unique_ptr<Backend> OpenReference() { return CreateBackend({.device = Device::kReference}); }

ModelRunner::ModelRunner(const ModelOptions& options)
    : backend_(OpenReference()), model_(*backend_, options), page_table_(kSlots * kPagesPerSlot) {
  model_.Load();
  const auto allocate = [&](int64_t bytes) -> void* {
    return caches_.emplace_back(backend_->Allocate(bytes, MemoryKind::kDevice)).get();
  };
  std::vector<void*> pools, rings;
  for (const PoolPlan& pool : model_.plan().pools) {
    pools.push_back(allocate(pool.page_bytes * std::ssize(page_table_)));
  }
  for (const RingPlan& ring : model_.plan().rings) {
    rings.push_back(allocate(ring.slot_bytes() * kSlots));
  }
  model_.BindCache(pools, rings);
  std::iota(page_table_.rbegin(), page_table_.rend(), 0);
}

LogitRows ModelRunner::Step(const std::vector<Feed>& feeds) {
  for (Tokens* column : {&tokens_, &slots_, &positions_, &offsets_}) column->clear();
  prefills_.clear();
  std::vector<int> needed_from;
  batch_ = {.position_limit = kPositionLimit,
            .page_table = Tensor::Dense(page_table_.data(), DType::kI32, kSlots, kPagesPerSlot)};
  for (const Feed& feed : feeds) {
    const int count = static_cast<int>(feed.tokens.size());
    if (feed.decode) {
      batch_.num_decode_tokens += count;
      batch_.rows_per_decode = count;
    } else {
      prefills_.push_back({feed.slot, batch_.num_tokens, count, feed.position});
      needed_from.push_back(feed.needed_from);
    }
    batch_.num_tokens += count;
    for (int i = 0; i < count; ++i) {
      tokens_.push_back(feed.tokens[i]);
      slots_.push_back(feed.slot);
      positions_.push_back(feed.position + i);
      offsets_.push_back(i);
    }
  }
  batch_.prefills = prefills_;
  batch_.slots = slots_.data();
  batch_.positions = positions_.data();
  batch_.offsets = offsets_.data();
  model_.Forward(batch_, tokens_.data(), {}, {.needed_from = needed_from});

  const int vocab_size = model_.config().vocab_size;
  std::vector<float> logits(tokens_.size() * vocab_size);
  Tokens rows(tokens_.size());
  std::iota(rows.begin(), rows.end(), 0);
  const Tensor out = Tensor::Dense(logits.data(), DType::kF32, batch_.num_tokens, vocab_size);
  // Half through each of the model's two ways to them.
  const int half = batch_.num_tokens / 2;
  model_.LogitsOfRange(0, out.Rows(0, half));
  model_.Logits(rows.data() + half, out.Rows(half, out.rows - half));
  return SplitRows(logits, vocab_size);
}

LogitRows ModelRunner::Score(std::span<const int32_t> tokens, int chunk) {
  LogitRows logits;
  for (int position = 0; position < std::ssize(tokens); position += chunk) {
    const auto count = std::min<size_t>(chunk, tokens.size() - position);
    const LogitRows rows =
        Step({{.position = position, .tokens = tokens.subspan(position, count)}});
    logits.insert(logits.end(), rows.begin(), rows.end());
  }
  return logits;
}

void ModelRunner::ExtendDrafter(std::span<const int32_t> next_tokens) {
  HADAL_CHECK(std::ssize(next_tokens) == batch_.num_tokens);
  model_.ExtendDrafter(batch_, next_tokens.data());
}

Drafts ModelRunner::Draft(const std::vector<DraftStart>& starts, int num_drafts) {
  Tokens slots, last_rows, lengths(kSlots), pending(kSlots * kMaxDecodeRows);
  for (const DraftStart& start : starts) {
    slots.push_back(start.slot);
    last_rows.push_back(start.last_row);
    lengths[start.slot] = start.length;
    pending[start.slot * kMaxDecodeRows] = start.next_token;
  }
  const int count = static_cast<int>(starts.size());
  const int vocab_size = model_.config().vocab_size;
  std::vector<float> logits(count * num_drafts * vocab_size);
  model_.Draft(
      {.num_sequences = count,
       .sequence_slots = slots.data(),
       .last_rows = last_rows.data(),
       .num_drafts = num_drafts,
       .progress = {lengths.data(),
                    Tensor::Dense(pending.data(), DType::kI32, kSlots, kMaxDecodeRows)},
       .page_table = batch_.page_table,
       .position_limit = kPositionLimit,
       .logits = Tensor::Dense(logits.data(), DType::kF32, count * num_drafts, vocab_size)});

  Drafts drafts = {.logits = SplitRows(logits, vocab_size)};
  for (const int slot : slots) {
    const auto first = pending.begin() + slot * kMaxDecodeRows + 1;
    drafts.tokens.insert(drafts.tokens.end(), first, first + num_drafts);
  }
  return drafts;
}

float MaxDifference(const LogitRows& a, const LogitRows& b) {
  HADAL_CHECK(a.size() == b.size() && !a.empty(), "{} and {} rows", a.size(), b.size());
  float largest = 0;
  for (size_t row = 0; row < a.size(); ++row) {
    for (size_t i = 0; i < a[row].size(); ++i) {
      const float difference = std::abs(a[row][i] - b[row][i]);
      if (std::isnan(difference)) return INFINITY;
      largest = std::max(largest, difference);
    }
  }
  return largest;
}

double LogProbability(const std::vector<float>& logits, int token) {
  const float best = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - best);
  return logits[token] - best - std::log(sum);
}

}  // namespace hadal
