// `hadal bench --mode agent|users`: times what clients wait for, over HTTP, on seeded prompts of
// token ids. It works against any server with OpenAI's /v1/completions.
#pragma once

#include <optional>
#include <ostream>
#include <string>
#include <vector>

namespace hadal {

enum class ServedCase {
  kAgent,       // One conversation that grows turn by turn.
  kAtOnce,      // Several requests that begin together.
  kLongPrompt,  // A short prompt behind a long one, while a third client reads its reply.
};

struct ServedBenchOptions {
  std::vector<ServedCase> cases;  // In the order in which they run.
  std::string url;
  std::string api_key;
  std::string model_name;             // Default: the first that the server lists.
  std::optional<int> context_length;  // Default: as the server lists it.

  std::vector<int> user_counts = {1, 4, 16};
  std::vector<int> input_lengths = {1024};
  std::vector<int> output_lengths = {128};  // One for each of `user_counts`; the last repeats.
  int long_input_length = 32768;
  // The start of the agent's conversation, and then what each turn adds.
  std::vector<int> turn_lengths = {16384, 50, 200, 500, 1000, 2000, 4000};
  int turn_output_length = 64;

  int seed = 0;
  bool json = false;
};

// Throws Error.
void RunServedBench(const ServedBenchOptions& options, std::ostream& out);

}  // namespace hadal
