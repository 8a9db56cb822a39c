// Runs random prompts through a Driver and times them, for `hadal bench`.
#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <vector>

#include "engine/driver.h"

namespace hadal {

struct BatchWorkload {
  int batch_size = 1;
  int input_length = 0;
  int decode_steps = 0;
};

struct BatchTiming {
  double prefill_seconds = 0;  // Until every sequence has its first token.
  double decode_seconds = 0;
  int64_t decoded_tokens = 0;
  double context = 0;            // The mean length of a sequence while it was timed.
  double experts_per_layer = 0;  // Distinct routed experts that a step read.
  double bytes_per_step = 0;     // Weights and cache that a step must read, without the drafter's.
  double routed_bytes_per_step = 0;  // Of that, routed experts.
  ExpertStats host;                  // Over the decode steps that were timed.
};

struct FirstTokenTiming {
  double cold_seconds = 0;
  double repeated_seconds = 0;
  int cached_tokens = 0;
};

struct ImageTiming {
  int width = 0;
  int height = 0;
  int tokens = 0;
  double encode_seconds = 0;  // From pixels on the host to the backbone's inputs; a median.
};

// The longest that a sequence of this workload can become.
int ContextFor(const BatchWorkload& workload, const EngineOptions& options);

class BenchDriver {
 public:
  explicit BenchDriver(Driver& driver) : driver_(driver) {}

  bool Fits(const BatchWorkload& workload, const EngineOptions& options) const;
  BatchTiming TimeBatch(const BatchWorkload& workload);
  FirstTokenTiming TimeFirstToken(int input_length);
  // Of those near a square.
  ImageTiming TimeLargestImage();

 private:
  std::vector<int32_t> RandomPrompt(int length);
  void Add(std::vector<int32_t> prompt, std::optional<int> max_tokens = std::nullopt);
  // Returns the seconds until every request added has its first token.
  double Prefill();
  void Advance();
  void CountExperts(BatchTiming& timing);
  void WarmUp(int input_length);
  void CancelAll();

  Driver& driver_;
  std::mt19937_64 random_;
  std::vector<int64_t> num_generated_;  // For each request; its id is its index.
  int cached_tokens_ = 0;               // Of the request that reported last.
};

}  // namespace hadal
