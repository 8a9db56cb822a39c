// Readers for the fields that several protocols share.
#pragma once

#include <cstddef>
#include <string_view>

#include "server/generation.h"
#include "server/request_json.h"
#include "server/served_model.h"

namespace hadal {

inline constexpr int kMaxSamples = 128;
inline constexpr size_t kMaxChoices = 1024;
inline constexpr size_t kMaxStops = 64;
inline constexpr size_t kMaxStopBytes = 1024;
inline constexpr size_t kMaxStopTokens = 1024;

// Throws kUnsupported unless the field is absent, false or empty.
void RefuseField(const Field& field, std::string_view advice);

// Lower is sooner, as in vLLM.
int ReadPriority(const Field& priority);
// vLLM's `cache_salt` and SGLang's `extra_key` together.
std::string ReadCacheSalt(const Field& fields);

// Sampling, penalties, stops and `n`. Refuses the fields that ask for something Hadal lacks.
GenerationRequest ReadSampling(const Field& fields, const ServedModel& model);

// `fallback` applies if the field is absent and no flag gives a default. A default is cut to the
// room in the context.
void ReadMaxTokens(const Field& field, int fallback, const ServedModel& model,
                   GenerationRequest& request);

// A string, token ids, or a list of either.
void ReadRawPrompts(const Field& prompt, const Field& add_special_tokens, const ServedModel& model,
                    GenerationRequest& request);
bool IsPromptBatch(const Field& prompt);

// Sampling as above, the thinking budget, the encoded conversation and its constraint.
GenerationRequest ReadChatRequest(const Field& body, const Field& max_tokens,
                                  const Conversation& conversation, const ServedModel& model);

// Every way that clients ask for thinking and effort.
ThinkingChoice ReadThinking(const Field& body);

}  // namespace hadal
