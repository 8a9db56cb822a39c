// Cuts text into the pieces that BPE merges separately. Any thread may use a Splitter.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace hadal {

class Splitter {
 public:
  using PieceSink = std::function<void(std::string_view)>;

  // Throws if a pattern does not compile.
  explicit Splitter(std::span<const std::string> patterns);
  ~Splitter();

  // Each pattern cuts every piece of the one before into its matches and the gaps between them.
  // `text` is valid UTF-8. The pieces are not empty, arrive in order and add up to `text`.
  void Split(std::string_view text, const PieceSink& sink) const;

 private:
  struct Patterns;
  std::unique_ptr<Patterns> patterns_;
};

}  // namespace hadal
