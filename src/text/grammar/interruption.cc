#include "text/grammar/interruption.h"

#include <unistd.h>

#include <ctime>
#include <exception>
#include <new>
#include <utility>

namespace hadal {
namespace {

constexpr int kCheckpointsPerCheck = 64;
constexpr size_t kLargeAllocationBytes = 1 << 20;
constexpr int kBackgroundNiceness = 5;

// Not a std::exception, because XGrammar catches those and carries on.
struct Interrupted {};

struct WatchedWork {
  const std::function<void(size_t)>& check;
  int num_unwinding = std::uncaught_exceptions();
  int countdown = kCheckpointsPerCheck;
  size_t allocated_bytes = 0;
  std::exception_ptr cause;
};

thread_local WatchedWork* watched_work = nullptr;
thread_local int num_holds = 0;

void CheckNow(WatchedWork& work) {
  // A destructor that allocates must not throw.
  if (num_holds > 0 || std::uncaught_exceptions() > work.num_unwinding) return;
  if (!work.cause) {
    const Uninterrupted hold;
    try {
      work.check(work.allocated_bytes);
      work.countdown = kCheckpointsPerCheck;
      return;
    } catch (...) {
      work.cause = std::current_exception();
    }
  }
  throw Interrupted();
}

}  // namespace

void RunInterruptibly(const std::function<void()>& work, const std::function<void(size_t)>& check) {
  WatchedWork watched = {.check = check};
  WatchedWork* const outer = std::exchange(watched_work, &watched);
  try {
    work();
  } catch (...) {
    if (!watched.cause) watched.cause = std::current_exception();
  }
  watched_work = outer;
  if (watched.cause) std::rethrow_exception(watched.cause);
}

void Checkpoint() {
  WatchedWork* const work = watched_work;
  if (work != nullptr && --work->countdown <= 0) CheckNow(*work);
}

Uninterrupted::Uninterrupted() { ++num_holds; }
Uninterrupted::~Uninterrupted() { --num_holds; }

std::chrono::nanoseconds ThreadTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// On Linux, niceness belongs to the thread.
void LowerThreadPriority() { [[maybe_unused]] const int niceness = nice(kBackgroundNiceness); }

}  // namespace hadal

// XGrammar's operator new. The linker keeps one copy of each template, so other code may come here
// too, and some of XGrammar's may not.
extern "C" void* HadalCheckedNew(size_t bytes) {
  if (hadal::WatchedWork* const work = hadal::watched_work) {
    work->allocated_bytes += bytes;
    if (bytes >= hadal::kLargeAllocationBytes) work->countdown = 0;
    hadal::Checkpoint();
  }
  return ::operator new(bytes);
}
