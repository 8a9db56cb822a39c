#include "cache/key_chain.h"

#include <algorithm>

#include "backend/batch.h"

namespace hadal {

KeyChain::KeyChain(const Digest& model, int lookahead, std::string_view salt,
                   std::span<const ImageSpan> images)
    : root_(Hasher().Add(model).Add(salt).Finish()), lookahead_(lookahead) {
  for (const auto& [first, image] : images) images_.emplace_back(first, image->digest);
}

void KeyChain::Append(std::span<const int32_t> tokens) {
  // The negative ids of an image's positions differ from one process to the next.
  for (const int32_t token : tokens) rest_.push_back(std::max(token, -1));
  std::span<const int32_t> rest = rest_;
  const int count = kPageTokens + lookahead_;
  for (; std::ssize(rest) >= count; rest = rest.subspan(kPageTokens)) {
    Hasher hasher;
    hasher.Add(keys_.empty() ? root_ : keys_.back()).Add(rest.first(count));
    const int first = static_cast<int>(keys_.size()) * kPageTokens;
    auto image = std::ranges::lower_bound(images_, first, {}, &std::pair<int, ImageDigest>::first);
    for (; image != images_.end() && image->first < first + count; ++image) {
      hasher.Add(image->second);
    }
    keys_.push_back(hasher.Finish());
  }
  rest_ = std::vector(rest.begin(), rest.end());
}

}  // namespace hadal
