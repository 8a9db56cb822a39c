// The copies that the prefix cache asks for, without the memory behind them.
#pragma once

#include <cstdint>
#include <span>

namespace hadal {

// How many of the pages, from the first, are neighbours in ascending order. They move together.
inline int PagesInARow(std::span<const int32_t> pages) {
  int count = 1;
  while (count < std::ssize(pages) && pages[count] == pages.front() + count) ++count;
  return count;
}

// Copies are ordered with the steps around them, so a source may be reused as soon as a call
// returns. The two that write host memory return false if the host has none to give.
class CacheMover {
 public:
  virtual ~CacheMover() = default;

  virtual bool SpillPage(int32_t page, int32_t host_page) = 0;
  virtual void RestorePage(int32_t host_page, int32_t page) = 0;

  // A snapshot is what a slot's rings must hold to go on after `length` tokens, a whole number of
  // pages.
  virtual bool SaveSnapshot(int slot, int length, int32_t snapshot) = 0;
  virtual void RestoreSnapshot(int32_t snapshot, int length, int slot) = 0;

  // What leaves or enters the process passes through numbered buffers in host memory. A buffer is
  // the device's from one of these four until AwaitBuffer, and may then be used by any thread.
  virtual void ExportPages(std::span<const int32_t> pages, int buffer) = 0;
  // The snapshot itself stands in for the buffer, so it must not be saved over meanwhile.
  virtual void ExportSnapshot(int32_t snapshot, int buffer) = 0;
  virtual void ImportPages(int buffer, std::span<const int32_t> pages) = 0;
  virtual void ImportSnapshot(int buffer, int length, int slot) = 0;
  // Waits for the buffer's copies, and so for the steps before them.
  virtual void AwaitBuffer(int buffer) = 0;
};

}  // namespace hadal
