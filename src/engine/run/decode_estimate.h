// How fast one request would decode under a memory plan, without drafts. It is a model, fitted to
// V4-Flash on an H100 and an H200, and to its recorded routing.
#pragma once

#include <string>

#include "engine/run/memory_plan.h"

namespace hadal {

// Bytes per second of plain reads.
struct MachineSpeeds {
  double device = 0;
  double host = 0;
  double link = 0;  // 0 without a GPU.
  double disk = 0;
  std::string source;  // Where these come from, in words.
};

// Measures what is here, which takes up to a second, and assumes the rest.
MachineSpeeds SpeedsOf(const EngineOptions& options, Backend& backend, const MemoryPlan& plan);

struct DecodeEstimate {
  double tokens_per_second = 0;
  int64_t bytes_per_token = 0;  // Of this rank's weights.
  // Of the routed experts that a token chooses.
  double host_share = 0;
  double disk_share = 0;
};

DecodeEstimate EstimateDecode(const Model& model, const MemoryPlan& plan,
                              const MachineSpeeds& speeds);

}  // namespace hadal
