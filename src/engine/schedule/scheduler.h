// Decides what each step does. It knows sequences, slots and pages, and no tensor or device. One
// thread owns it.
//
// A step goes through Schedule, Launched and Complete. The next step may be scheduled and launched
// before this one is complete: the device knows each sequence's next token and length, and the
// scheduler works from an upper bound. Everything runs in the order of its launch, so a slot or
// page may be given away while a step that uses it is still in flight.
//
// A constrained step also goes through MaskSamples, before Launched and once every earlier step is
// complete.
#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "cache/page_cache.h"
#include "engine/engine.h"
#include "engine/schedule/draft_policy.h"
#include "engine/schedule/exporter.h"
#include "engine/schedule/importer.h"
#include "engine/schedule/publisher.h"
#include "engine/schedule/sequence.h"
#include "engine/schedule/siblings.h"
#include "engine/schedule/slots.h"
#include "engine/step.h"

namespace hadal {

struct AddressedEvent {
  RequestId id{};
  RequestEvent event;
};

class Scheduler {
 public:
  // The cache has room for one sequence of the context length and kOvershootTokens. Requests
  // with routes need a dock, where this scheduler's ranks are `group`.
  Scheduler(const StepLimits& limits, PageCache& cache, const DraftPolicy& draft_policy,
            Dock* dock = nullptr, int group = 0);

  // `request` has been through ValidateRequest.
  void Add(RequestId id, Request request, PageRoutes routes = {},
           Clock::time_point arrival = Clock::now());
  void Cancel(RequestId id);
  // Forgets all that no running sequence holds.
  void FlushCache();

  // Enqueues the copies of pages that have come from elsewhere, or that are wanted there. Not
  // between Schedule and Launched.
  void MovePages();

  DraftPolicy& draft_policy() { return draft_policy_; }
  // Whether the next step may have a chunk.
  bool HasPrompts() const;

  // A step that is not empty must be launched next.
  Step Schedule() { return Schedule(ChooseDepth().value_or(0)); }
  // The two halves of that, for schedulers that must agree on a depth. It may be lower than the one
  // chosen, which is nothing if there is no request.
  std::optional<int> ChooseDepth();
  Step Schedule(int depth);
  void MaskSamples(SampleMasks& masks);
  void Launched();
  // Takes the output of the oldest step in flight.
  void Complete(const StepOutput& output);

  std::vector<AddressedEvent> TakeEvents() { return std::exchange(events_, {}); }
  int steps_in_flight() const { return static_cast<int>(flights_.size()); }
  bool idle() const {
    return running_.empty() && waiting_.empty() && flights_.empty() && exporter_.num_offers() == 0;
  }
  EngineStats Stats() const;
  // Checks the invariants of slots and pages. It takes time in proportion to the cache.
  void Audit() const;

 private:
  // A launched step. A sequence that has left its slot since is null.
  struct Flight {
    struct Decode {
      Sequence* sequence = nullptr;
      int num_drafts = 0;  // Those that were made for this position; any others are stale.
    };
    struct Prefill {
      Sequence* sequence = nullptr;
      int num_tokens = 0;
      int num_scored = 0;
      bool is_last = false;
    };

    int depth = 0;
    std::vector<Decode> decodes;
    std::vector<Prefill> prefills;
  };

  int NumInSteps() const { return std::max<int>(running_.size() - importer_.num_loads(), 1); }
  Sequence& FirstToGiveWay() const;
  void ShareOut();
  void MakeRoomToDecode(int depth);
  void AddChunks(bool may_admit, Step& step, Flight& flight);
  bool Admit(Sequence& sequence);
  void Begin(Sequence& sequence, int cached_tokens);
  void AddDecode(Sequence& sequence, Step& step, Flight& flight);
  int AddChunk(Sequence& sequence, int budget, Step& step, Flight& flight);

  void CompleteDecode(const Flight::Decode& decode, const StepOutput& output, int index, int depth);
  void Report(Sequence& sequence, const StepOutput& output);
  void EndFailedRows(const StepFailure& failure);
  void Wait(std::unique_ptr<Sequence> sequence);
  void Preempt(Sequence& sequence);
  // Reports the end of a finished sequence, running or not, and forgets it.
  void Retire(Sequence& sequence);
  std::unique_ptr<Sequence> Vacate(Sequence& sequence, bool keeps_tail = false);

  StepLimits limits_;
  PageCache& cache_;
  Exporter exporter_;
  Publisher publisher_;
  Importer importer_;
  DraftPolicy draft_policy_;
  Slots slots_;
  std::deque<std::unique_ptr<Sequence>> waiting_;
  std::vector<std::unique_ptr<Sequence>> running_;
  Siblings siblings_;
  bool lacked_pages_ = false;  // The previous step refused a prompt.
  std::deque<Flight> flights_;
  std::vector<AddressedEvent> events_;
  EngineStats totals_;
  int64_t num_added_ = 0;
  double readers_seconds_ = 0;  // For which long prompts now rest, if others are decoding.
};

}  // namespace hadal
