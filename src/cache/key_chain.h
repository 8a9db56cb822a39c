// The names under which a sequence's pages are known outside the process. Each key covers the one
// before it, and so all that its page depends on. docs/disk-cache.md fixes how they are made.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "base/image.h"
#include "cache/digest.h"

namespace hadal {

class KeyChain {
 public:
  // `model` stands for the weights and the cache's formats, and `lookahead` is as in
  // PageCacheOptions.
  KeyChain(const Digest& model, int lookahead, std::string_view salt,
           std::span<const ImageSpan> images);

  // The sequence's next tokens.
  void Append(std::span<const int32_t> tokens);
  // One for each page whose tokens have all come.
  const std::vector<Digest>& keys() const { return keys_; }

 private:
  Digest root_;
  int lookahead_;
  std::vector<std::pair<int, ImageDigest>> images_;  // By their first position.
  std::vector<int32_t> rest_;                        // The tokens after the pages that have keys.
  std::vector<Digest> keys_;
};

}  // namespace hadal
