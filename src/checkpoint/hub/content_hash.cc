#include "checkpoint/hub/content_hash.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <memory>
#include <string>

#include "base/error.h"

namespace hadal {
namespace {

constexpr size_t kSha1Digits = 40;
constexpr size_t kSha256Digits = 64;
constexpr int64_t kHashPieceBytes = 1 << 20;

// Of `prefix` followed by the file.
std::string HexDigest(const EVP_MD* algorithm, std::string_view prefix, const File& file,
                      const std::function<void(int64_t)>& on_read) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> state(EVP_MD_CTX_new(),
                                                                      EVP_MD_CTX_free);
  if (state == nullptr || EVP_DigestInit_ex(state.get(), algorithm, nullptr) != 1) {
    Fail(ErrorCode::kUnsupported, "this system's OpenSSL cannot compute the hashes of downloads");
  }
  EVP_DigestUpdate(state.get(), prefix.data(), prefix.size());
  for (int64_t offset = 0;; offset += kHashPieceBytes) {
    const std::string piece = file.Read(offset, kHashPieceBytes);
    if (piece.empty()) break;
    EVP_DigestUpdate(state.get(), piece.data(), piece.size());
    if (on_read) on_read(std::ssize(piece));
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned int size = 0;
  EVP_DigestFinal_ex(state.get(), digest.data(), &size);
  return fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + size, ""));
}

}  // namespace

bool IsContentHash(std::string_view text) {
  return (text.size() == kSha1Digits || text.size() == kSha256Digits) &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool HasContentHash(const File& file, std::string_view hash,
                    const std::function<void(int64_t)>& on_read) {
  if (hash.size() == kSha256Digits) return HexDigest(EVP_sha256(), "", file, on_read) == hash;
  const std::string git_prefix = fmt::format("blob {}", file.Size()) + '\0';
  // A mirror that does not keep its files in Git has no reason to add the prefix.
  return HexDigest(EVP_sha1(), git_prefix, file, on_read) == hash ||
         HexDigest(EVP_sha1(), "", file, {}) == hash;
}

}  // namespace hadal
