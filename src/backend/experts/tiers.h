// The part of an expert store that no back end shapes: the table from layer and expert to tier and
// slot, popularity and its profile, and reads from the disk. It calls no device. The back end's
// thread and the CPU's service may use it at once.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/expert_store.h"
#include "backend/experts/directory.h"
#include "backend/experts/disk_reader.h"
#include "backend/experts/placement.h"
#include "backend/experts/popularity.h"

namespace hadal::experts {

// What a back end gives its store.
struct TierMemory {
  std::span<std::byte> device;  // TierPlan::DeviceBytes, and then any staging.
  std::span<std::byte> host;    // TierPlan::HostBytes
  std::function<size_t(const MatrixShape& shape)> matrix_bytes;
  PackRows pack = nullptr;
  bool lists_host = false;  // A device reads the table, and host slots through it.
  // These two are for the start only. The second has finished when it returns.
  std::function<void(const Matrix& matrix, uint64_t seed, float deviation)> fill;
  std::function<void(std::byte* device, const std::byte* host, size_t bytes)> upload;
};

class Tiers {
 public:
  struct Copy {
    int size = 0;  // Of TierPlan::sizes.
    Directory::Move move;
    std::byte* target = nullptr;
    const std::byte* source = nullptr;
    int64_t bytes = 0;
  };
  // An expert that an op needs.
  struct Need {
    int group = 0;
    int rows = 0;
    // Claim fills in the rest.
    int32_t place = kUnlisted;
    int host = kNoSlot;    // Also for one in the overflow.
    bool reading = false;  // Then it must go through Await.
  };

  // Places the experts and loads them.
  Tiers(const ExpertStoreSpec& spec, TierMemory memory);
  ~Tiers();

  const StoredLayer& layer(int index) const { return layers_[index]; }
  int num_layers() const { return static_cast<int>(layers_.size()); }
  int num_experts() const { return static_cast<int>(table_.size()); }
  int first_expert(int layer) const { return first_experts_[layer]; }
  bool uses_disk() const { return uses_disk_; }
  const char* DescribeStart() const {
    return warm_ ? "placed as in the last run" : "placed from cold";
  }

  // A place counts in kBufferAlignment: up from the first on the device, and down from the second.
  std::byte* device_base() const { return device_base_; }
  std::byte* host_end() const { return memory_.host.data() + memory_.host.size(); }
  std::byte* AddressOf(int32_t place) const;
  int32_t DevicePlace(const std::byte* address) const;
  // One expert of the layer, in a slot at this address.
  Ffn ExpertAt(int layer, std::byte* slot) const;

  // For the op that is running, which ends the previous one's claims. An expert on the device stays
  // there only if `may_use_device`; the others are on the host, or on their way from the disk.
  void Claim(int layer, std::span<Need> needs, bool may_use_device);
  // Once that op has ended.
  void EndClaims();
  // Returns false, and notes the failure for these rows of the pass, if the read failed.
  bool Await(int layer, const Need& need, uint32_t step, std::span<const int32_t> rows);
  std::optional<ReadFailure> TakeFailure(uint32_t step);

  // The layer's router, if it is worth running early to guess what the disk must bring.
  const Router* RouterToGuess(int layer) const;
  // Starts reading guessed experts, numbered as by the router, unless guesses have been poor.
  void Prefetch(int layer, std::span<const int32_t> experts);
  // Starts reading the layer's experts that are on the disk, as far as there is room.
  void ReadAhead(int layer);
  // The groups and places of the layer's likeliest experts that are listed on the host. They stay
  // there until the next Place.
  std::vector<std::pair<int, int32_t>> LikelyOnHost(int layer, int count);

  // These two are as in Popularity, and only for the back end's thread.
  void Use(int expert, float weight) { popularity_.Use(expert, weight); }
  void Advance(int steps);

  // Estimates chances anew, and returns the copies to start.
  std::vector<Copy> Place(const MoveLimits& limits);
  void Finish(const Copy& copy);
  // Whether any slot of a loan that meets the ranges is in this state.
  bool HasLoan(MemoryRanges ranges, bool reclaimed);
  // Returns the slots that changed. No copy may be running.
  std::vector<std::span<std::byte>> SetReclaimed(MemoryRanges ranges, bool reclaimed);

  // Copies the table unless it is still at `version`, and returns its version.
  uint64_t CopyTable(uint64_t version, std::span<int32_t> out);
  void MarkSafe(uint64_t version);

  // Only the disk's hits and bytes.
  ExpertStats DiskStats() const;
  void Audit() const;

 private:
  struct Size {
    Directory directory;
    int first_expert;
  };

  enum class Overflow { kReading, kRead, kFailed };

  void MakeDirectories(const ExpertStoreSpec& spec);
  void LoadAll(const ExpertStoreSpec& spec);
  std::vector<int> StartingOrder(int size) const;
  void LoadAtStart(int size, std::span<const int> experts, bool to_device, int first_host);
  void FillLoans(Directory& directory, int slot, std::span<const int> on_host);
  std::pair<int, int> LayerAndGroup(int expert) const;
  Directory& DirectoryOf(int layer) { return sizes_[size_of_layer_[layer]].directory; }
  int IndexOf(int layer, int group) const;
  // Calls `done` under the lock.
  void Read(int layer, int group, int32_t place, bool urgent, std::function<void(bool)> done);
  int32_t BringToOverflow(int layer, int group);
  int BringToHost(int layer, int group, bool urgent);
  void ForEachLoan(MemoryRanges ranges,
                   const std::function<void(Directory&, int, std::span<std::byte>)>& visit);

  std::vector<StoredLayer> layers_;
  TierMemory memory_;
  bool uses_disk_;
  bool has_overflow_;
  std::byte* device_base_ = nullptr;
  std::vector<int> size_of_layer_;
  std::vector<int> first_experts_;  // Experts of one size are numbered together.
  Popularity popularity_;
  std::filesystem::path profile_;
  uint64_t profile_key_ = 0;
  std::chrono::steady_clock::time_point saved_ = std::chrono::steady_clock::now();
  bool warm_ = false;
  bool has_learnt_ = false;

  mutable std::mutex mutex_;  // Guards the members down to the reader.
  std::condition_variable read_;
  std::vector<int32_t> table_;
  std::vector<float> chances_;
  TableVersions versions_;
  std::deque<Size> sizes_;
  int claimed_layer_ = 0;
  std::vector<int> claimed_;               // Host slots.
  std::map<int, Overflow> overflow_;       // By group, for the claimed layer.
  std::vector<std::vector<int>> guessed_;  // For each layer: groups on the disk, until its next op.
  float good_guesses_ = 1, guesses_ = 1;   // Fading counts.
  std::vector<int> read_ahead_;            // Experts, until the next op.
  std::string read_failure_;
  std::map<uint32_t, ReadFailure> failures_;
  ExpertStats disk_stats_;

  std::optional<DiskReader> reader_;
};

}  // namespace hadal::experts
