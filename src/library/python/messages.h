// The JSON that passes between the Python package and its extension module.
#pragma once

#include <string>
#include <string_view>

#include "library/offline_model.h"

namespace hadal {

// `text` is the body of a chat or text completion with one prompt, and "scores" in place of its
// fields for log-probabilities. As in vLLM's offline interface, max_tokens is cut to the context.
// Throws Error.
GenerationRequest ReadPythonRequest(std::string_view text, const ServedModel& model);

// The fields of the package's RequestOutput.
std::string WritePythonResult(const PromptBatch::Result& result, const ServedModel& model);

}  // namespace hadal
