// The reference back end, made to behave like a GPU: work waits in a queue until somebody waits for
// it, and a graph replays the arguments that it recorded. Code that reads a result early, reuses a
// staging buffer too soon or bakes a changing value into a graph gives wrong tokens here.
#pragma once

#include <functional>
#include <memory>

#include "backend/backend.h"

namespace hadal {

struct DeferredCounts {
  int copies = 0;
  int ops = 0;  // Outside graphs.
  int graph_launches = 0;
  int synchronizations = 0;
};

// `counts` must outlive the back end.
std::unique_ptr<Backend> CreateDeferredBackend(DeferredCounts& counts,
                                               size_t free_bytes = size_t{1} << 30);

// Puts other work, such as a collective, in the queue of such a back end.
void EnqueueDeferred(Backend& backend, std::function<void()> work);

}  // namespace hadal
