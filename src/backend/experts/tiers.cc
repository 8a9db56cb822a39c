#include "backend/experts/tiers.h"

#include <algorithm>

#include "backend/experts/profile.h"
#include "base/error.h"
#include "base/log.h"

namespace hadal::experts {
namespace {

constexpr std::chrono::seconds kSaveInterval{60};
// A wrong guess takes the disk's time, and evicts an expert.
constexpr float kLeastGoodGuesses = 0.3F;
constexpr float kGuessesKept = 0.99F;  // After each.

bool Meet(std::span<const std::byte> a, std::span<const std::byte> b) {
  const std::less<> before;
  return before(a.data(), b.data() + b.size()) && before(b.data(), a.data() + a.size());
}

}  // namespace

Tiers::~Tiers() {
  reader_.reset();
  if (has_learnt_ && !profile_.empty()) WriteProfile(profile_, profile_key_, popularity_.lasting());
}

std::byte* Tiers::AddressOf(int32_t place) const {
  return (place >= 0 ? device_base_ : host_end()) + place * static_cast<int64_t>(kBufferAlignment);
}

int32_t Tiers::DevicePlace(const std::byte* address) const {
  return static_cast<int32_t>(
      (reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(device_base_)) /
      kBufferAlignment);
}

Ffn Tiers::ExpertAt(int layer, std::byte* slot) const {
  Ffn ffn = layers_[layer].experts;
  for (Matrix Ffn::* const member : kFfnMembers) {
    Matrix& matrix = ffn.*member;
    matrix.shape.groups = 1;
    matrix.data = slot;
    slot += RoundUp(memory_.matrix_bytes(matrix.shape), kBufferAlignment);
  }
  return ffn;
}

std::pair<int, int> Tiers::LayerAndGroup(int expert) const {
  int layer = 0;
  while (expert < first_experts_[layer] ||
         expert >= first_experts_[layer] + layers_[layer].num_experts()) {
    ++layer;
  }
  return {layer, expert - first_experts_[layer]};
}

int Tiers::IndexOf(int layer, int group) const {
  return first_experts_[layer] + group - sizes_[size_of_layer_[layer]].first_expert;
}

void Tiers::Read(int layer, int group, int32_t place, bool urgent, std::function<void(bool)> done) {
  disk_stats_.bytes_from_disk += layers_[layer].expert_bytes;
  reader_->Read(layers_[layer].sources[group], ExpertAt(layer, AddressOf(place)), urgent,
                [this, done = std::move(done)](const std::optional<std::string>& failure) {
                  if (failure) LogLine(LogLevel::kError, *failure);
                  const std::lock_guard lock(mutex_);
                  if (failure) read_failure_ = *failure;
                  done(!failure);
                  read_.notify_all();
                });
}

int Tiers::BringToHost(int layer, int group, bool urgent) {
  Directory& directory = DirectoryOf(layer);
  const int index = IndexOf(layer, group);
  if (const int host = directory.experts()[index].host; host != kNoSlot) return host;
  const int host = directory.BeginRead(index);
  Read(layer, group, directory.host_slots()[host].place, urgent,
       [&directory, host](bool succeeded) { directory.FinishRead(host, succeeded); });
  return host;
}

int32_t Tiers::BringToOverflow(int layer, int group) {
  const int64_t offset = group * layers_[layer].expert_bytes - std::ssize(memory_.host);
  const auto place = static_cast<int32_t>(offset / static_cast<int64_t>(kBufferAlignment));
  if (overflow_.try_emplace(group, Overflow::kReading).second) {
    Read(layer, group, place, true, [this, group](bool succeeded) {
      overflow_[group] = succeeded ? Overflow::kRead : Overflow::kFailed;
    });
  }
  return place;
}

void Tiers::EndClaims() {
  const std::lock_guard lock(mutex_);
  for (const int host : std::exchange(claimed_, {}))
    DirectoryOf(claimed_layer_).SetClaimed(host, false);
}

// Those that are in memory are claimed first, so that the reads do not take their slots.
void Tiers::Claim(int layer, std::span<Need> needs, bool may_use_device) {
  EndClaims();
  std::unique_lock lock(mutex_);
  read_.wait(lock, [&] {
    return std::ranges::none_of(overflow_,
                                [](auto one) { return one.second == Overflow::kReading; });
  });
  overflow_.clear();
  const std::vector<int> read_ahead = std::exchange(read_ahead_, {});
  claimed_layer_ = layer;
  Directory& directory = DirectoryOf(layer);
  const std::vector<int> guessed = std::exchange(guessed_[layer], {});
  for (const int group : guessed) {
    const bool good = std::ranges::count(needs, group, &Need::group) > 0;
    good_guesses_ = good_guesses_ * kGuessesKept + (good ? 1.0F : 0.0F);
    guesses_ = guesses_ * kGuessesKept + 1;
  }
  for (const bool from_disk : {false, true}) {
    for (Need& need : needs) {
      const Directory::Expert& entry = directory.experts()[IndexOf(layer, need.group)];
      if (may_use_device && entry.device != kNoSlot) {
        need.place = directory.device_slots()[entry.device].place;
      } else if (from_disk && entry.host == kNoSlot && has_overflow_ && !directory.CanRead()) {
        need.place = BringToOverflow(layer, need.group);
        need.reading = true;
        disk_stats_.disk_hits += need.rows;
      } else if (need.host == kNoSlot && (from_disk || entry.host != kNoSlot)) {
        // What is being read ahead for another layer may have taken the slots.
        read_.wait(lock, [&] { return entry.host != kNoSlot || directory.CanRead(); });
        need.host = claimed_.emplace_back(BringToHost(layer, need.group, true));
        directory.SetClaimed(need.host, true);
        need.place = directory.host_slots()[need.host].place;
        need.reading = directory.host_slots()[need.host].reading;
        if (need.reading || std::ranges::count(guessed, need.group) > 0 ||
            std::ranges::binary_search(read_ahead, first_experts_[layer] + need.group)) {
          disk_stats_.disk_hits += need.rows;
        }
      }
    }
  }
}

bool Tiers::Await(int layer, const Need& need, uint32_t step, std::span<const int32_t> rows) {
  if (!need.reading) return true;
  std::unique_lock lock(mutex_);
  if (need.host == kNoSlot) {
    const Overflow& state = overflow_.at(need.group);
    read_.wait(lock, [&] { return state != Overflow::kReading; });
    if (state == Overflow::kRead) return true;
  } else {
    const Directory::HostSlot& slot = DirectoryOf(layer).host_slots()[need.host];
    read_.wait(lock, [&] { return !slot.reading; });
    if (slot.expert != kNoSlot) return true;
  }
  // A wrong draft does no harm.
  if (!layers_[layer].drafter) {
    ReadFailure& failure = failures_[step];
    failure.message = read_failure_;
    failure.rows.insert(failure.rows.end(), rows.begin(), rows.end());
  }
  return false;
}

std::optional<ReadFailure> Tiers::TakeFailure(uint32_t step) {
  const std::lock_guard lock(mutex_);
  auto found = failures_.extract(step);
  return found ? std::optional(std::move(found.mapped())) : std::nullopt;
}

const Router* Tiers::RouterToGuess(int layer) const {
  if (!uses_disk_ || layer >= num_layers() || layers_[layer].drafter) return nullptr;
  return layers_[layer].router.hash_table == nullptr ? &layers_[layer].router : nullptr;
}

// Guesses are judged even while they are not followed.
void Tiers::Prefetch(int layer, std::span<const int32_t> experts) {
  const std::lock_guard lock(mutex_);
  Directory& directory = DirectoryOf(layer);
  std::vector<int>& guessed = guessed_[layer];
  for (const int32_t expert : experts) {
    const int group = expert - layers_[layer].first_expert;
    if (group < 0 || group >= layers_[layer].num_experts()) continue;
    const Directory::Expert& entry = directory.experts()[IndexOf(layer, group)];
    if (entry.device != kNoSlot || entry.host != kNoSlot) continue;
    if (std::ranges::count(guessed, group) == 0) guessed.push_back(group);
    if (good_guesses_ >= kLeastGoodGuesses * guesses_ && directory.SpareLoose() > 0 &&
        directory.CanRead()) {
      BringToHost(layer, group, false);
      // So that the next read does not evict it.
      chances_[first_experts_[layer] + group] = 1;
    }
  }
}

void Tiers::ReadAhead(int layer) {
  const std::lock_guard lock(mutex_);
  Directory& directory = DirectoryOf(layer);
  const std::span chances =
      std::span(chances_).subspan(first_experts_[layer], layers_[layer].num_experts());
  const std::vector<float> estimated(chances.begin(), chances.end());
  std::ranges::fill(chances, 1.0F);  // So that no read evicts another expert of the layer.
  for (int group = 0; group < std::ssize(chances); ++group) {
    const Directory::Expert& entry = directory.experts()[IndexOf(layer, group)];
    if (entry.device != kNoSlot || entry.host != kNoSlot) continue;
    if (!directory.CanRead()) break;
    BringToHost(layer, group, false);
    read_ahead_.push_back(first_experts_[layer] + group);
  }
  std::ranges::copy(estimated, chances.begin());
}

std::vector<std::pair<int, int32_t>> Tiers::LikelyOnHost(int layer, int count) {
  const std::lock_guard lock(mutex_);
  const int first = first_experts_[layer];
  std::vector<std::pair<int, int32_t>> found;
  for (int group = 0; group < layers_[layer].num_experts(); ++group) {
    if (IsOnHost(table_[first + group])) found.emplace_back(group, table_[first + group]);
  }
  std::ranges::stable_sort(found, std::greater(),
                           [&](const auto& entry) { return chances_[first + entry.first]; });
  found.resize(std::min<size_t>(found.size(), count));
  return found;
}

void Tiers::Advance(int steps) {
  popularity_.Advance(steps);
  has_learnt_ = true;
  if (profile_.empty() || std::chrono::steady_clock::now() - saved_ < kSaveInterval) return;
  saved_ = std::chrono::steady_clock::now();
  WriteProfile(profile_, profile_key_, popularity_.lasting());
}

std::vector<Tiers::Copy> Tiers::Place(const MoveLimits& limits) {
  const std::lock_guard lock(mutex_);
  popularity_.Estimate(chances_);
  std::vector<Copy> copies;
  MoveLimits left = limits;
  for (int size = 0; size < std::ssize(sizes_) && memory_.lists_host; ++size) {
    Directory& directory = sizes_[size].directory;
    std::vector<Directory::Move> moves;
    PlaceExperts(directory, left, moves);
    for (const Directory::Move& move : moves) {
      std::byte* device = AddressOf(directory.device_slots()[move.device].place);
      std::byte* host = AddressOf(directory.host_slots()[move.host].place);
      copies.push_back({size, move, move.up ? device : host, move.up ? host : device,
                        directory.plan().expert_bytes});
      --(move.up ? left.up : left.down);
    }
  }
  return copies;
}

void Tiers::Finish(const Copy& copy) {
  const std::lock_guard lock(mutex_);
  sizes_[copy.size].directory.Finish(copy.move);
}

void Tiers::ForEachLoan(MemoryRanges ranges,
                        const std::function<void(Directory&, int, std::span<std::byte>)>& visit) {
  const std::lock_guard lock(mutex_);
  for (Size& size : sizes_) {
    const std::span slots = size.directory.device_slots();
    for (int index = size.directory.plan().device; index < std::ssize(slots); ++index) {
      const std::span bytes(AddressOf(slots[index].place), size.directory.plan().expert_bytes);
      if (std::ranges::any_of(ranges, [&](const auto& range) { return Meet(range, bytes); })) {
        visit(size.directory, index, bytes);
      }
    }
  }
}

bool Tiers::HasLoan(MemoryRanges ranges, bool reclaimed) {
  bool found = false;
  ForEachLoan(ranges, [&](Directory& directory, int index, std::span<std::byte>) {
    found = found || directory.device_slots()[index].reclaimed == reclaimed;
  });
  return found;
}

std::vector<std::span<std::byte>> Tiers::SetReclaimed(MemoryRanges ranges, bool reclaimed) {
  std::vector<std::span<std::byte>> changed;
  ForEachLoan(ranges, [&](Directory& directory, int index, std::span<std::byte> bytes) {
    if (directory.device_slots()[index].reclaimed == reclaimed) return;
    reclaimed ? directory.Reclaim(index) : directory.Lend(index);
    changed.push_back(bytes);
  });
  return changed;
}

uint64_t Tiers::CopyTable(uint64_t version, std::span<int32_t> out) {
  const std::lock_guard lock(mutex_);
  if (version != versions_.latest) std::ranges::copy(table_, out.begin());
  return versions_.latest;
}

void Tiers::MarkSafe(uint64_t version) {
  const std::lock_guard lock(mutex_);
  versions_.safe = std::max(versions_.safe, version);
}

ExpertStats Tiers::DiskStats() const {
  const std::lock_guard lock(mutex_);
  return disk_stats_;
}

void Tiers::Audit() const {
  const std::lock_guard lock(mutex_);
  for (const Size& size : sizes_) size.directory.Audit();
}

}  // namespace hadal::experts
