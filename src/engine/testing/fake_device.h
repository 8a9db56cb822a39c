// Stands in for the step runner, the model and the cache's memory. Its "model" is a hash of all the
// state that a real one would read, so one stale, misplaced or missing entry changes the tokens.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <vector>

#include "backend/batch.h"
#include "cache/cache_mover.h"
#include "cache/page_cache.h"
#include "engine/step.h"
#include "engine/transfer/dock.h"
#include "model/plan.h"

namespace hadal {

class FakeDevice final : public CacheMover, public Staging {
 public:
  static constexpr int kVocabSize = 50;

  // It has rings if the options need snapshots, and MTP's dependence on the next token if they look
  // ahead.
  explicit FakeDevice(const PageCacheOptions& options);

  void Launch(const Step& step);
  StepOutput Wait();

  // What the request gives with no cache, drafts or neighbours.
  static std::vector<int32_t> GenerateAlone(const PageCacheOptions& options,
                                            const Request& request);

  bool SpillPage(int32_t page, int32_t host_page) override;
  void RestorePage(int32_t host_page, int32_t page) override;
  bool SaveSnapshot(int slot, int length, int32_t snapshot) override;
  void RestoreSnapshot(int32_t snapshot, int length, int slot) override;
  void ExportPages(std::span<const int32_t> pages, int buffer) override;
  void ExportSnapshot(int32_t snapshot, int buffer) override;
  void ImportPages(int buffer, std::span<const int32_t> pages) override;
  void ImportSnapshot(int buffer, int length, int slot) override;
  void AwaitBuffer(int buffer) override;

  // These stop the test if the buffer has not been awaited, or its snapshot has been saved over.
  const PortableLayout& layout() const override { return layout_; }
  void Read(int group, int buffer, Parcel parcel, std::byte* portable) override;
  void Write(int group, int buffer, Parcel parcel, const std::byte* portable) override;

  double acceptance = 0.6;  // The chance that a draft is right.
  int host_items = 1000;    // Host pages, and snapshots, beyond this many cannot be allocated.
  int num_restored_pages = 0;
  int64_t num_prefilled_tokens = 0;

 private:
  static constexpr int kWindow = 100;
  static constexpr int kRingCapacity = kWindow + kEdgeSlack;

  using Page = std::array<uint64_t, kPageTokens>;

  struct Slot {
    std::vector<int32_t> page_table;
    std::array<uint64_t, kRingCapacity> ring{};
    uint64_t seed = 0;
    int length = 0;
    int32_t next_token = 0;
  };

  struct Output {
    std::vector<int32_t> samples;
    std::vector<int32_t> num_kept;
    std::vector<float> sample_logprobs;
    std::vector<float> scored_positions;  // A prompt row's "logprob" is its position.
  };

  struct HostBuffer {
    std::vector<uint64_t> words;
    bool is_awaited = true;
    int32_t snapshot = -1;  // If it stands for one that is still as it was exported.
  };

  HostBuffer& Enqueue(int buffer);
  uint64_t& Entry(const Slot& slot, int position);
  int32_t Forward(Slot& slot, int position, int32_t token);
  void LinkNextToken(const Slot& slot, int position, int32_t next_token);
  void Decode(Slot& slot, int depth, Output& output);
  void Prefill(const PrefillChunk& chunk, Output& output);
  void Draft(Slot& slot, int depth);

  PageCacheOptions options_;
  std::map<int, Slot> slots_;
  std::map<int32_t, Page> pages_;
  std::map<int32_t, Page> host_pages_;
  std::map<int32_t, std::array<uint64_t, kWindow>> snapshots_;
  std::deque<Output> outputs_;
  Output latest_output_;
  std::mt19937_64 random_;
  PortableLayout layout_;
  std::mutex mutex_;  // Guards the buffers.
  std::map<int, HostBuffer> buffers_;
};

}  // namespace hadal
