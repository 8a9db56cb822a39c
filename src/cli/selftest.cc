// `hadal selftest`: the op suite on this machine's device, with a line for each check.
#include <chrono>
#include <cstdio>

#include "backend/suite/suite.h"
#include "cli/command.h"

namespace hadal {

void RunSelftest(const Command& command) {
  using Clock = std::chrono::steady_clock;
  const auto seconds_since = [](Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  std::vector<suite::OpCheck> checks = suite::AllOpChecks();
  if (!command.selftest_real_shapes) {
    std::erase_if(checks, [](const suite::OpCheck& check) { return check.has_real_shapes(); });
  }

  const Clock::time_point start = Clock::now();
  suite::Checker checker(command.model.engine.backend);
  fmt::print("Comparing {} with the reference.\n{:<74}{:>12}{:>9}\n",
             checker.subject_info().description, "", "error/limit", "seconds");
  int num_failed = 0;
  for (const suite::OpCheck& check : checks) {
    std::fflush(stdout);
    const Clock::time_point check_start = Clock::now();
    checker.Reset();
    check.run(checker);
    const bool failed = checker.num_failures() > 0;
    num_failed += failed ? 1 : 0;
    fmt::print("{:<6}{:<68}{:>12.2f}{:>9.1f}\n", failed ? "FAIL" : "ok",
               fmt::format("{}.{}", check.family, check.behaviour),
               checker.largest_share_of_tolerance(), seconds_since(check_start));
  }
  if (num_failed > 0) {
    std::fflush(stdout);
    Fail(ErrorCode::kInternal, "{} of {} checks failed, so this device's results cannot be trusted",
         num_failed, checks.size());
  }
  fmt::print("All {} checks passed in {:.0f} s.\n", checks.size(), seconds_since(start));
}

}  // namespace hadal
