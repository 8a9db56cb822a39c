// Compiles each grammar once, within a time limit. Any thread may use the cache.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>

#include "text/grammar/matcher.h"

namespace hadal {

struct GrammarCacheLimits {
  std::chrono::milliseconds compile_time = std::chrono::seconds(10);
  int compilations = 8;  // At once, with those that are past their time.
  size_t grammars = 1024;
  size_t bytes = 256 << 20;
};

class GrammarCache {
 public:
  // `compile` may still be running when the cache is gone, so it must own what it uses.
  using Compile = std::function<std::shared_ptr<const Grammar>(const GrammarSource&)>;
  // Get waits only in the first case.
  enum class Status { kPending, kCompiled, kRefused };

  explicit GrammarCache(const GrammarCacheLimits& limits = {}) : limits_(limits) {}

  // Waits for the grammar. Throws what `compile` threw, also when asked again, kInvalidArgument if
  // the time is up, and kOverloaded if too many compilations are running.
  std::shared_ptr<const Grammar> Get(const GrammarSource& source, const Compile& compile);
  Status StatusOf(const GrammarSource& source) const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    std::shared_future<std::shared_ptr<const Grammar>> grammar;
    Clock::time_point deadline;
    uint64_t last_use = 0;

    bool running() const;
    const Grammar* result() const;  // Null if it is running or has failed.
  };

  Entry FindOrStart(const GrammarSource& source, const Compile& compile);
  void MakeRoom();

  GrammarCacheLimits limits_;
  mutable std::mutex mutex_;
  std::map<GrammarSource, Entry> entries_;
  uint64_t num_uses_ = 0;
};

}  // namespace hadal
