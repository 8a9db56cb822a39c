// The adapters between each protocol and the server's one request type. They run on worker
// threads, and throw Error for a bad request.
#pragma once

#include "server/caller.h"
#include "server/reply_writer.h"
#include "server/request_json.h"
#include "server/served_model.h"

namespace hadal {

// OpenAI.
GenerationCall ReadChatCompletion(const Field& body, const ServedModel& model);
GenerationCall ReadCompletion(const Field& body, const ServedModel& model);
GenerationCall ReadResponse(const Field& body, const ServedModel& model, const Caller& caller);
Json CountResponseTokens(const Field& body, const ServedModel& model, const Caller& caller);
Json GetOrDeleteResponse(const ServedModel& model, const Caller& caller);
Json ListModels(const ServedModel& model);
Json DescribeModel(const ServedModel& model);

// Anthropic.
GenerationCall ReadMessage(const Field& body, const ServedModel& model);
Json CountMessageTokens(const Field& body, const ServedModel& model);

// SGLang and vLLM.
GenerationCall ReadGenerate(const Field& body, const ServedModel& model);
Json Tokenize(const Field& body, const ServedModel& model);
Json Detokenize(const Field& body, const ServedModel& model);
Json TokenizerInfo(const ServedModel& model);
Json FlushCache(ServedModel& model);
Json Version(const ServedModel& model);
Json ServerInfo(const ServedModel& model);
Json ModelInfo(const ServedModel& model);
Json LoadList(const ServedModel& model);
Json Loads(const ServedModel& model);

}  // namespace hadal
