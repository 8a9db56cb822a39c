#include "text/detokenizer.h"

#include "text/utf8.h"

namespace hadal {

std::string Detokenizer::Push(int32_t token) {
  std::string text;
  if (special_ == SpecialTokens::kSkip && tokenizer_->IsSpecial(token)) return text;
  held_ += tokenizer_->TokenBytes(token);
  DrainUtf8(held_, text);
  return text;
}

std::string Detokenizer::Flush() {
  if (held_.empty()) return {};
  held_.clear();
  return std::string(kReplacementCharacter);
}

}  // namespace hadal
