// SHA-256.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace hadal {

using Digest = std::array<uint8_t, 32>;

class Hasher {
 public:
  Hasher();

  // The bytes of contiguous values.
  template <typename Range>
  Hasher& Add(const Range& values) {
    return AddBytes(std::as_bytes(std::span(values)));
  }
  Digest Finish();

 private:
  Hasher& AddBytes(std::span<const std::byte> bytes);

  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> state_;
};

// In lower case.
std::string ToHex(const Digest& digest);
bool IsHexDigest(std::string_view text);

}  // namespace hadal
