// Hadal as a library, for generating in batches without HTTP. This is its only public header, and
// it needs C++17. Fill the structs by name: later versions may add fields.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace hadal {
inline namespace v1 {

struct ChatMessage {
  std::string role;  // "system", "user" or "assistant".
  std::string content;
};

// Ranges and defaults are those of the HTTP fields of the same names.
struct GenerateOptions {
  std::optional<int> max_tokens;
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<std::int64_t> seed;
  std::vector<std::string> stop;
  std::optional<bool> thinking;  // In Chat() only.
  std::string json_schema;       // If not empty, the JSON text of a schema that the reply must fit.
};

struct Reply {
  enum class Finish { kStop, kLength, kError };

  Finish finish = Finish::kError;
  std::string text;
  std::string reasoning;
  std::string error;  // Why this prompt was refused or failed. The others are not affected.
  std::int64_t prompt_tokens = 0;
  std::int64_t completion_tokens = 0;  // With the reasoning.
};

// A loaded model. Any number of threads may call it at once, and their prompts share batches.
class Llm {
 public:
  // `model` is a folder, a GGUF file or a Hub id, and `flags` are those of `hadal serve`, such as
  // {"--device", "cpu"}. Throws std::runtime_error.
  explicit Llm(const std::string& model, const std::vector<std::string>& flags = {});
  ~Llm();
  Llm(const Llm&) = delete;
  Llm& operator=(const Llm&) = delete;

  // These wait for all replies, and return them in the order of the prompts.
  std::vector<Reply> Chat(const std::vector<std::vector<ChatMessage>>& conversations,
                          const GenerateOptions& options = {});
  std::vector<Reply> Complete(const std::vector<std::string>& prompts,
                              const GenerateOptions& options = {});

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace v1
}  // namespace hadal
