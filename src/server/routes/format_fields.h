// Readers for the fields that constrain a reply.
#pragma once

#include "server/generation.h"
#include "server/request_json.h"
#include "server/served_model.h"
#include "text/answer_format.h"
#include "text/conversation.h"

namespace hadal {

// OpenAI's response_format and text.format, and Anthropic's output format.
AnswerFormat ReadResponseFormat(const Field& format);
// The same, and the prompt tells the model about it.
void ReadResponseFormat(const Field& format, Conversation& conversation);

// Plans the request's constraint, once it has its prompts. `format` is the response format, if any.
// SGLang's and vLLM's ways to give one are read from `fields`.
void ReadConstraint(const Field& fields, AnswerFormat format, const ServedModel& model,
                    GenerationRequest& request);

}  // namespace hadal
