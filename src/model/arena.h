// Hands out aligned parts of one allocation, which it borrows.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "backend/backend.h"
#include "base/portable.h"

namespace hadal {

class Arena {
 public:
  // Without memory it only counts: its addresses are aligned and not null, but lead nowhere.
  explicit Arena(std::byte* memory = nullptr)
      : base_(memory != nullptr ? std::bit_cast<uintptr_t>(memory) : kBufferAlignment) {}

  void* Take(int64_t bytes) {
    const uintptr_t address = base_ + used_bytes_;
    used_bytes_ += RoundUp(bytes, int64_t{kBufferAlignment});
    return std::bit_cast<void*>(address);
  }

  int64_t used_bytes() const { return used_bytes_; }

 private:
  uintptr_t base_;
  int64_t used_bytes_ = 0;
};

}  // namespace hadal
