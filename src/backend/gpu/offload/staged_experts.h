// The feed-forward op of a stored layer in a step with a prompt. It waits for the routing, and then
// handles each expert that was chosen once: the CPU computes those of the host's that have the
// fewest rows, while the others are copied through a ring on the device.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/experts/expert_service.h"
#include "backend/gpu/core/event.h"
#include "backend/gpu/gemm/feed_forward.h"

namespace hadal::gpu {

// Points routed products at a store's slots.
void UseSlots(FfnGemms& gemms, const experts::Tiers& tiers, int layer);

class StagedExperts {
 public:
  // The CPU's part. Without a service the link takes everything.
  struct Cpu {
    experts::ExpertService* service = nullptr;
    experts::Mailbox mailbox;
    int max_rows = 0;
    bool takes_all = false;  // As far as there is room.
  };

  // Borrows all but `spec`. `ring` is device memory that has places.
  StagedExperts(Backend& backend, Stream& stream, experts::Tiers& tiers,
                const ExpertStoreSpec& spec, std::span<std::byte> ring, const Cpu& cpu);

  // `counted` does not post.
  void Run(const FeedForwardArgs& args, const HandOver& counted);

  // Whether the device has copied all that the latest op claimed. It does not wait.
  bool CopiesAreDone();

  // Its host hits include the disk's.
  const ExpertStats& stats() const { return stats_; }

 private:
  using Need = experts::Tiers::Need;

  // A part of the ring, which is filled while the others are used.
  struct Section {
    std::byte* data = nullptr;
    CudaEvent filled;
    CudaEvent free;
  };
  // Experts that share a section, or are on the device, and their tiles in the list.
  struct Batch {
    Section* section = nullptr;
    std::vector<int> groups;
    int first_tile = 0;
    int num_tiles = 0;
  };
  // One op's choices.
  struct Chosen {
    std::span<const ExpertTile> tiles;  // Sorted by group.
    std::vector<Need> needs;
    std::vector<int> need_of_group;  // -1 if it was not chosen.
    std::vector<int> first_tile;     // For each need.
  };

  Chosen AwaitRouting(const FeedForwardArgs& args, int num_tiles);
  std::vector<int> TakeForCpu(const Chosen& chosen, std::vector<int>& by_link) const;
  experts::Request GatherForCpu(const FeedForwardArgs& args, const Tensor& x, const Chosen& chosen,
                                std::span<const int> groups);
  std::vector<Batch> CutIntoBatches(int layer, std::span<const int> groups);
  int ListTiles(int layer, const Chosen& chosen, Batch& batch, int first_tile);
  void Fill(int layer, const Batch& batch, const std::function<int32_t(int group)>& place_of);
  void Multiply(FfnGemms gemms, const ExpertTile* tiles, const Batch& batch);
  void FetchAhead(int layer, int num_tokens);

  Stream& stream_;
  experts::Tiers& tiers_;
  Cpu cpu_;
  int64_t section_bytes_;
  std::array<Section, kStagingSections> sections_;
  size_t next_section_ = 0;
  CopyStream copies_;
  CudaEvent routed_, gathered_;
  // Host memory: what the device found, and the lists that it is given.
  Buffer step_, found_tiles_, row_tokens_, listed_tiles_, cpu_tokens_, cpu_rows_;
  int num_cpu_rows_ = 0;
  std::vector<Batch> ahead_;              // For the next op,
  int ahead_layer_ = 0;                   // if that is of this layer.
  double measured_seconds_per_byte_ = 0;  // Of a copy; the second follows live timings.
  double seconds_per_byte_ = 0;
  ExpertStats stats_;
};

}  // namespace hadal::gpu
