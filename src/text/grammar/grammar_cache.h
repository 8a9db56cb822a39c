// Compiles each grammar once, on a thread of its own, within limits of time and memory. A
// compilation ends as soon as nobody waits for it. Any thread may use the cache.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <stop_token>

#include "text/grammar/matcher.h"

namespace hadal {

struct GrammarCacheLimits {
  std::chrono::milliseconds compile_time = std::chrono::seconds(10);
  std::chrono::milliseconds waiting_time = std::chrono::seconds(60);  // For its turns, in all.
  size_t compile_bytes = size_t{1} << 30;

  // After this much processor time a compilation is slow. It then makes way for new ones, and takes
  // turns with the other slow ones.
  std::chrono::milliseconds quick_time = std::chrono::milliseconds(100);
  int quick_compilations = 16;  // At once.
  int slow_compilations = 4;
  int threads = 32;  // For those two kinds, and the slow ones that wait.

  size_t grammars = 1024;
  size_t bytes = 256 << 20;
};

class GrammarCache {
 public:
  // `compile` runs under RunInterruptibly. It may still be running when the cache is gone, so it
  // must own what it uses.
  using Compile = std::function<std::shared_ptr<const Grammar>(const GrammarSource&)>;
  // Get waits only in the first case.
  enum class Status { kPending, kCompiled, kRefused };

  explicit GrammarCache(const GrammarCacheLimits& limits = {});

  // Waits for the grammar. Throws what `compile` threw, also when asked again, kInvalidArgument if
  // it passes a limit, kOverloaded if it gets no turn, and kUnavailable once `stop` is requested.
  std::shared_ptr<const Grammar> Get(const GrammarSource& source, const Compile& compile,
                                     const std::stop_token& stop = {});
  Status StatusOf(const GrammarSource& source) const;

 private:
  class State;
  std::shared_ptr<State> state_;  // Shared with the threads.
};

}  // namespace hadal
