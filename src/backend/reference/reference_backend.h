// The back end that defines every op: plain float32 on one thread. It rounds only what a cache
// format asks for. Its ops keep their temporaries on the heap, so it needs no scratch.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace hadal {

std::unique_ptr<Backend> CreateReferenceBackend();

}  // namespace hadal
