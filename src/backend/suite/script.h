// Steps that take a few sequences through an attention op, and the pages and rings that they use.
#pragma once

#include <string>
#include <vector>

#include "backend/suite/rig.h"

namespace hadal::suite {

struct Step {
  struct Decode {
    int slot;
    int position;
  };
  struct Prefill {
    int slot;
    int position;
    int count;
  };

  int rows_per_decode = 1;
  std::vector<Decode> decodes;
  std::vector<Prefill> prefills;
  int position_limit = 0;     // 0: the least that holds.
  bool only_history = false;  // Fills the cache for later steps; its results do not matter.
};

using Script = std::vector<Step>;

// Short sequences through every kind of batch: page, ring and group edges, mixed batches, drafts
// that are rolled back, idle rows, a reused slot and a loose position limit.
Script AwkwardScript();

// A few steps of each kind, for cases that are costly or vary something else.
Script BriefScript();

// A sequence of `length` tokens and a short one; then decoding, and a chunk of `chunk` tokens.
Script LongScript(int length, int chunk);

// Many sequences of different lengths, decoding together.
Script CrowdScript(int num_sequences, int rows_per_decode);

class Sequences {
 public:
  Sequences(Rig& rig, const Script& script);

  // Both start out as NaN bits. The ring is as small as the contract allows for `span`.
  PagedCache NewCache(CacheFormat format, int width, int ratio = 1);
  RingCache NewRing(CacheFormat format, int width, int span);
  Rope NewRope(int width, float magnitude = 1);

  // The members below describe the latest step.
  const Batch& Begin(const Step& step);
  void Run(const std::function<void()>& ops);
  const std::vector<bool>& idle_rows() const { return idle_rows_; }

  // As SelectEntries might leave it, with wild values after each row's entries.
  Tensor RandomSelection(const PagedCache& cache, int top_k);

 private:
  Rig& rig_;
  int num_slots_ = 1;
  int num_pages_ = 0;
  Batch batch_;
  std::string label_;
  std::vector<Segment> prefills_;
  std::vector<int32_t> positions_;
  std::vector<bool> idle_rows_;
};

}  // namespace hadal::suite
