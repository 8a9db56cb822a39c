// What OpenAI's chat and text completions have in common.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "server/reply_writer.h"
#include "server/served_model.h"

namespace hadal {

// The messages, tools, response format and thinking of a chat completion request.
Conversation ReadChatConversation(const Field& body, const ServedModel& model);

// Wraps choices in the completion object, and reports usage.
class CompletionWriter : public ReplyWriter {
 public:
  struct Names {
    const char* id_prefix;
    const char* whole;
    const char* chunk;
  };

  CompletionWriter(const Field& body, const ServedModel& model, Names names);

  Json Whole(std::span<const Choice> choices) final;
  std::string Update(const Choice& choice, const ChoiceUpdate& update) final;
  std::string Close(std::span<const Choice> choices) final;
  std::string IdOf(const Choice& /*choice*/) const final { return id_; }

 protected:
  const ServedModel& model() const { return model_; }
  // A token's text, or a spelling of its bytes or its id where it has no text of its own.
  std::string Spell(int32_t token) const;

 private:
  // The protocol's own members of an entry in "choices".
  virtual Json WholeChoice(const Choice& choice) = 0;
  virtual Json ChunkChoice(const Choice& choice, const ChoiceUpdate& update) = 0;

  Json Entry(const Choice& choice, size_t first_token, Json members) const;
  Json Envelope(const char* object, Json choices) const;

  const ServedModel& model_;
  Names names_;
  std::string id_;
  int64_t created_;
  bool include_usage_;
  bool continuous_usage_;
  bool return_token_ids_;
  bool tokens_as_ids_;
};

// JSON has no infinity.
double FiniteLogprob(float logprob);

}  // namespace hadal
