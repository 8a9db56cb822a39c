// The temporary memory of one op. An op takes all that it needs first and then returns if the
// scratch is only being measured, so the plan cannot disagree with the code.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/error.h"
#include "base/portable.h"

namespace hadal {

class Scratch {
 public:
  Scratch(std::byte* data, size_t capacity) : data_(data), capacity_(capacity) {}
  // Hands out null pointers, and raises `peak_bytes` to the total asked for.
  explicit Scratch(size_t* peak_bytes) : peak_bytes_(peak_bytes) {}

  bool measuring() const { return peak_bytes_ != nullptr; }

  // Uninitialised, and aligned to a cache line.
  template <typename T>
  T* Take(int64_t count) {
    const size_t start = used_;
    used_ += RoundUp(count * sizeof(T), 64);
    if (measuring()) {
      *peak_bytes_ = std::max(*peak_bytes_, used_);
      return nullptr;
    }
    HADAL_CHECK(used_ <= capacity_, "{} bytes of scratch needed, {} reserved", used_, capacity_);
    return reinterpret_cast<T*>(data_ + start);
  }

 private:
  std::byte* data_ = nullptr;
  size_t capacity_ = 0;
  size_t used_ = 0;
  size_t* peak_bytes_ = nullptr;
};

}  // namespace hadal
