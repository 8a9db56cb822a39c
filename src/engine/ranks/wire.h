// Values as bytes, for messages between ranks, which all run the same build.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <ranges>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/error.h"

namespace hadal {

class WireWriter {
 public:
  template <typename... T>
  void Put(const T&... values) {
    (Append(&values, 1), ...);
  }

  template <typename Range>
  void PutArray(const Range& values) {
    Put<uint64_t>(std::ranges::size(values));
    Append(std::ranges::data(values), std::ranges::size(values));
  }

  const std::string& bytes() const { return bytes_; }

 private:
  template <typename T>
  void Append(const T* values, size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    if (count > 0) bytes_.append(reinterpret_cast<const char*>(values), count * sizeof(T));
  }

  std::string bytes_;
};

// Borrows the bytes. Throws kInternal if they run out.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  template <typename... T>
  void Get(T&... values) {
    (Take(&values, 1), ...);
  }

  template <typename T>
  T Next() {
    T value{};
    Get(value);
    return value;
  }

  // Into a vector or a string.
  template <typename Container>
  void GetArray(Container& values) {
    values.resize(Require<typename Container::value_type>(Next<uint64_t>()));
    Take(values.data(), values.size());
  }

 private:
  template <typename T>
  size_t Require(size_t count) const {
    if (count > rest_.size() / sizeof(T)) {
      Fail(ErrorCode::kInternal, "a message from another rank is cut short");
    }
    return count;
  }

  template <typename T>
  void Take(T* values, size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    if (Require<T>(count) == 0) return;
    std::memcpy(static_cast<void*>(values), rest_.data(), count * sizeof(T));
    rest_.remove_prefix(count * sizeof(T));
  }

  std::string_view rest_;
};

}  // namespace hadal
