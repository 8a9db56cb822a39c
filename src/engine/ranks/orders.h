// What the leader tells a rank to do, and what comes back. An order is its kind, the cache's moves
// since the previous one, and then what the kind needs.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <unordered_map>
#include <vector>

#include "cache/cache_mover.h"
#include "engine/ranks/wire.h"
#include "engine/step.h"

namespace hadal {

// The first four are Rank's methods. Only kWait and kConfirm, which is only its moves, have a
// reply.
enum class OrderKind : int32_t { kLaunch, kResume, kWait, kCountExperts, kConfirm, kStop };

// Keeps a page cache's moves, for the ranks that have its memory.
class MoveRecorder final : public CacheMover {
 public:
  // `local`, if there is one, makes each move at once.
  explicit MoveRecorder(CacheMover* local) : local_(local) {}

  bool SpillPage(int32_t page, int32_t host_page) override;
  void RestorePage(int32_t host_page, int32_t page) override;
  bool SaveSnapshot(int slot, int length, int32_t snapshot) override;
  void RestoreSnapshot(int32_t snapshot, int length, int slot) override;
  void ExportPages(std::span<const int32_t> pages, int buffer) override;
  void ExportSnapshot(int32_t snapshot, int buffer) override;
  void ImportPages(int buffer, std::span<const int32_t> pages) override;
  void ImportSnapshot(int buffer, int length, int slot) override;
  void AwaitBuffer(int buffer) override;

  WireWriter BeginOrder(OrderKind kind);
  // Reads what follows the kind. The cache counts on every move, so a refusal is kOutOfMemory.
  static void Replay(WireReader& order, CacheMover& mover);

 private:
  struct Move {
    enum Kind : int32_t {
      kSpill,
      kRestore,
      kSave,
      kRestoreSnapshot,
      kExportPages,
      kExportSnapshot,
      kImportPages,
      kImportSnapshot,
      kAwait
    } kind = kSpill;
    int32_t on_device = 0;  // A page, a slot, or the snapshot that is exported.
    int32_t on_host = 0;
    int32_t length = 0;  // In tokens, or the number of its pages.
  };

  CacheMover* local_;
  std::vector<Move> moves_;
  std::vector<int32_t> pages_;  // Of the moves that have several, in turn.
};

void WriteStep(const Step& step, WireWriter& order);

// Reads a rank's steps, which borrow from it until the next is read.
class StepReader {
 public:
  Step Read(WireReader& order);

 private:
  std::unordered_map<int, std::vector<int32_t>> tokens_by_slot_;  // Sent once, when it starts.
  std::deque<Request> requests_;
  std::deque<std::vector<int32_t>> pages_;
};

void WriteMasks(const SampleMasks& masks, WireWriter& order);
void ReadMasks(WireReader& order, SampleMasks& blank);

// How much of a step's output belongs to real sequences.
struct OutputSizes {
  int num_decoding = 0;
  int num_samples = 0;
  int num_scored = 0;

  static OutputSizes Of(const Step& step);
};

// A reply opens with this.
void WriteFailure(const std::optional<StepFailure>& failure, WireWriter& reply);
// Takes that off the front.
std::optional<StepFailure> TakeFailure(std::string& reply);

// The part of an output on which the ranks of a group must agree. It opens the whole.
void WriteSamples(const StepOutput& output, const OutputSizes& sizes, WireWriter& reply);
void WriteOutput(const StepOutput& output, const OutputSizes& sizes, int num_slots,
                 WireWriter& reply);

class ReceivedOutput {
 public:
  explicit ReceivedOutput(const std::string& reply);
  StepOutput View() const;

 private:
  struct Scores {
    int num_top = 0;
    std::vector<float> logprobs, top_logprobs;
    std::vector<int32_t> top_tokens;
  };

  std::vector<int32_t> samples_, num_kept_, pending_;
  Scores sample_scores_, prompt_scores_;
};

}  // namespace hadal
