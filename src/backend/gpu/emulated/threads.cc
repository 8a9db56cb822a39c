#include "backend/gpu/emulated/threads.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

// The linker's names for the bounds of the section that holds every kernel's __shared__ variables.
extern std::byte static_shared_start[] __asm__("__start_hadal_shared");
extern std::byte static_shared_end[] __asm__("__stop_hadal_shared");

namespace hadal::gpu::emulated {
namespace {

using boost::context::fiber;

// The odd size keeps the tops of the stacks in different sets of the cache.
constexpr size_t kStackBytes = (256 << 10) + 1280;
constexpr size_t kSharedGuardBytes = 4096;

struct PendingCopy {
  void* target;
  std::array<std::byte, 16> data;
  int bytes;
  int group;
};

struct Thread {
  fiber context;
  int index = 0;
  std::vector<PendingCopy> copies;
  int open_group = 0;
};

struct Meeting {
  std::vector<Thread*> waiting;
  Site site;
};

struct Warp : Meeting {
  std::array<void*, kLanes> slots;
};

struct Machine {
  alignas(128) std::array<std::byte, kMaxSharedBytes + kSharedGuardBytes> shared;
  size_t shared_bytes = 0;
  const std::function<void()>* kernel = nullptr;
  bool awaited_inputs = false;

  Thread host;
  std::array<Thread, kMaxBlockThreads> threads;
  Thread* running = &host;
  Thread* previous = nullptr;
  // A stack. So a warp runs as far ahead of the others as it may, and each meeting reverses the
  // order, which makes a missing barrier show.
  std::vector<Thread*> ready;

  Meeting block;
  bool votes = false;
  bool outcome = false;
  std::array<Warp, kMaxBlockThreads / kLanes> warps;
};

std::mutex machine_mutex;
Machine& machine = *new Machine;  // Never destroyed: its fibers do not end.

// Runs others until this thread has been made ready again.
void Suspend() {
  Thread* next = &machine.host;
  if (!machine.ready.empty()) {
    next = machine.ready.back();
    machine.ready.pop_back();
  }
  machine.previous = std::exchange(machine.running, next);
  position.thread.x = next->index;
  fiber resumer = std::move(next->context).resume();
  machine.previous->context = std::move(resumer);
}

void Release(Meeting& meeting) {
  machine.ready.insert(machine.ready.end(), meeting.waiting.begin(), meeting.waiting.end());
  meeting.waiting.clear();
}

// True in the last thread to come.
bool Arrive(Meeting& meeting, int expected, Site site) {
  if (meeting.waiting.empty()) meeting.site = site;
  if (site.line() != meeting.site.line()) {
    Fault(fmt::format("other threads wait at line {} instead", meeting.site.line()).c_str(), site);
  }
  if (std::ssize(meeting.waiting) + 1 == expected) return true;
  meeting.waiting.push_back(machine.running);
  Suspend();
  return false;
}

[[noreturn]] fiber ThreadMain(fiber&& resumer) {
  machine.previous->context = std::move(resumer);
  for (;;) {
    (*machine.kernel)();
    machine.running->copies.clear();
    Suspend();
  }
}

void RequireNobodyWaits(const Meeting& meeting) {
  if (meeting.waiting.empty()) return;
  position.thread.x = meeting.waiting.front()->index;
  Fault("not all threads come to this barrier or exchange", meeting.site);
}

bool IsWritten(std::byte value) { return value != std::byte{kPoison}; }

void RunBlock(int num_threads) {
  std::memset(static_shared_start, kPoison, static_shared_end - static_shared_start);
  std::memset(machine.shared.data(), kPoison, machine.shared_bytes);
  for (Thread& thread : std::span(machine.threads).first(num_threads)) {
    machine.ready.push_back(&thread);
  }
  if (position.block.x % 2 == 0) std::ranges::reverse(machine.ready);
  Suspend();
  for (const Warp& warp : machine.warps) RequireNobodyWaits(warp);
  RequireNobodyWaits(machine.block);
}

}  // namespace

void RunGrid(dim3 grid, int threads, size_t shared_bytes, const std::function<void()>& kernel) {
  const std::scoped_lock lock(machine_mutex);
  for (int i = 0; i < threads; ++i) {
    Thread& thread = machine.threads[i];
    if (thread.context) continue;
    thread.index = i;
    thread.context = {std::allocator_arg, boost::context::fixedsize_stack(kStackBytes), ThreadMain};
  }
  machine.kernel = &kernel;
  machine.shared_bytes = shared_bytes;
  machine.awaited_inputs = false;
  const std::span guard = std::span(machine.shared).subspan(shared_bytes, kSharedGuardBytes);
  std::ranges::fill(guard, std::byte{kPoison});

  position = {.thread = {0, 0, 0}, .block_size = dim3(threads), .grid_size = grid};
  dim3& block = position.block;
  for (block.z = 0; block.z < grid.z; ++block.z) {
    for (block.y = 0; block.y < grid.y; ++block.y) {
      for (block.x = 0; block.x < grid.x; ++block.x) RunBlock(threads);
    }
  }

  if (!machine.awaited_inputs) Fault("a kernel never calls AwaitInputs()");
  if (std::ranges::any_of(guard, IsWritten)) Fault("a kernel writes past its shared memory");
  // Of the static memory, only what the last block wrote can be told.
  constexpr size_t kMostStaticBytes = 48 << 10;
  if (shared_bytes + kMostStaticBytes > kMaxSharedBytes &&
      shared_bytes + std::count_if(static_shared_start, static_shared_end, IsWritten) >
          kMaxSharedBytes) {
    Fault("a kernel's static and dynamic shared memory together are over the limit");
  }
}

void Fault(const char* problem, Site site) {
  fmt::print(stderr, "emulated GPU: {} ({}:{}, block {},{},{}, thread {} of {})\n", problem,
             site.file_name(), site.line(), position.block.x, position.block.y, position.block.z,
             position.thread.x, position.block_size.x);
  std::abort();
}

bool MeetBlock(bool vote, Site site) {
  machine.votes |= vote;
  if (Arrive(machine.block, position.block_size.x, site)) {
    machine.outcome = std::exchange(machine.votes, false);
    Release(machine.block);
  }
  return machine.outcome;
}

void MeetWarp(void* slot, Finish finish, Site site) {
  const int index = machine.running->index;
  Warp& warp = machine.warps[index / kLanes];
  warp.slots[index % kLanes] = slot;
  if (!Arrive(warp, kLanes, site)) return;
  finish(warp.slots.data());
  Release(warp);
}

void NoteAwaitedInputs() { machine.awaited_inputs = true; }

std::byte* DynamicSharedBytes() { return machine.shared.data(); }

void RequireShared(const void* address, size_t bytes, Site site) {
  const auto within = [&](const std::byte* start, size_t size) {
    const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start);
    return offset < size && offset + bytes <= size;
  };
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) Fault("a misaligned address", site);
  if (!within(machine.shared.data(), machine.shared_bytes) &&
      !within(static_shared_start, static_shared_end - static_shared_start)) {
    Fault("an address outside the block's shared memory", site);
  }
}

void StartCopy(void* shared, const void* global, int bytes, Site site) {
  RequireShared(shared, bytes, site);
  if (reinterpret_cast<uintptr_t>(global) % bytes != 0) Fault("a misaligned address", site);
  Thread& thread = *machine.running;
  thread.copies.push_back({shared, {}, bytes, thread.open_group});
  if (global != nullptr) std::memcpy(thread.copies.back().data.data(), global, bytes);
  std::memset(shared, kPoison, bytes);
}

void CloseCopyGroup() { ++machine.running->open_group; }

void LandCopies(int groups_still_pending) {
  Thread& thread = *machine.running;
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.open_group - groups_still_pending;
       ++copy) {
    std::memcpy(copy->target, copy->data.data(), copy->bytes);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace hadal::gpu::emulated
