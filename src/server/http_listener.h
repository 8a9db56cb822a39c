// Sends a generation to its client over HTTP, and keeps its record up to date.
#pragma once

#include <memory>

#include "server/api_error.h"
#include "server/http.h"
#include "server/reply_writer.h"
#include "server/request_record.h"

namespace hadal {

// Takes the writer out of `call`. Throws kInvalidArgument if the reply would be too large.
std::unique_ptr<GenerationListener> MakeHttpListener(GenerationCall& call, ErrorForm form,
                                                     std::shared_ptr<HttpReply> reply,
                                                     std::shared_ptr<RequestRecord> record);

}  // namespace hadal
