// `hadal bench`: times the engine on random prompts and prints a table on standard output.
#pragma once

#include <vector>

#include "engine/options.h"

namespace hadal {

enum class BenchMode {
  kThroughput,   // Prefill and decode rates, and the share of the bandwidth bound.
  kSpeculation,  // A verify step against a plain one, and the acceptance that breaks even.
  kPrefix,       // Time to the first token of a new prompt and of the same prompt again.
  kImage,        // Time to encode an image of the largest size.
};

struct BenchOptions {
  EngineOptions engine;
  BenchMode mode = BenchMode::kThroughput;
  std::vector<int> batch_sizes = {1};
  std::vector<int> input_lengths = {1024};
  int output_length = 128;
  std::vector<int> draft_tokens = {1, 3, 5};  // For kSpeculation.
  bool json = false;
};

// Throws Error.
void RunBench(const BenchOptions& options);

}  // namespace hadal
