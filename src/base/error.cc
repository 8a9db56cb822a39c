#include "base/error.h"

#include <cstdio>
#include <cstdlib>

namespace hadal {

void CheckFailed(const char* file, int line, const char* condition, std::string_view detail) {
  fmt::print(stderr, "{}:{}: check failed: {} {}\n", file, line, condition, detail);
  std::abort();
}

}  // namespace hadal
