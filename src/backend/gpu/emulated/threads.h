// The threads of the emulated GPU. One block runs at a time. Its threads are fibers, and each runs
// until it has to meet others. A kernel that breaks a rule ends the process with a message.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <source_location>

#include "backend/gpu/core/runtime.h"

namespace hadal::gpu::emulated {

inline constexpr int kLanes = 32;
inline constexpr int kPoison = 0xff;  // NaN in every float format, and -1 as an integer.

using Site = std::source_location;

// Any thread may call this. The rest is for kernels.
void RunGrid(dim3 grid, int threads, size_t shared_bytes, const std::function<void()>& kernel);

// Of the thread that runs.
struct Position {
  dim3 thread;
  dim3 block;
  dim3 block_size;
  dim3 grid_size;
};
inline Position position;

[[noreturn]] void Fault(const char* problem, Site site = Site::current());

// Whether any thread of the block has voted true.
bool MeetBlock(bool vote, Site site);

// When all lanes have come, `finish` is called once, with the `slot` of each.
using Finish = void (*)(void* const* slots);
void MeetWarp(void* slot, Finish finish, Site site);

void NoteAwaitedInputs();

std::byte* DynamicSharedBytes();
void RequireShared(const void* address, size_t bytes, Site site);

// The target is poisoned until its group is awaited. A null source gives zeros.
void StartCopy(void* shared, const void* global, int bytes, Site site);
void CloseCopyGroup();
void LandCopies(int groups_still_pending);

}  // namespace hadal::gpu::emulated
