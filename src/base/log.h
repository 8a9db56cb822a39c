// Log lines on standard error. Any thread may call these.
#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

namespace hadal {

enum class LogLevel { kDebug, kInfo, kWarning, kError };

void SetLogLevel(LogLevel level);

// For a server. From now on another thread writes the lines, and drops them if standard error is
// closed or is not read. Only a line of kError is waited for, and not for long.
void NeverWaitForTheLog();

// Control characters are escaped, so text from a request cannot forge a line.
void LogLine(LogLevel level, std::string_view message);

template <typename... Args>
void Log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  LogLine(level, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace hadal
