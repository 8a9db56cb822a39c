// UTF-8 for text that may be broken, or cut in the middle of a character.
#pragma once

#include <string>
#include <string_view>

namespace hadal {

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

// The length of the longest prefix that consists of whole, valid characters.
size_t ValidUtf8Prefix(std::string_view bytes);

// Moves `bytes` to the end of `text`, with U+FFFD for each broken sequence. Leaves in `bytes` only
// a final sequence that more bytes could still complete.
void DrainUtf8(std::string& bytes, std::string& text);

// `code_point` is a Unicode scalar value.
void AppendUtf8(char32_t code_point, std::string& text);

// Removes and returns the first character of `text`, which is valid and not empty.
char32_t TakeCodePoint(std::string_view& text);

// Unicode's normalization form C of valid UTF-8.
std::string ToNfc(std::string_view text);

}  // namespace hadal
