// Routed experts that do not all fit the device. A store holds them on the device, in host memory
// and in the checkpoint's files, and keeps the popular ones nearest. The thread that uses the back
// end uses it, and the feed-forward op finds its experts through it.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/dense_ops.h"
#include "backend/expert_options.h"
#include "backend/expert_stats.h"

namespace hadal {

// The most rows that an op which may not wait can have.
inline constexpr int kMaxPostedRows = 512;

// TierPlan::staging_bytes has room for at least this many of the largest expert.
inline constexpr int kStagingSections = 4;

inline constexpr std::array<Matrix Ffn::*, 3> kFfnMembers = {&Ffn::gate, &Ffn::up, &Ffn::down};

// A stored matrix in a file. `matrix` has no pointers.
struct FileMatrix {
  StoredMatrix matrix;
  int values_file = 0;
  int64_t values_offset = 0;
  int scales_file = 0;
  int64_t scales_offset = 0;
};

struct StoredLayer {
  Router router;
  Ffn experts;           // Shapes only, with a group for each expert that this rank holds.
  int first_expert = 0;  // The router's number for group 0.
  bool drafter = false;
  // Of its three matrices, each rounded up to kBufferAlignment, in whole pages.
  int64_t expert_bytes = 0;
  // For each group, as kFfnMembers. Random experts have none unless the disk holds some.
  std::vector<std::array<FileMatrix, 3>> sources;
  std::optional<std::array<float, 3>> random_deviations;  // Set if the experts are made up.

  int num_experts() const { return experts.gate.shape.groups; }
};

// StoredLayer::expert_bytes, given Backend::MatrixBytes.
int64_t ExpertSlotBytes(const Ffn& experts,
                        const std::function<size_t(const MatrixShape&)>& matrix_bytes);

// The slots for experts of one size.
struct TierSlots {
  int64_t expert_bytes = 0;
  int num_experts = 0;
  int layer_experts = 0;  // The most in one layer.
  int device = 0;
  int host = 0;
  int reserve = 0;  // Of the device's, those that are kept free for arrivals.
  bool disk = false;
  int loose = 0;  // With the disk: of the host's, those that are kept free for an op's reads.

  int on_disk() const;  // About as many are in neither memory at any time.
};

struct TierPlan {
  std::vector<TierSlots> sizes;
  int64_t staging_bytes = 0;  // Of the device, for the host's experts on their way in prefill.
  // Of the host, before its slots: room for any one layer, which all sizes share. What an op reads
  // beyond its size's loose slots stays here until the next op. Without it, those hold a layer.
  int64_t overflow_bytes = 0;

  int64_t ExpertBytes() const;
  int64_t DeviceBytes() const;  // Without staging.
  int64_t HostBytes() const;
  int64_t DiskBytes() const;
  bool UsesDisk() const;
  // The sizes of consecutive pieces of the host's memory. Each is the overflow or else whole slots,
  // and then no larger than `most_bytes` unless one slot is.
  std::vector<int64_t> HostPieces(int64_t most_bytes) const;
};

struct TierBudget {
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
  bool may_use_disk = true;
  int64_t lent_bytes = 0;  // About what ExpertStoreSpec::loans will add to the device.
};

// The plan exceeds `host_bytes` if it must: without the disk, or for the layer that is being read.
TierPlan PlanTiers(std::span<const StoredLayer> layers, const TierBudget& budget);

using MemoryRanges = std::span<const std::span<std::byte>>;

struct ExpertStoreSpec {
  std::vector<StoredLayer> layers;  // In the order in which a step runs them.
  std::vector<std::filesystem::path> files;
  TierPlan tiers;
  PlacementOptions placement;
  int num_threads = 1;
  bool shares_machine = false;  // Other ranks use the same cores and memory.
  int max_tokens = 0;           // In one op.
  // Device memory that is often idle, and may hold experts then. It must outlive the store.
  std::vector<std::span<std::byte>> loans;
  std::filesystem::path profile;  // Where popularity is kept between runs; empty for nowhere.
  std::function<void(int64_t loaded_bytes)> on_progress;  // Optional; may throw to give up.
};

// Experts that could not be read. These rows of the backbone's pass have wrong results.
struct ReadFailure {
  std::string message;
  std::vector<int32_t> rows;
};

class ExpertStore {
 public:
  virtual ~ExpertStore() = default;

  // Moves experts in the background. Call it again and again while the device works.
  virtual void Poll() {}

  // Takes experts out of the loans that meet these ranges, before work that is enqueued next uses
  // them, and lets them in again after the work that was enqueued. Either may wait.
  virtual void Reclaim(MemoryRanges /*ranges*/) {}
  virtual void Lend(MemoryRanges /*ranges*/) {}

  // Of the passes through the first layer up to this one, counted from 1, which must have ended.
  virtual std::optional<ReadFailure> TakeFailure(uint32_t step) = 0;

  virtual ExpertStats Stats() const = 0;
  // As in Stats. Any thread may call this one.
  virtual int64_t BytesFromDisk() const = 0;
  // What a further token in a decode step has lately cost in experts that were not on the device.
  virtual double MissSecondsPerToken() const { return 0; }
  // Bytes per second that a plain read of the host's experts reaches. No step may be running.
  virtual double MeasureHostBandwidth(int /*num_threads*/) const { return 0; }
  // The start, the kernels and the speeds by which work is divided.
  virtual std::string Describe() const = 0;
};

}  // namespace hadal
