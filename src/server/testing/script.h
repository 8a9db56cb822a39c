// Drives an adapter with a script in place of the model's output: the toy cannot call tools.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/choice_builder.h"
#include "server/routes/routes.h"

namespace hadal {

inline constexpr int kScriptCachedTokens = 2;

using Reader = GenerationCall (*)(const Field&, const ServedModel&);

// As on a server with no keys.
GenerationCall ReadOwnResponse(const Field& body, const ServedModel& model);

// A call with one string parameter, "input".
std::string Invoke(std::string_view name, std::string_view input);
// Reasoning, an answer and a block of calls.
std::string ReplyWithCalls(std::string_view invokes);

// Plays the engine for one request to the toy.
class Script {
 public:
  Script(Reader read, const Json& body);

  // With kStop, an end token follows the text.
  ChoiceBuilder::Next Say(std::string_view text, FinishReason finish, size_t tokens_per_step = 1);

  const GenerationRequest& request() const { return call_.request; }
  std::string NextPrompt() const;
  Json Whole();
  std::vector<Json> Events();

 private:
  ChoiceBuilder::Context context_;
  GenerationCall call_;
  Choice choice_;
  ChoiceBuilder builder_;
  std::string stream_;
};

std::string PromptOf(Reader read, std::string_view body);

}  // namespace hadal
