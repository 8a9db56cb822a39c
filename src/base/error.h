// The two ways to fail. Bad input throws Error, which the caller reports and survives.
// A broken invariant stops the process through HADAL_CHECK, in release builds too.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace hadal {

enum class ErrorCode {
  kInvalidArgument,  // A flag, file or request is malformed.
  kNotFound,
  kUnsupported,      // Well formed, but not something that Hadal does.
  kContextOverflow,  // A prompt and its output exceed the context length.
  kOutOfMemory,
  kOverloaded,   // The queue is full; the same request may succeed later.
  kUnavailable,  // A device, the network or the engine is not there.
  kInternal,
};

class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

template <typename... Args>
[[noreturn]] void Fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

[[noreturn]] void CheckFailed(const char* file, int line, const char* condition,
                              std::string_view detail = {});

}  // namespace hadal

// HADAL_CHECK(rows <= limit) or HADAL_CHECK(rows <= limit, "{} rows", rows).
#define HADAL_CHECK(condition, ...)                       \
  ((condition) ? void()                                   \
               : ::hadal::CheckFailed(__FILE__, __LINE__, \
                                      #condition __VA_OPT__(, ::fmt::format(__VA_ARGS__))))
