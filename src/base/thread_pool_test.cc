#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <chrono>

namespace hadal {
namespace {

TEST(ThreadPool, RunsEachIterationOnceInLoopAfterLoop) {
  for (const int num_threads : {1, 4}) {
    ThreadPool pool(num_threads);
    for (int loop = 0; loop < 2000; ++loop) {
      std::vector<int> visits(loop % 37);
      pool.ParallelFor(std::ssize(visits), [&](int64_t index, int thread) {
        visits[index] += thread < num_threads ? 1 : 100;
      });
      ASSERT_EQ(visits, std::vector(visits.size(), 1));
    }
  }
}

TEST(ThreadPool, WakesWorkersThatItHasPutToSleep) {
  ThreadPool pool(3, std::chrono::hours(1));
  pool.Rest();
  while (pool.num_sleeping() < 2) std::this_thread::yield();
  // The loop can end only if each iteration has its own thread.
  std::atomic<int> threads_seen = 0;
  pool.ParallelFor(3, [&](int64_t, int thread) {
    threads_seen |= 1 << thread;
    while (threads_seen != 0b111) std::this_thread::yield();
  });
  EXPECT_EQ(threads_seen, 0b111);
}

}  // namespace
}  // namespace hadal
