// The copies that the prefix cache asks for, without the memory behind them.
#pragma once

#include <cstdint>

namespace hadal {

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
};

}  // namespace hadal
