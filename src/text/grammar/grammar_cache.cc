#include "text/grammar/grammar_cache.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "base/error.h"
#include "text/grammar/interruption.h"

namespace hadal {
namespace {

// XGrammar recurses along chains of references. Only the part of a stack that is used costs memory.
constexpr size_t kStackBytes = 256 << 20;
// A compilation is measured this often, and after asking for this much.
constexpr auto kMeasureInterval = std::chrono::milliseconds(10);
constexpr size_t kMeasureBytes = 16 << 20;

// Returns false if there is no thread to be had.
bool RunDetached(std::function<void()> function) {
  using Task = std::function<void()>;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  const auto run = [](void* argument) -> void* {
    const std::unique_ptr<Task> owned(static_cast<Task*>(argument));
    (*owned)();
    return nullptr;
  };
  auto* const task = new Task(std::move(function));
  pthread_t thread;
  const int status = pthread_create(&thread, &attributes, run, task);
  pthread_attr_destroy(&attributes);
  if (status != 0) delete task;
  return status == 0;
}

// Of the whole process, without mapped files. Nothing if that cannot be read.
std::optional<int64_t> PrivateMemoryBytes() {
  int64_t mapped = 0;
  int64_t resident = 0;
  int64_t shared = 0;
  if (!(std::ifstream("/proc/self/statm") >> mapped >> resident >> shared)) return std::nullopt;
  return (resident - shared) * sysconf(_SC_PAGESIZE);
}

Error TooManyCompilations() {
  return {ErrorCode::kOverloaded, "too many grammars are being compiled; try again"};
}

}  // namespace

class GrammarCache::State : public std::enable_shared_from_this<State> {
 public:
  explicit State(const GrammarCacheLimits& limits) : limits_(limits) {}

  std::shared_ptr<const Grammar> Get(const GrammarSource& source, const Compile& compile,
                                     const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    if (!entries_.contains(source)) {
      MakeRoom();
      entries_[source] = std::make_shared<Entry>(source, Clock::now() + limits_.waiting_time);
    }
    const std::shared_ptr<Entry> entry = entries_[source];
    entry->last_use = ++num_uses_;
    ++entry->num_waiters;
    while (!entry->settled && !stop.stop_requested()) Await(entry, compile, stop, lock);
    --entry->num_waiters;
    if (!entry->settled) {
      const Error cancelled(ErrorCode::kUnavailable, "the request was cancelled");
      if (entry->num_waiters == 0) Refuse(*entry, cancelled, /*remember=*/false);
      throw Error(cancelled);
    }
    if (entry->error) throw Error(*entry->error);
    return entry->grammar;
  }

  Status StatusOf(const GrammarSource& source) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(source);
    if (found == entries_.end() || !found->second->settled) return Status::kPending;
    return found->second->error ? Status::kRefused : Status::kCompiled;
  }

 private:
  using Clock = std::chrono::steady_clock;
  enum class Stage { kQueued, kQuick, kParked, kSlow };

  struct Entry {
    Entry(GrammarSource wanted, Clock::time_point give_up)
        : source(std::move(wanted)), turn_deadline(give_up) {}

    const GrammarSource source;
    const Clock::time_point turn_deadline;
    uint64_t last_use = 0;
    int num_waiters = 0;

    // Of its compilation, which may outlast the result by a moment.
    Stage stage = Stage::kQueued;
    Clock::time_point run_deadline;
    std::chrono::nanoseconds processor_time{0};
    size_t allocated_bytes = 0;

    std::atomic<bool> settled = false;
    std::shared_ptr<const Grammar> grammar;
    std::optional<Error> error;
  };

  // Only its own thread uses this.
  struct Gauge {
    std::optional<int64_t> first_memory_bytes = PrivateMemoryBytes();
    Clock::time_point measured_at = Clock::now();
    size_t measured_bytes = 0;
  };

  int CountRunning(Stage stage) const {
    return std::ranges::count_if(running_,
                                 [&](const Entry* other) { return other->stage == stage; });
  }

  bool MayStart(const Entry& entry) const {
    return entry.stage == Stage::kQueued && std::ssize(running_) < limits_.threads &&
           CountRunning(Stage::kQuick) < limits_.quick_compilations;
  }

  // Starts the compilation or waits for it to change. The time limit is kept here, so that it holds
  // even if XGrammar passes no checkpoint.
  void Await(const std::shared_ptr<Entry>& entry, const Compile& compile,
             const std::stop_token& stop, std::unique_lock<std::mutex>& lock) {
    if (MayStart(*entry)) return Start(entry, compile);
    const Stage stage = entry->stage;
    const bool has_turn = stage == Stage::kQuick || stage == Stage::kSlow;
    const Clock::time_point deadline = has_turn ? entry->run_deadline : entry->turn_deadline;
    const auto has_changed = [&] {
      return entry->settled || entry->stage != stage || MayStart(*entry);
    };
    if (changed_.wait_until(lock, stop, deadline, has_changed) || stop.stop_requested()) return;
    if (!has_turn) return Refuse(*entry, TooManyCompilations(), /*remember=*/false);
    const std::string problem = fmt::format(
        "the schema or pattern takes over {} s to compile; make it smaller, or its bounds lower",
        std::chrono::duration<double>(limits_.compile_time).count());
    // On a busy machine it has had no fair try.
    Refuse(*entry, Error(ErrorCode::kInvalidArgument, problem),
           /*remember=*/2 * entry->processor_time >= limits_.compile_time);
  }

  void Start(const std::shared_ptr<Entry>& entry, const Compile& compile) {
    if (!RunDetached([self = shared_from_this(), entry, compile] { self->Run(*entry, compile); })) {
      return Refuse(*entry, TooManyCompilations(), /*remember=*/false);
    }
    running_.insert(entry.get());
    entry->run_deadline = Clock::now() + limits_.compile_time;
    Enter(*entry, Stage::kQuick);
  }

  void Enter(Entry& entry, Stage stage) {
    entry.stage = stage;
    changed_.notify_all();
  }

  void Refuse(Entry& entry, const Error& error, bool remember) {
    if (entry.settled) return;
    entry.error = error;
    entry.settled = true;
    if (!remember) entries_.erase(entry.source);
    changed_.notify_all();
  }

  void Run(Entry& entry, const Compile& compile) {
    std::shared_ptr<const Grammar> grammar;
    std::optional<Error> error;
    try {
      Gauge gauge;
      RunInterruptibly([&] { grammar = compile(entry.source); },
                       [&](size_t allocated_bytes) { Check(entry, gauge, allocated_bytes); });
    } catch (const Error& refusal) {
      error = refusal;
    } catch (const std::exception& failure) {
      error = Error(ErrorCode::kUnavailable, fmt::format("compiling failed: {}", failure.what()));
    }
    const std::lock_guard lock(mutex_);
    running_.erase(&entry);
    if (error) Refuse(entry, *error, /*remember=*/error->code() == ErrorCode::kInvalidArgument);
    if (!entry.settled) entry.grammar = std::move(grammar);
    entry.settled = true;
    changed_.notify_all();
  }

  // Throws to end a compilation that nobody wants any more.
  void Check(Entry& entry, Gauge& gauge, size_t allocated_bytes) {
    const size_t new_bytes = allocated_bytes - gauge.measured_bytes;
    if (new_bytes >= kMeasureBytes || Clock::now() - gauge.measured_at >= kMeasureInterval) {
      const std::optional<int64_t> memory_bytes = PrivateMemoryBytes();
      std::unique_lock lock(mutex_);
      entry.processor_time = ThreadTime();
      entry.allocated_bytes = allocated_bytes;
      if (memory_bytes && gauge.first_memory_bytes) {
        LimitMemory(entry, *memory_bytes - *gauge.first_memory_bytes + new_bytes);
      }
      if (MustMakeWay(entry)) AwaitSlowTurn(entry, lock);
      gauge.measured_at = Clock::now();
      gauge.measured_bytes = allocated_bytes;
    }
    if (entry.settled) Fail(ErrorCode::kUnavailable, "the compilation was ended");
  }

  // The allocator does not say what one thread holds. So when the process has grown too much, the
  // blame goes to the compilation that has asked for most, if that is enough to explain it.
  void LimitMemory(Entry& entry, int64_t growth_bytes) {
    if (std::cmp_less_equal(growth_bytes, limits_.compile_bytes)) return;
    if (entry.allocated_bytes < limits_.compile_bytes / 4) return;
    for (const Entry* other : running_) {
      if (other->allocated_bytes > entry.allocated_bytes && other->stage != Stage::kParked) return;
    }
    const std::string problem = fmt::format(
        "the schema or pattern takes over {} MiB to compile; make it smaller, or its bounds lower",
        limits_.compile_bytes >> 20);
    Refuse(entry, Error(ErrorCode::kInvalidArgument, problem), /*remember=*/running_.size() == 1);
  }

  // Of those that wait, the one that has had least time, and so is likeliest to end soon.
  const Entry* NextSlowTurn() const {
    const Entry* next = nullptr;
    for (const Entry* other : running_) {
      if (other->stage != Stage::kParked) continue;
      if (next == nullptr || other->processor_time < next->processor_time) next = other;
    }
    return next;
  }

  bool MustMakeWay(const Entry& entry) const {
    if (entry.stage == Stage::kQuick) return entry.processor_time >= limits_.quick_time;
    const Entry* next = NextSlowTurn();
    return next != nullptr && entry.processor_time > 2 * next->processor_time;
  }

  void AwaitSlowTurn(Entry& entry, std::unique_lock<std::mutex>& lock) {
    if (entry.stage == Stage::kQuick) LowerThreadPriority();
    const Clock::duration time_left = entry.run_deadline - Clock::now();
    Enter(entry, Stage::kParked);
    changed_.wait(lock, [&] {
      return entry.settled ||
             (CountRunning(Stage::kSlow) < limits_.slow_compilations && NextSlowTurn() == &entry);
    });
    entry.run_deadline = Clock::now() + time_left;
    Enter(entry, Stage::kSlow);
  }

  // Drops the entries that were used longest ago, of those that are settled.
  void MakeRoom() {
    const auto bytes_of = [](const auto& pair) {
      const std::shared_ptr<const Grammar>& grammar = pair.second->grammar;
      return 2 * pair.first.rule.size() + (grammar == nullptr ? 0 : grammar->memory_bytes());
    };
    size_t bytes = 0;
    for (const auto& pair : entries_) bytes += bytes_of(pair);
    while (entries_.size() >= limits_.grammars || bytes > limits_.bytes) {
      const auto oldest = std::ranges::min_element(entries_, {}, [](const auto& pair) {
        return std::pair(!pair.second->settled, pair.second->last_use);
      });
      if (oldest == entries_.end() || !oldest->second->settled) return;
      bytes -= bytes_of(*oldest);
      entries_.erase(oldest);
    }
  }

  const GrammarCacheLimits limits_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::map<GrammarSource, std::shared_ptr<Entry>> entries_;
  std::set<const Entry*> running_;  // Those that have a thread.
  uint64_t num_uses_ = 0;
};

GrammarCache::GrammarCache(const GrammarCacheLimits& limits)
    : state_(std::make_shared<State>(limits)) {}

std::shared_ptr<const Grammar> GrammarCache::Get(const GrammarSource& source,
                                                 const Compile& compile,
                                                 const std::stop_token& stop) {
  return state_->Get(source, compile, stop);
}

GrammarCache::Status GrammarCache::StatusOf(const GrammarSource& source) const {
  return state_->StatusOf(source);
}

}  // namespace hadal
