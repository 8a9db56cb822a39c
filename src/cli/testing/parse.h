// Command lines for tests.
#pragma once

#include <iterator>
#include <sstream>
#include <string>

#include "cli/command.h"

namespace hadal {

// Words are separated by spaces, and quotes mean nothing.
inline Command ParseWords(const std::string& line) {
  std::istringstream words(line);
  return ParseCommandLine({std::istream_iterator<std::string>(words), {}}).value();
}

}  // namespace hadal
