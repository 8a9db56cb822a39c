// A request while the scheduler has it: its tokens so far, and when it ends.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

#include "backend/batch.h"
#include "cache/page_cache.h"
#include "engine/request.h"
#include "engine/step.h"

namespace hadal {

class Load;
class PageSource;

using Clock = std::chrono::steady_clock;

// What a sequence has only while it runs. A preemption clears it.
struct RunningState {
  int slot = 0;
  PageCache::Lease lease;
  std::shared_ptr<Load> load;  // While its first pages come from elsewhere, it gets no chunk.
  bool has_started = false;    // A step has told the device about it.
  int prefill_end = 0;
  // Tokens through the model. A chunk counts when it is launched, a decode step when it is read.
  int num_computed = 0;
  int samples_in_flight = 0;  // Launched steps that will each yield at least one token.
  int rows_in_flight = 0;
  int num_drafts = 0;  // Made by its latest step.
  // Of a constrained sequence: the drafts on the device after its latest complete step.
  std::array<int32_t, kMaxDecodeRows - 1> drafts{};

  int branch_point = 0;     // Where it leaves a cached prefix that has no snapshot.
  int kept_snapshot = 0;    // The position of its latest snapshot that is meant to stay.
  int moving_snapshot = 0;  // The position of one that the next replaces; 0: none.
  int needed_from = 0;      // Its rings are of no use at a length below this.

  bool prefilling() const { return num_computed < prefill_end; }
  bool wants_chunk() const { return prefilling() && load == nullptr; }
  // The device may be this far when the steps in flight are done.
  int length_bound() const { return num_computed + rows_in_flight; }
};

// What decides when a sequence's prompt is computed, beside its priority.
struct Turn {
  int64_t number = 0;       // In the order of arrival.
  int uncached_tokens = 0;  // When it last began to wait.
  int passed_over = 0;      // Steps in a row that went to others, while it was the oldest.
};

class Sequence {
 public:
  // `request` has been through ValidateRequest.
  Sequence(RequestId id, Request request, Clock::time_point arrival);

  RequestId id() const { return id_; }
  const Request& request() const { return request_; }
  const std::vector<int32_t>& tokens() const { return tokens_; }
  int length() const { return static_cast<int>(tokens_.size()); }
  bool finished() const { return event_.finish_reason.has_value(); }

  // Whether the steps in flight may leave it short of max_tokens.
  bool NeedsStep() const { return length() + running.samples_in_flight < max_length_; }
  // The rows that must still be scored are those from the first position up to the second.
  std::pair<int, int> UnscoredPositions() const;

  // Returns false if the sequence had begun before.
  bool Begin(int cached_tokens);
  void AddPromptScores(const ScoreTable& table, int first_row, int count);
  // Whether it may have a step that draws samples. A slow constraint makes its masks elsewhere
  // first. If that fails, the sequence is finished.
  bool MasksAreReady(int depth);
  // Masks the samples of its next step, from `first_row` on. The steps before that are complete.
  // Returns false if a mask is late, and the samples must then be dropped.
  bool MaskSamples(int first_row, int depth, SampleMasks& masks);
  void KeepDrafts(const StepOutput& output);
  // Takes the sample in `row`, and finishes if that is the end.
  void AddSample(const StepOutput& output, int row);
  void Finish(FinishReason reason) { event_.finish_reason = reason; }
  void Abort(const Error& error);

  // What has happened since the previous call.
  RequestEvent TakeEvent();

  bool is_running() const { return running.slot != kIdleSlot; }
  // Of its prompt. While it waits, that is a guess.
  int TokensToCompute() const {
    return is_running() ? running.prefill_end - running.num_computed : turn.uncached_tokens;
  }

  RunningState running;
  Turn turn;
  std::shared_ptr<PageSource> source;  // Optional.

 private:
  // Returns false, and finishes with an error, unless the constraint takes the token.
  bool Follow(int32_t token);

  RequestId id_;
  Request request_;
  Clock::time_point arrival_;
  std::vector<int32_t> tokens_;
  int max_length_;
  int num_scored_ = 0;
  bool begun_ = false;
  RequestEvent event_;
};

}  // namespace hadal
