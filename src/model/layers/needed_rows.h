// The rows of a pass that one of V4.1's upper layers must run.
//
// Those layers store nothing but their windows, so a prompt's token matters to them only if it is
// near a position whose result or state is needed: one window nearer with each layer.
#pragma once

#include <span>
#include <vector>

#include "model/builder.h"

namespace hadal {

class NeededRows {
 public:
  // Those from `reach` positions before each prompt's RowNotes::needed_from. They are one run of
  // the batch, so they may take in others.
  NeededRows(const Pass& whole, int reach);
  NeededRows(const NeededRows&) = delete;
  NeededRows& operator=(const NeededRows&) = delete;

  const Pass& pass() const { return pass_; }
  // Of the prompts that have lost rows.
  std::span<const int> cut_slots() const { return cut_slots_; }

 private:
  std::vector<Segment> prefills_;
  std::vector<int> cut_slots_;
  Batch batch_;
  Pass pass_;
};

}  // namespace hadal
