// The one place where a failure becomes an HTTP status and a protocol's error object.
#pragma once

#include <exception>
#include <string>

#include "server/http.h"
#include "server/request_json.h"

namespace hadal {

enum class ErrorForm { kOpenAi, kAnthropic };

struct ApiError {
  int status = 500;
  std::string message;
  std::string param;  // This and the next may be empty.
  std::string code;
};

// Logs the failures that are the server's fault.
ApiError ToApiError(const std::exception& error);

Json ErrorJson(const ApiError& error, ErrorForm form);
HttpResponse ErrorResponse(const ApiError& error, ErrorForm form);

}  // namespace hadal
