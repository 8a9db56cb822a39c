// Readers for the fields that several protocols share.
#pragma once

#include <cstddef>
#include <string>

#include "server/generation.h"
#include "server/request_json.h"
#include "server/served_model.h"

namespace hadal {

inline constexpr int kMaxSamples = 128;
inline constexpr size_t kMaxChoices = 1024;
inline constexpr size_t kMaxStops = 64;
inline constexpr size_t kMaxStopBytes = 1024;
inline constexpr size_t kMaxTools = 1024;
inline constexpr size_t kMaxToolBytes = size_t{1} << 20;

// Sampling, penalties, stops and `n`. Refuses the fields that ask for something Hadal lacks.
GenerationRequest ReadSampling(const Field& fields, const ServedModel& model);

// `fallback` applies if the field is absent, and is cut to the room in the context.
void ReadMaxTokens(const Field& field, int fallback, GenerationRequest& request);

// A string, token ids, or a list of either.
void ReadRawPrompts(const Field& prompt, const Field& add_special_tokens, const ServedModel& model,
                    GenerationRequest& request);
bool IsPromptBatch(const Field& prompt);

// Sampling as above, the thinking budget, the encoded conversation and its constraint.
GenerationRequest ReadChatRequest(const Field& body, const Field& max_tokens,
                                  const Conversation& conversation, const ServedModel& model);

// Every way that clients ask for thinking and effort.
ThinkingChoice ReadThinking(const Field& body);

// A string, or a list of parts, which are joined by blank lines.
std::string ReadText(const Field& content);

Role ReadRole(const Field& role);

// JSON text, whether the client sent it as a string or as a value.
std::string ReadArguments(const Field& arguments);

// `definition` is what the prompt shows, and `field` is the tool as the client sent it.
void AddTool(const Field& field, const Json& definition, Conversation& conversation);
// The definition that the prompt shows of a tool that did not come in OpenAI's chat form.
Json ToolDefinition(const std::string& name, const std::string& description, const Json* schema);

// After the tools have been added.
void ReadToolChoice(const Field& choice, Conversation& conversation);

}  // namespace hadal
