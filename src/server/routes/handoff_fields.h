// The fields by which a router pairs a prefill server with a decode server: sglang-router's
// `bootstrap_*`, and vllm-router's `kv_transfer_params`.
#pragma once

#include "engine/engine.h"
#include "server/reply_writer.h"

namespace hadal {

// Changes nothing on a server that does both, or for a request without them. A prefill server then
// only reads the prompts, and its reply says where their pages are.
void ReadHandoff(const Field& body, const EngineInfo& info, GenerationCall& call);

}  // namespace hadal
