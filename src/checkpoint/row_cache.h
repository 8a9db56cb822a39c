// The stored bytes of the rows that a RowTable read last. Text repeats itself, and so do its
// n-grams.
//
// One thread at a time calls Begin and Place. Any threads may use the places of different rows.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace hadal {

class RowCache {
 public:
  struct Entry {
    std::byte* bytes = nullptr;  // Null if there is no room.
    bool filled = false;         // Otherwise the caller fills it, or calls Clear.
  };

  RowCache(int64_t rows, int64_t row_bytes);

  // Entries last until the next call of this.
  void Begin() { ++round_; }
  // Once for a row in each round. A new row replaces one that has gone unused for long.
  Entry Place(int32_t row);
  void Clear();

 private:
  static constexpr int kWays = 8;

  struct Way {
    int32_t row = -1;
    uint32_t round = 0;  // Of its latest use.
  };

  int64_t row_bytes_;
  std::vector<std::array<Way, kWays>> sets_;
  std::shared_ptr<std::byte> bytes_;
  uint32_t round_ = 0;
};

}  // namespace hadal
