#include <exception>

#include "cli/command.h"

int main(int argc, char** argv) {
  constexpr int kFailed = 1;
  constexpr int kBadUsage = 2;
  std::optional<hadal::Command> command;
  try {
    command = hadal::ParseCommandLine({argv + 1, argv + argc});
    if (command) hadal::RunCommand(*command);
    return 0;
  } catch (const std::exception& error) {
    hadal::LogLine(hadal::LogLevel::kError, error.what());
    return command ? kFailed : kBadUsage;
  }
}
