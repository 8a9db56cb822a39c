#include "backend/suite/script.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace hadal::suite {
namespace {

constexpr int kLoosePositionLimit = 32768;

// Decoding sequences and prompts alike, in the order of their rows.
std::vector<Step::Prefill> RunsOf(const Step& step) {
  std::vector<Step::Prefill> runs;
  runs.reserve(step.decodes.size() + step.prefills.size());
  for (const auto [slot, position] : step.decodes) {
    runs.push_back({slot, position, step.rows_per_decode});
  }
  runs.insert(runs.end(), step.prefills.begin(), step.prefills.end());
  return runs;
}

std::string Describe(const Step& step, int position_limit) {
  constexpr size_t kMaxListed = 6;
  std::string text =
      fmt::format("limit {}, {} decodes, slot@position+rows:", position_limit, step.decodes.size());
  const std::vector<Step::Prefill> runs = RunsOf(step);
  for (const auto [slot, position, count] :
       std::span(runs).first(std::min(runs.size(), kMaxListed))) {
    text += fmt::format(" {}@{}+{}", slot, position, count);
  }
  return runs.size() > kMaxListed ? text + " ..." : text;
}

}  // namespace

Script AwkwardScript() {
  constexpr Step::Decode kIdle = {kIdleSlot, 0};
  return {
      {},
      {.prefills = {{1, 0, 1}}},
      {.decodes = {{1, 1}}},
      {.prefills = {{2, 0, 7}, {3, 0, 126}, {1, 2, 17}}},
      {.decodes = {{3, 126}, {2, 7}, {1, 19}, kIdle}},
      {.decodes = {{3, 127}, {2, 8}}, .position_limit = kLoosePositionLimit},
      {.decodes = {{3, 128}}, .prefills = {{4, 0, 301}, {2, 9, 33}}},
      {.rows_per_decode = 2, .decodes = {{1, 20}, {2, 42}, kIdle, kIdle}},
      {.rows_per_decode = 4, .decodes = {{1, 21}, {4, 301}}, .prefills = {{3, 129, 122}}},
      // The drafts cross a page edge and complete groups, are rejected, and are made again.
      {.rows_per_decode = 8, .decodes = {{3, 251}, {4, 302}}},
      {.rows_per_decode = 6,
       .decodes = {{3, 252}, {4, 305}, {2, 43}, kIdle},
       .position_limit = kLoosePositionLimit},
      {.rows_per_decode = 3, .decodes = {{3, 255}, {1, 23}}},
      {.decodes = {{3, 256}}, .prefills = {{2, 44, 65}, {1, 24, 1}, {4, 306, 9}}},
      {.prefills = {{2, 109, 150}, {3, 0, 12}}, .position_limit = kLoosePositionLimit},
      {.decodes = {{2, 259}, {3, 12}, {4, 315}, {1, 25}}},
  };
}

Script BriefScript() {
  return {
      {.prefills = {{1, 0, 9}, {2, 0, 35}}},
      {.decodes = {{2, 35}}},
      {.rows_per_decode = 2, .decodes = {{2, 36}, {1, 9}}, .position_limit = kLoosePositionLimit},
      {.decodes = {{1, 10}}, .prefills = {{2, 37, 17}}},
  };
}

Script LongScript(int length, int chunk) {
  return {
      {.prefills = {{1, 0, length}, {2, 0, 70}}, .only_history = true},
      {.decodes = {{1, length}}},
      {.rows_per_decode = 2,
       .decodes = {{2, 70}, {1, length + 1}, {kIdleSlot, 0}},
       .position_limit = 2 * length + kLoosePositionLimit},
      {.decodes = {{2, 71}}, .prefills = {{1, length + 2, chunk}}},
  };
}

Script CrowdScript(int num_sequences, int rows_per_decode) {
  Script script = {{.only_history = true}, {.rows_per_decode = rows_per_decode}};
  for (int slot = 1; slot <= num_sequences; ++slot) {
    const int length = 1 + slot * 37 % 140;
    script[0].prefills.push_back({slot, 0, length});
    script[1].decodes.push_back({slot, length});
  }
  return script;
}

Sequences::Sequences(Rig& rig, const Script& script) : rig_(rig) {
  std::vector<int> pages_by_slot = {1};
  int position_limit = 1;
  for (const Step& step : script) {
    position_limit = std::max(position_limit, step.position_limit);
    for (const auto [slot, position, count] : RunsOf(step)) {
      pages_by_slot.resize(std::max<size_t>(pages_by_slot.size(), slot + 1));
      pages_by_slot[slot] = std::max(pages_by_slot[slot], CeilDiv(position + count, kPageTokens));
      position_limit = std::max(position_limit, position + count);
    }
  }
  num_slots_ = pages_by_slot.size();
  num_pages_ = 1;
  for (const int pages : pages_by_slot) num_pages_ += pages;

  // Past its end, a sequence's table names a page that is never written.
  const std::vector<int32_t> shuffled = rig.random().Permutation(num_pages_);
  const int table_width = CeilDiv(position_limit, kPageTokens);
  std::vector<int32_t> table(num_slots_ * table_width, shuffled.back());
  for (int slot = 0, taken = 0; slot < num_slots_; taken += pages_by_slot[slot++]) {
    std::copy_n(&shuffled[taken], pages_by_slot[slot], &table[slot * table_width]);
  }
  batch_.page_table = rig.Ints(table_width, table);
}

PagedCache Sequences::NewCache(CacheFormat format, int width, int ratio) {
  PagedCache cache = {.format = format, .width = width, .ratio = ratio};
  cache.data = rig_.Poisoned(num_pages_ * cache.page_bytes());
  return cache;
}

RingCache Sequences::NewRing(CacheFormat format, int width, int span) {
  RingCache ring = {.format = format, .width = width, .capacity = span + kMaxDecodeRows};
  ring.data = rig_.Poisoned(num_slots_ * ring.slot_bytes());
  return ring;
}

Rope Sequences::NewRope(int width, float magnitude) {
  std::vector<float> frequencies(width / 2);
  for (int i = 0; i < width / 2; ++i) frequencies[i] = std::pow(10000.0F, -2.0F * i / width);
  return {rig_.Upload(frequencies), magnitude};
}

const Batch& Sequences::Begin(const Step& step) {
  std::vector<int32_t> slots;
  std::vector<int32_t> offsets;
  positions_.clear();
  prefills_.clear();
  idle_rows_.clear();
  batch_.rows_per_decode = step.rows_per_decode;
  batch_.num_decode_tokens = step.decodes.size() * step.rows_per_decode;
  batch_.position_limit = std::max(step.position_limit, 1);
  for (const auto [slot, position, count] : RunsOf(step)) {
    const int first_row = slots.size();
    if (first_row >= batch_.num_decode_tokens)
      prefills_.push_back({slot, first_row, count, position});
    for (int offset = 0; offset < count; ++offset) {
      slots.push_back(slot);
      offsets.push_back(offset);
      positions_.push_back(position + offset);
      idle_rows_.push_back(slot == kIdleSlot);
    }
    batch_.position_limit = std::max(batch_.position_limit, position + count);
  }
  batch_.num_tokens = slots.size();
  batch_.prefills = prefills_;
  batch_.slots = rig_.Upload(slots);
  batch_.positions = rig_.Upload(positions_);
  batch_.offsets = rig_.Upload(offsets);
  label_ = Describe(step, batch_.position_limit);
  return batch_;
}

void Sequences::Run(const std::function<void()>& ops) {
  rig_.Run(label_, ops, prefills_.empty() ? Rig::Launch::kSometimesAsGraph : Rig::Launch::kDirect);
}

Tensor Sequences::RandomSelection(const PagedCache& cache, int top_k) {
  std::vector<int32_t> selection;
  for (const int position : positions_) {
    std::vector<int32_t> row = rig_.random().AscendingSubset(top_k, cache.VisibleEntries(position));
    row.resize(top_k, position % 2 == 0 ? -1 : 1 << 30);
    selection.insert(selection.end(), row.begin(), row.end());
  }
  return rig_.Ints(top_k, selection);
}

}  // namespace hadal::suite
