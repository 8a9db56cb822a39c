// What OpenAI's routes have in common.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "server/reply_writer.h"
#include "server/served_model.h"

namespace hadal {

// The messages, tools, response format and thinking of a chat completion request.
Conversation ReadChatConversation(const Field& body, const ServedModel& model);

class TokenSpeller {
 public:
  explicit TokenSpeller(const ServedModel& model, bool as_ids = false)
      : model_(model), as_ids_(as_ids) {}

  // A token's text, or a spelling of its bytes or its id where it has no text of its own.
  std::string Spell(int32_t token) const;
  // The token with its bytes and its score, as chat and Responses list it.
  Json Entry(int32_t token, float logprob) const;

 private:
  const ServedModel& model_;
  bool as_ids_;
};

// An entry for each of the choice's tokens from `begin` to `end`, with the likeliest tokens.
Json LogprobEntries(const TokenSpeller& speller, const Choice& choice, size_t begin, size_t end);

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
  const TokenSpeller& speller() const { return speller_; }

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
  TokenSpeller speller_;
};

// JSON has no infinity.
double FiniteLogprob(float logprob);

}  // namespace hadal
