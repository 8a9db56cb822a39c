// Tells markup that an answer only quotes from markup that it means.
#pragma once

#include <string_view>

namespace hadal {

// Follows whether the content so far ends inside Markdown code or just after a quotation mark.
class QuoteTracker {
 public:
  void Read(std::string_view text) {
    for (const char c : text) {
      in_code_ ^= c == '`' && last_ != '`';
      last_ = c;
    }
  }

  bool in_code() const { return in_code_; }
  bool quoted() const { return in_code_ || last_ == '"' || last_ == '\''; }

 private:
  bool in_code_ = false;
  char last_ = 0;
};

}  // namespace hadal
