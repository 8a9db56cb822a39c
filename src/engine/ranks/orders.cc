#include "engine/ranks/orders.h"

#include <algorithm>
#include <memory>
#include <span>
#include <utility>

#include "backend/batch.h"

namespace hadal {
namespace {

// Null stands for an array that the step does not have.
template <typename T>
void PutValues(const T* values, int count, WireWriter& writer) {
  writer.PutArray(std::span(values, values == nullptr ? 0 : count));
}

void PutScores(const ScoreTable& table, int rows, WireWriter& writer) {
  writer.Put(table.num_top);
  PutValues(table.logprobs, rows, writer);
  PutValues(table.top_logprobs, rows * table.num_top, writer);
  PutValues(table.top_tokens, rows * table.num_top, writer);
}

void PutImages(const std::vector<ImageSpan>& spans, WireWriter& order) {
  order.Put(spans.size());
  for (const auto& [first, image] : spans) {
    order.Put(first, image->width, image->height, image->num_tokens, image->digest);
    order.PutArray(image->pixels);
  }
}

std::vector<ImageSpan> GetImages(WireReader& order) {
  std::vector<ImageSpan> spans(order.Next<size_t>());
  for (ImageSpan& span : spans) {
    const auto image = std::make_shared<Image>();
    order.Get(span.first, image->width, image->height, image->num_tokens, image->digest);
    order.GetArray(image->pixels);
    span.image = image;
  }
  return spans;
}

}  // namespace

bool MoveRecorder::SpillPage(int32_t page, int32_t host_page) {
  if (local_ != nullptr && !local_->SpillPage(page, host_page)) return false;
  moves_.push_back({Move::kSpill, page, host_page});
  return true;
}

void MoveRecorder::RestorePage(int32_t host_page, int32_t page) {
  if (local_ != nullptr) local_->RestorePage(host_page, page);
  moves_.push_back({Move::kRestore, page, host_page});
}

bool MoveRecorder::SaveSnapshot(int slot, int length, int32_t snapshot) {
  if (local_ != nullptr && !local_->SaveSnapshot(slot, length, snapshot)) return false;
  moves_.push_back({Move::kSave, slot, snapshot, length});
  return true;
}

void MoveRecorder::RestoreSnapshot(int32_t snapshot, int length, int slot) {
  if (local_ != nullptr) local_->RestoreSnapshot(snapshot, length, slot);
  moves_.push_back({Move::kRestoreSnapshot, slot, snapshot, length});
}

void MoveRecorder::ExportPages(std::span<const int32_t> pages, int buffer) {
  if (local_ != nullptr) local_->ExportPages(pages, buffer);
  moves_.push_back({Move::kExportPages, 0, buffer, static_cast<int32_t>(pages.size())});
  pages_.insert(pages_.end(), pages.begin(), pages.end());
}

void MoveRecorder::ExportSnapshot(int32_t snapshot, int buffer) {
  if (local_ != nullptr) local_->ExportSnapshot(snapshot, buffer);
  moves_.push_back({Move::kExportSnapshot, snapshot, buffer});
}

void MoveRecorder::ImportPages(int buffer, std::span<const int32_t> pages) {
  if (local_ != nullptr) local_->ImportPages(buffer, pages);
  moves_.push_back({Move::kImportPages, 0, buffer, static_cast<int32_t>(pages.size())});
  pages_.insert(pages_.end(), pages.begin(), pages.end());
}

void MoveRecorder::ImportSnapshot(int buffer, int length, int slot) {
  if (local_ != nullptr) local_->ImportSnapshot(buffer, length, slot);
  moves_.push_back({Move::kImportSnapshot, slot, buffer, length});
}

void MoveRecorder::AwaitBuffer(int buffer) {
  if (local_ != nullptr) local_->AwaitBuffer(buffer);
  moves_.push_back({Move::kAwait, 0, buffer});
}

WireWriter MoveRecorder::BeginOrder(OrderKind kind) {
  WireWriter order;
  order.Put(kind);
  order.PutArray(moves_);
  order.PutArray(pages_);
  moves_.clear();
  pages_.clear();
  return order;
}

void MoveRecorder::Replay(WireReader& order, CacheMover& mover) {
  std::vector<Move> moves;
  order.GetArray(moves);
  std::vector<int32_t> pages;
  order.GetArray(pages);
  size_t num_taken = 0;
  const auto take_pages = [&](size_t count) {
    return std::span(pages).subspan(std::exchange(num_taken, num_taken + count), count);
  };
  for (const auto& [kind, on_device, on_host, length] : moves) {
    bool has_memory = true;
    switch (kind) {
      case Move::kSpill:
        has_memory = mover.SpillPage(on_device, on_host);
        break;
      case Move::kRestore:
        mover.RestorePage(on_host, on_device);
        break;
      case Move::kSave:
        has_memory = mover.SaveSnapshot(on_device, length, on_host);
        break;
      case Move::kRestoreSnapshot:
        mover.RestoreSnapshot(on_host, length, on_device);
        break;
      case Move::kExportPages:
        mover.ExportPages(take_pages(length), on_host);
        break;
      case Move::kExportSnapshot:
        mover.ExportSnapshot(on_device, on_host);
        break;
      case Move::kImportPages:
        mover.ImportPages(on_host, take_pages(length));
        break;
      case Move::kImportSnapshot:
        mover.ImportSnapshot(on_host, length, on_device);
        break;
      case Move::kAwait:
        mover.AwaitBuffer(on_host);
        break;
    }
    if (!has_memory) {
      Fail(ErrorCode::kOutOfMemory,
           "the host has no memory left for the prefix cache; lower --hicache-size");
    }
  }
}

void WriteStep(const Step& step, WireWriter& order) {
  order.Put(step.depth, step.least_chance, step.position_limit, step.logprobs, step.prompt_logprobs,
            step.constrained);
  order.PutArray(step.decode_slots);
  order.PutArray(step.groups);
  order.Put(step.starts.size(), step.page_updates.size(), step.chunks.size());
  for (const auto& [slot, request, tokens] : step.starts) {
    order.Put(slot, request->sampling, request->min_tokens, request->max_tokens,
              request->prompt.size());
    order.PutArray(request->logit_bias);
    order.PutArray(request->stop_token_ids);
    order.PutArray(request->cache_salt);
    PutImages(request->images, order);
    order.PutArray(tokens);
  }
  for (const auto& [slot, first, pages] : step.page_updates) {
    order.Put(slot, first);
    order.PutArray(pages);
  }
  for (const PrefillChunk& chunk : step.chunks) {
    order.Put(chunk.slot, chunk.first_position, chunk.num_tokens, chunk.first_scored,
              chunk.num_scored, chunk.needed_from);
  }
}

Step StepReader::Read(WireReader& order) {
  requests_.clear();
  pages_.clear();
  Step step;
  order.Get(step.depth, step.least_chance, step.position_limit, step.logprobs, step.prompt_logprobs,
            step.constrained);
  order.GetArray(step.decode_slots);
  order.GetArray(step.groups);
  step.starts.resize(order.Next<size_t>());
  step.page_updates.resize(order.Next<size_t>());
  step.chunks.resize(order.Next<size_t>());
  for (SlotStart& start : step.starts) {
    Request& request = requests_.emplace_back();
    size_t prompt_length = 0;
    order.Get(start.slot, request.sampling, request.min_tokens, request.max_tokens, prompt_length);
    order.GetArray(request.logit_bias);
    order.GetArray(request.stop_token_ids);
    order.GetArray(request.cache_salt);
    request.images = GetImages(order);
    std::vector<int32_t>& tokens = tokens_by_slot_[start.slot];
    order.GetArray(tokens);
    HADAL_CHECK(prompt_length <= tokens.size());
    request.prompt.assign(tokens.begin(), tokens.begin() + prompt_length);
    start.request = &request;
    start.tokens = tokens;
  }
  for (PageUpdate& update : step.page_updates) {
    order.Get(update.slot, update.first);
    order.GetArray(pages_.emplace_back());
    update.pages = pages_.back();
  }
  for (PrefillChunk& chunk : step.chunks) {
    order.Get(chunk.slot, chunk.first_position, chunk.num_tokens, chunk.first_scored,
              chunk.num_scored, chunk.needed_from);
    chunk.tokens = tokens_by_slot_.at(chunk.slot);
  }
  return step;
}

void WriteMasks(const SampleMasks& masks, WireWriter& order) {
  order.PutArray(masks.words.first(masks.num_masks * masks.words_per_mask));
  order.PutArray(masks.indices);
}

void ReadMasks(WireReader& order, SampleMasks& blank) {
  std::vector<uint32_t> words;
  std::vector<int32_t> indices;
  order.GetArray(words);
  order.GetArray(indices);
  HADAL_CHECK(words.size() <= blank.words.size() && indices.size() <= blank.indices.size());
  std::ranges::copy(words, blank.words.begin());
  std::ranges::copy(indices, blank.indices.begin());
  blank.num_masks = static_cast<int>(words.size()) / blank.words_per_mask;
}

OutputSizes OutputSizes::Of(const Step& step) {
  OutputSizes sizes;
  sizes.num_decoding =
      std::ssize(step.decode_slots) - std::ranges::count(step.decode_slots, kIdleSlot);
  sizes.num_samples = sizes.num_decoding * (step.depth + 1);
  for (const PrefillChunk& chunk : step.chunks) {
    if (chunk.is_last()) ++sizes.num_samples;
    sizes.num_scored += chunk.num_scored;
  }
  return sizes;
}

void WriteFailure(const std::optional<StepFailure>& failure, WireWriter& reply) {
  WireWriter part;
  if (failure) {
    part.PutArray(failure->message);
    part.Put(failure->rows.has_value());
    if (failure->rows) part.PutArray(*failure->rows);
  }
  reply.PutArray(part.bytes());
}

std::optional<StepFailure> TakeFailure(std::string& reply) {
  std::string part;
  WireReader(reply).GetArray(part);
  reply.erase(0, sizeof(uint64_t) + part.size());
  if (part.empty()) return std::nullopt;
  StepFailure failure;
  WireReader reader(part);
  reader.GetArray(failure.message);
  if (reader.Next<bool>()) reader.GetArray(failure.rows.emplace());
  return failure;
}

void WriteSamples(const StepOutput& output, const OutputSizes& sizes, WireWriter& reply) {
  PutValues(output.samples, sizes.num_samples, reply);
  PutValues(output.num_kept, sizes.num_decoding, reply);
}

void WriteOutput(const StepOutput& output, const OutputSizes& sizes, int num_slots,
                 WireWriter& reply) {
  WriteSamples(output, sizes, reply);
  PutValues(output.pending, num_slots * kMaxDecodeRows, reply);
  PutScores(output.sample_scores, sizes.num_samples, reply);
  PutScores(output.prompt_scores, sizes.num_scored, reply);
}

ReceivedOutput::ReceivedOutput(const std::string& reply) {
  WireReader reader(reply);
  reader.GetArray(samples_);
  reader.GetArray(num_kept_);
  reader.GetArray(pending_);
  for (Scores* scores : {&sample_scores_, &prompt_scores_}) {
    reader.Get(scores->num_top);
    reader.GetArray(scores->logprobs);
    reader.GetArray(scores->top_logprobs);
    reader.GetArray(scores->top_tokens);
  }
}

StepOutput ReceivedOutput::View() const {
  const auto view = [](const Scores& scores) {
    return ScoreTable{scores.num_top, scores.logprobs.data(), scores.top_tokens.data(),
                      scores.top_logprobs.data()};
  };
  return {samples_.data(), num_kept_.data(), view(sample_scores_), view(prompt_scores_),
          pending_.empty() ? nullptr : pending_.data()};
}

}  // namespace hadal
