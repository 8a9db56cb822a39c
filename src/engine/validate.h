// The edge at which a request is checked.
#pragma once

#include "backend/sampling_ops.h"  // For the limits that adapters also need.
#include "engine/engine.h"
#include "engine/request.h"

namespace hadal {

// Returns the request with nothing left to defaults: it has a seed and max_tokens, and
// stop_token_ids holds the end tokens that apply. At an image's positions its prompt has negative
// ids that spell the image's digest, so the prefix cache tells images apart. Throws
// kInvalidArgument or kContextOverflow.
Request ValidateRequest(Request request, const EngineInfo& info);

}  // namespace hadal
