// XGrammar has no way to stop a call that has begun. It is built to pass through Checkpoint when it
// allocates and as its parser works, and an exception from there unwinds it.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>

namespace hadal {

// Runs `work`, and on the same thread calls `check` every few microseconds, and before each large
// allocation. Its argument is all that XGrammar has asked for so far, freed or not. What `check`
// throws ends the work and is thrown on. Objects that the work was changing may then only be
// destroyed.
void RunInterruptibly(const std::function<void()>& work,
                      const std::function<void(size_t allocated_bytes)>& check);

// Does nothing outside RunInterruptibly. Once the work has been interrupted, it always throws.
void Checkpoint();

// While one lives, its thread is not interrupted.
class Uninterrupted {
 public:
  Uninterrupted();
  ~Uninterrupted();
  Uninterrupted(const Uninterrupted&) = delete;
  Uninterrupted& operator=(const Uninterrupted&) = delete;
};

// The processor time that the calling thread has used.
std::chrono::nanoseconds ThreadTime();

// From now on the calling thread gets about a third as much of a core as a rival does.
void LowerThreadPriority();

}  // namespace hadal
