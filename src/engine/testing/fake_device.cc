#include "engine/testing/fake_device.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace hadal {

FakeDevice::FakeDevice(const PageCacheOptions& options)
    : options_(options),
      layout_{.pools = {{.entries = kPageTokens, .entry_bytes = sizeof(uint64_t)}},
              .rings = {{.entries = options.needs_snapshots ? kWindow : 0,
                         .entry_bytes = sizeof(uint64_t)}},
              .lookahead = options.lookahead} {}

void FakeDevice::Launch(const Step& step) {
  for (const auto& [slot, first, pages] : step.page_updates) {
    std::vector<int32_t>& table = slots_[slot].page_table;
    table.resize(first);
    table.insert(table.end(), pages.begin(), pages.end());
  }
  for (const SlotStart& start : step.starts) {
    slots_[start.slot].seed = *start.request->sampling.seed;
  }
  Output& output = outputs_.emplace_back();
  for (const int32_t index : step.decode_slots) {
    Slot& slot = slots_.at(index);
    HADAL_CHECK(slot.length + step.depth < step.position_limit);
    Decode(slot, step.depth, output);
    Draft(slot, step.depth);
  }
  for (const PrefillChunk& chunk : step.chunks) {
    Prefill(chunk, output);
    if (chunk.is_last()) Draft(slots_.at(chunk.slot), step.depth);
  }
  if (step.logprobs) output.sample_logprobs.resize(output.samples.size());
}

StepOutput FakeDevice::Wait() {
  latest_output_ = std::move(outputs_.front());
  outputs_.pop_front();
  return {.samples = latest_output_.samples.data(),
          .num_kept = latest_output_.num_kept.data(),
          .sample_scores = {.logprobs = latest_output_.sample_logprobs.data()},
          .prompt_scores = {.logprobs = latest_output_.scored_positions.data()}};
}

std::vector<int32_t> FakeDevice::GenerateAlone(const PageCacheOptions& options,
                                               const Request& request) {
  FakeDevice device(options);
  Slot slot{.seed = *request.sampling.seed};
  slot.page_table.resize((request.prompt.size() + *request.max_tokens) / kPageTokens + 1);
  std::iota(slot.page_table.begin(), slot.page_table.end(), 0);

  std::vector<int32_t> tokens = request.prompt;
  std::vector<int32_t> output;
  for (int position = 0; std::ssize(output) < *request.max_tokens; ++position) {
    const int32_t sample = device.Forward(slot, position, tokens[position]);
    if (position + 1 == std::ssize(tokens)) {
      tokens.push_back(sample);
      output.push_back(sample);
      if (std::ranges::count(request.stop_token_ids, sample) > 0) break;
    }
    device.LinkNextToken(slot, position, tokens[position + 1]);
  }
  return output;
}

bool FakeDevice::SpillPage(int32_t page, int32_t host_page) {
  if (host_page >= host_items) return false;
  host_pages_[host_page] = pages_.at(page);
  return true;
}

void FakeDevice::RestorePage(int32_t host_page, int32_t page) {
  pages_[page] = host_pages_.at(host_page);
  ++num_restored_pages;
}

bool FakeDevice::SaveSnapshot(int slot, int length, int32_t snapshot) {
  if (snapshot >= host_items) return false;
  const std::lock_guard lock(mutex_);
  for (auto& [number, buffer] : buffers_) {
    if (buffer.snapshot == snapshot) buffer.snapshot = -1;
  }
  for (int i = 0; i < kWindow; ++i) {
    snapshots_[snapshot][i] = slots_.at(slot).ring[(length - kWindow + i) % kRingCapacity];
  }
  return true;
}

void FakeDevice::RestoreSnapshot(int32_t snapshot, int length, int slot) {
  for (int i = 0; i < kWindow; ++i) {
    slots_[slot].ring[(length - kWindow + i) % kRingCapacity] = snapshots_.at(snapshot)[i];
  }
}

FakeDevice::HostBuffer& FakeDevice::Enqueue(int buffer) {
  const std::lock_guard lock(mutex_);
  HADAL_CHECK(std::exchange(buffers_[buffer].is_awaited, false));
  return buffers_[buffer];
}

void FakeDevice::ExportPages(std::span<const int32_t> pages, int buffer) {
  std::vector<uint64_t>& words = Enqueue(buffer).words;
  words.clear();
  for (const int32_t page : pages)
    words.insert(words.end(), pages_.at(page).begin(), pages_.at(page).end());
}

void FakeDevice::ExportSnapshot(int32_t snapshot, int buffer) {
  HostBuffer& host = Enqueue(buffer);
  host.words.assign(snapshots_.at(snapshot).begin(), snapshots_.at(snapshot).end());
  host.snapshot = snapshot;
}

void FakeDevice::ImportPages(int buffer, std::span<const int32_t> pages) {
  const std::vector<uint64_t>& words = Enqueue(buffer).words;
  HADAL_CHECK(words.size() == pages.size() * kPageTokens);
  for (size_t i = 0; i < pages.size(); ++i) {
    std::copy_n(&words[i * kPageTokens], kPageTokens, pages_[pages[i]].begin());
  }
}

void FakeDevice::ImportSnapshot(int buffer, int length, int slot) {
  const std::vector<uint64_t>& words = Enqueue(buffer).words;
  for (int i = 0; i < kWindow; ++i) {
    slots_[slot].ring[(length - kWindow + i) % kRingCapacity] = words.at(i);
  }
}

void FakeDevice::AwaitBuffer(int buffer) {
  const std::lock_guard lock(mutex_);
  buffers_.at(buffer).is_awaited = true;
}

void FakeDevice::Read(int /*group*/, int buffer, Parcel parcel, std::byte* portable) {
  const std::lock_guard lock(mutex_);
  const HostBuffer& host = buffers_.at(buffer);
  const auto bytes = std::as_bytes(std::span(host.words));
  HADAL_CHECK(host.is_awaited && std::ssize(bytes) == layout_.BytesOf(parcel));
  HADAL_CHECK(!parcel.is_snapshot() || host.snapshot >= 0);
  std::ranges::copy(bytes, portable);
}

void FakeDevice::Write(int /*group*/, int buffer, Parcel parcel, const std::byte* portable) {
  const std::lock_guard lock(mutex_);
  HostBuffer& host = buffers_[buffer];
  HADAL_CHECK(host.is_awaited);
  host.words.resize(layout_.BytesOf(parcel) / sizeof(uint64_t));
  std::memcpy(host.words.data(), portable, layout_.BytesOf(parcel));
}

uint64_t& FakeDevice::Entry(const Slot& slot, int position) {
  return pages_[slot.page_table.at(position / kPageTokens)][position % kPageTokens];
}

int32_t FakeDevice::Forward(Slot& slot, int position, int32_t token) {
  uint64_t hash = token;
  for (int first = 0; first < position; first += kPageTokens) {
    const uint64_t* page = &Entry(slot, first);
    hash = MixBits(std::accumulate(page, page + std::min(kPageTokens, position - first), hash));
  }
  if (options_.needs_snapshots) {
    for (int p = std::max(0, position - kWindow); p < position; ++p) {
      hash += slot.ring[p % kRingCapacity];
    }
  }
  Entry(slot, position) = MixBits(hash);
  slot.ring[position % kRingCapacity] = MixBits(~hash);
  return static_cast<int32_t>(MixBits(MixBits(hash) + slot.seed) % kVocabSize);
}

void FakeDevice::LinkNextToken(const Slot& slot, int position, int32_t next_token) {
  if (options_.lookahead > 0) Entry(slot, position) += MixBits(next_token);
}

// Drafts are made up as they are verified, which lets the right ones be right.
void FakeDevice::Decode(Slot& slot, int depth, Output& output) {
  const int first_position = slot.length;
  int32_t token = slot.next_token;
  bool all_accepted = true;
  for (int position = first_position; position <= first_position + depth; ++position) {
    const int32_t sample = Forward(slot, position, token);
    LinkNextToken(slot, position, sample);
    output.samples.push_back(sample);
    if (all_accepted) {
      slot.length = position + 1;
      slot.next_token = sample;
    }
    const bool is_right = std::bernoulli_distribution(acceptance)(random_);
    token = is_right ? sample : (sample + 1) % kVocabSize;
    all_accepted = all_accepted && is_right;
  }
  output.num_kept.push_back(slot.length - first_position);
}

void FakeDevice::Prefill(const PrefillChunk& chunk, Output& output) {
  Slot& slot = slots_.at(chunk.slot);
  for (int i = 0; i < chunk.num_tokens; ++i) {
    const int position = chunk.first_position + i;
    const int32_t sample = Forward(slot, position, chunk.tokens[position]);
    slot.length = position + 1;
    slot.next_token = slot.length < std::ssize(chunk.tokens) ? chunk.tokens[slot.length] : sample;
    LinkNextToken(slot, position, slot.next_token);
    if (i >= chunk.first_scored && i < chunk.first_scored + chunk.num_scored) {
      output.scored_positions.push_back(static_cast<float>(position));
    }
  }
  if (chunk.is_last()) output.samples.push_back(slot.next_token);
  num_prefilled_tokens += chunk.num_tokens;
}

// Drafting leaves entries past the sequence's end.
void FakeDevice::Draft(Slot& slot, int depth) {
  for (int position = slot.length; position < slot.length + depth - 1; ++position) {
    Entry(slot, position) = random_();
    slot.ring[position % kRingCapacity] = random_();
  }
}

}  // namespace hadal
