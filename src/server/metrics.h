// Prometheus metrics: under vLLM's names, which routers and dashboards already know, and where vLLM
// has none, under Hadal's. Any thread may record or render.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "engine/engine.h"

namespace hadal {

class Histogram {
 public:
  struct Snapshot {
    std::vector<double> bounds;
    std::vector<int64_t> counts;  // One for each bound, and one for what is beyond the last.
    double sum = 0;
  };

  // The bounds are 1, 2 and 5 times each power of ten from the first to the last.
  Histogram(int first_power, int last_power);

  void Observe(double value);
  Snapshot Read() const;

 private:
  mutable std::mutex mutex_;
  Snapshot state_;
};

enum class Outcome { kStop, kLength, kAbort, kError, kRepetition };

// Measured for each choice.
struct RequestMetrics {
  Histogram queue_time{-3, 2};
  Histogram time_to_first_token{-3, 2};
  Histogram inter_token_latency{-3, 1};
  Histogram request_latency{-2, 3};
  Histogram prompt_tokens{0, 6};
  Histogram generation_tokens{0, 5};
  std::array<std::atomic<int64_t>, 5> finished{};  // Indexed by Outcome.

  void CountFinish(Outcome outcome) { ++finished[static_cast<int>(outcome)]; }
};

// HTTP requests, and their tokens by API key.
class TrafficMetrics {
 public:
  struct Kind {
    std::string_view route;  // A literal, so that clients cannot make up labels.
    std::string key_name;
    int status = 0;

    auto operator<=>(const Kind&) const = default;
  };
  struct Tokens {
    int64_t prompt = 0;
    int64_t cached = 0;
    int64_t generated = 0;
  };
  struct Snapshot {
    std::map<Kind, int64_t> requests;
    std::map<std::string, Tokens> tokens_by_key;
  };

  explicit TrafficMetrics(const std::vector<std::string>& key_names);

  void Count(const Kind& kind, const Tokens& tokens);
  Snapshot Read() const;

 private:
  mutable std::mutex mutex_;
  Snapshot state_;
};

// EngineInfo::simulations, between commas.
std::string ListSimulations(const EngineInfo& info);

// In Prometheus's text format.
std::string RenderMetrics(std::string_view model_name, const EngineInfo& info,
                          const EngineStats& stats, const RequestMetrics& requests,
                          const TrafficMetrics& traffic);

}  // namespace hadal
