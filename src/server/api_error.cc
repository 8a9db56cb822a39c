#include "server/api_error.h"

#include <nlohmann/json.hpp>

#include "base/log.h"

namespace hadal {
namespace {

ApiError Classify(ErrorCode code) {
  switch (code) {
    case ErrorCode::kInvalidArgument:
      return {.status = 400, .code = "invalid_value"};
    case ErrorCode::kUnsupported:
      return {.status = 400, .code = "unsupported"};
    case ErrorCode::kContextOverflow:
      return {.status = 400, .code = "context_length_exceeded"};
    case ErrorCode::kNotFound:
      return {.status = 404, .code = "not_found"};
    case ErrorCode::kOverloaded:
      return {.status = 429, .code = "queue_full"};
    case ErrorCode::kOutOfMemory:
    case ErrorCode::kUnavailable:
      return {.status = 503, .code = "unavailable"};
    case ErrorCode::kInternal:
      break;
  }
  return {.status = 500, .code = "internal_error"};
}

const char* TypeName(int status, ErrorForm form) {
  const bool anthropic = form == ErrorForm::kAnthropic;
  if (status == 401) return "authentication_error";
  if (status == 429) return "rate_limit_error";
  if (status == 404 && anthropic) return "not_found_error";
  if (status >= 500) return anthropic ? "api_error" : "server_error";
  return "invalid_request_error";
}

Json OrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

ApiError ToApiError(const std::exception& error) {
  const auto* known = dynamic_cast<const Error*>(&error);
  ApiError result = Classify(known != nullptr ? known->code() : ErrorCode::kInternal);
  result.message = error.what();
  if (const auto* field = dynamic_cast<const FieldError*>(&error)) result.param = field->path();
  if (result.status == 404 && result.param == "previous_response_id") {
    // On this status and code, OpenAI's clients send the whole conversation instead.
    result.status = 400;
    result.code = "previous_response_not_found";
  }
  if (result.status == 500) Log(LogLevel::kError, "a request failed: {}", result.message);
  return result;
}

Json ErrorJson(const ApiError& error, ErrorForm form) {
  Json details = {{"message", error.message}, {"type", TypeName(error.status, form)}};
  if (form == ErrorForm::kAnthropic) return {{"type", "error"}, {"error", details}};
  details["param"] = OrNull(error.param);
  details["code"] = OrNull(error.code);
  return {{"error", details}};
}

HttpResponse ErrorResponse(const ApiError& error, ErrorForm form) {
  HttpResponse response = {.status = error.status, .body = Dump(ErrorJson(error, form))};
  if (error.status == 401) response.headers = "WWW-Authenticate: Bearer\r\n";
  if (error.status == 429) response.headers = "Retry-After: 1\r\n";
  return response;
}

}  // namespace hadal
