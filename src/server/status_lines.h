// The log's lines about a busy engine: its throughput, and its progress through long prompts. One
// thread at a time may use it.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace hadal {

class StatusLines {
 public:
  using Clock = std::chrono::steady_clock;

  // Borrows `info`.
  StatusLines(const EngineInfo& info, const EngineStats& stats, Clock::time_point now);

  // Call it several times a second. Returns the lines that are due, and none while all is idle.
  std::vector<std::string> Update(const EngineStats& stats, Clock::time_point now);

 private:
  struct Mark {
    EngineStats stats;
    Clock::time_point time;
  };

  std::string Throughput(const EngineStats& stats, double seconds) const;
  std::string Prefill(const EngineStats& stats, double seconds) const;

  const EngineInfo& info_;
  // Where the interval of each kind of line began.
  Mark throughput_;
  Mark prefill_;
};

}  // namespace hadal
