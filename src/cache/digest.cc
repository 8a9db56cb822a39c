#include "cache/digest.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include "base/error.h"

namespace hadal {

Hasher::Hasher() : state_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  if (state_ == nullptr || EVP_DigestInit_ex(state_.get(), EVP_sha256(), nullptr) != 1) {
    Fail(ErrorCode::kUnsupported, "this system's OpenSSL cannot compute SHA-256");
  }
}

Hasher& Hasher::AddBytes(std::span<const std::byte> bytes) {
  HADAL_CHECK(EVP_DigestUpdate(state_.get(), bytes.data(), bytes.size()) == 1);
  return *this;
}

Digest Hasher::Finish() {
  Digest digest{};
  HADAL_CHECK(EVP_DigestFinal_ex(state_.get(), digest.data(), nullptr) == 1);
  return digest;
}

std::string ToHex(const Digest& digest) { return fmt::format("{:02x}", fmt::join(digest, "")); }

bool IsHexDigest(std::string_view text) {
  return text.size() == 2 * sizeof(Digest) &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace hadal
