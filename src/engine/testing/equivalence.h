// Holds runs on the reference to the plainest way of getting the same result.
#pragma once

#include <vector>

#include "engine/options.h"
#include "engine/request.h"
#include "engine/testing/workload.h"

namespace hadal {

// The same model on one rank, with whole prompts, no drafts and no reuse.
EngineOptions PlainOptions(const EngineOptions& options);

void ExpectSameScores(const std::vector<TokenScore>& found, const std::vector<TokenScore>& wanted);

// Runs each request of `harness` again, alone and with PlainOptions(options).
void ExpectSameAsAlone(const Harness& harness, const EngineOptions& options);

}  // namespace hadal
