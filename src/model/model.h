// A model on one back end: its plan, weights, activations and forward passes. One thread at a time
// uses it, and the back end must outlive it.
//
// The order is: construct, plan the memory, Load, OpenStore if it has one, BindCache, then steps.
// The step functions only enqueue, so they can be captured. Before Load and BindCache they may be
// called only under Backend::MeasureScratch. Their pointers and tensors are in the back end's
// memory.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "model/config.h"
#include "model/options.h"
#include "model/plan.h"
#include "model/sharding.h"

namespace hadal {

class Communicator;
class RoutingTape;

struct ModelOptions {
  std::filesystem::path path;  // As ModelMetadata takes it. A lone config needs kDummy.
  LoadFormat load_format = LoadFormat::kSafetensors;
  int num_layers = 0;  // Keep only the first layers; 0: all.
  KvCacheDtype kv_cache_dtype = KvCacheDtype::kAuto;
  bool fuse_shared_experts = true;
  bool use_drafter = true;              // If the checkpoint has one.
  bool use_vision = true;               // Likewise for a tower.
  std::optional<int> image_max_tokens;  // In place of the config's.
  int max_tokens = 2048;                // The most rows in a batch.
  // The routed experts go to an ExpertStore, and a device with memory of its own gives the host the
  // embedding too.
  bool stores_experts = false;
  // Upper layers run at most this many tokens before a needed one, though that changes results.
  std::optional<int> approximate_tail;
  std::vector<std::filesystem::path> routing_traces;  // See RoutingTape.
  Sharding sharding;
  Communicator* communicator = nullptr;  // Borrowed. Several ranks need one from Load on.
};

struct TablePlacement {
  int64_t spare_bytes = 0;  // Of the host's memory.
  // With random weights: where the tables' file goes, and its size. Default: none if they would fit
  // in memory, and else a few GiB.
  std::filesystem::path folder;
  std::optional<int64_t> stand_in_bytes;
};

// Consecutive rows of a batch, whose tokens are kImageToken, that hold a part of an image's span.
struct ImageRows {
  std::shared_ptr<const Image> image;
  int first_in_span = 0;
  int first_row = 0;
  int count = 0;
};

// Optional facts about a batch's rows. The pointers are to [batch.num_tokens].
struct RowNotes {
  const int32_t* tape_rows = nullptr;  // With a tape, the row of it that each token follows.
  const int32_t* idle_rows = nullptr;  // As in FeedForwardArgs.
  std::span<const ImageRows> images;   // Host memory. A batch that has any cannot be captured.
  // Host memory, optional, and only with ModelPlan::tail_tokens. For each of the batch's prefills:
  // the shortest length at which the sequence's rings, and its last hidden state, will be used.
  // It may not fall from one chunk to the next.
  std::span<const int> needed_from;
};

struct DraftArgs {
  int num_sequences = 0;
  const int32_t* sequence_slots = nullptr;  // [num_sequences]; may hold kIdleSlot
  // [num_sequences]: the row of the latest batch that is at position lengths[slot] - 1.
  const int32_t* last_rows = nullptr;
  int num_drafts = 0;  // 1 to DrafterPlan::max_drafts.
  // Reads lengths and pending[slot][0]. Writes pending[slot][1..num_drafts], and their confidences
  // if it has room for those and the drafter rates its drafts.
  SlotProgress progress;
  Tensor page_table;  // These two are as in Batch.
  int position_limit = 0;
  // [num_sequences * num_drafts, vocab_size], f32. Row s * num_drafts + i receives the logits whose
  // best token is draft i of sequence s.
  Tensor logits;
  std::span<const int> group_sequences;  // `num_sequences` of each group, as GroupRows::counts.
};

class Model {
 public:
  // Checks the config and every tensor's header, and throws Error naming what is wrong. Allocates
  // nothing on the back end and reads no weight.
  Model(Backend& backend, const ModelOptions& options);
  ~Model();

  // `num_hidden_layers` is the number of layers kept, and `vision` is there only if the tower runs.
  const ModelConfig& config() const;
  const ModelPlan& plan() const;

  const ModelOptions& options() const;
  // Those whose contents decide what the model computes: its weights and its config.
  std::vector<std::filesystem::path> Files() const;
  // Null unless routing is replayed.
  const RoutingTape* tape() const;

  // Plans again, for the same checkpoint, layers and traces. Only before Load.
  void Replan(const ModelOptions& options);

  // Allocates the plan's weights and activations, and reads or makes up the weights. `progress`
  // may throw to give up.
  void Load(const LoadProgress& progress = {});
  // The parts of the activations that a batch of at most `rows` rows leaves alone.
  std::vector<std::span<std::byte>> ActivationsBeyond(int rows) const;

  // Fills in the spec's layers, files and rows, and loads the routed experts. Random ones that are
  // to be on the disk get a file in `folder`.
  void OpenStore(ExpertStoreSpec spec, const std::filesystem::path& folder);
  ExpertStore* store() const;  // Null until then.

  // Optional, after Load and before any step, if the plan has tables on the disk. Returns where
  // they are, for the log.
  std::string PlaceTables(const TablePlacement& placement);

  // Borrows one address for each of the plan's pools, [pages, page_bytes], and for each of its
  // rings, [slots, slot_bytes]. They are aligned to kBufferAlignment.
  void BindCache(std::span<void* const> pools, std::span<void* const> rings);

  // Runs the layers on `tokens`, [batch.num_tokens], and keeps each row's hidden state.
  // `group_rows` is as GroupRows::counts.
  void Forward(const Batch& batch, const int32_t* tokens, std::span<const int> group_rows = {},
               const RowNotes& notes = {});

  // Runs the vision tower alone, and waits for it. For measurements.
  void EncodeImage(const Image& image);
  // The scratch that images add to Forward.
  size_t MeasureImageScratch() const;

  // The logits of some rows of the latest Forward; not valid after ExtendDrafter. `out` is
  // [count <= max_tokens, vocab_size], f32, and `rows` is [count].
  void Logits(const int32_t* rows, const Tensor& out);
  void LogitsOfRange(int first_row, const Tensor& out);

  // Brings the drafter's cache up to date with the batch of the latest Forward. `next_tokens`,
  // [batch.num_tokens], holds the token after each row: the prompt's, or the sample. Any valid id
  // will do for a row that was rejected.
  void ExtendDrafter(const Batch& batch, const int32_t* next_tokens,
                     std::span<const int> group_rows = {});

  // Drafts greedily, once after each ExtendDrafter.
  void Draft(const DraftArgs& args);

  // Why, if any step since the previous call could not read a row of a table on the disk.
  std::optional<std::string> TakeReadFailure();
  // What has been read of those tables. Once the model is loaded, any thread may ask.
  int64_t TableBytesRead() const;
  // For good: steps that are enqueued from now on read every row anew.
  void StopKeepingTableRows();

  // Whether steps enqueued or captured from now on count the router's choices.
  void CountExperts(bool enabled);
  // Waits for the back end. Returns the choices of each expert for each of the plan's layers (none
  // for a dense one), and starts again from zero.
  std::vector<std::vector<int32_t>> TakeExpertCounts();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace hadal
