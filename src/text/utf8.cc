#include "text/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "base/error.h"

namespace hadal {
namespace {

struct Utf8Sequence {
  size_t found;   // Leading bytes that could belong to one character; at least 1.
  size_t needed;  // The character's length, or 0 if no character starts with this byte.
};

// The Unicode Standard's table 3-7, which excludes overlong forms and surrogates.
Utf8Sequence FirstSequence(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {1, 1};
  if (lead < 0xC2 || lead > 0xF4) return {1, 0};
  const size_t needed = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  size_t found = 1;
  for (; found < std::min(needed, bytes.size()); ++found) {
    const auto byte = static_cast<uint8_t>(bytes[found]);
    if (byte < low || byte > high) break;
    low = 0x80;
    high = 0xBF;
  }
  return {found, needed};
}

std::vector<int32_t> Decompose(std::string_view text) {
  std::vector<int32_t> code_points;
  code_points.reserve(text.size());
  while (!text.empty()) {
    int32_t code_point = 0;
    const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()),
                                         std::ssize(text), &code_point);
    HADAL_CHECK(length > 0);
    text.remove_prefix(length);
    std::array<int32_t, 8> parts{};
    int unused_boundary = 0;
    const auto count = utf8proc_decompose_char(code_point, parts.data(), parts.size(),
                                               UTF8PROC_DECOMPOSE, &unused_boundary);
    HADAL_CHECK(count >= 0 && count <= std::ssize(parts));
    code_points.insert(code_points.end(), parts.begin(), parts.begin() + count);
  }
  return code_points;
}

// utf8proc's own ordering takes quadratic time on a long run of combining marks.
void OrderCombiningMarks(std::vector<int32_t>& code_points) {
  const auto mark_class = [](int32_t c) { return utf8proc_get_property(c)->combining_class; };
  const auto end = code_points.end();
  for (auto run = code_points.begin(); run != end;) {
    run = std::find_if(run, end, mark_class);
    std::multimap<int, int32_t> by_class;  // Marks of one class keep their order.
    for (auto mark = run; mark != end && mark_class(*mark) != 0; ++mark) {
      by_class.emplace(mark_class(*mark), *mark);
    }
    for (const auto& entry : by_class) *run++ = entry.second;
  }
}

}  // namespace

size_t ValidUtf8Prefix(std::string_view bytes) {
  size_t length = 0;
  while (length < bytes.size()) {
    const Utf8Sequence sequence = FirstSequence(bytes.substr(length));
    if (sequence.found != sequence.needed) break;
    length += sequence.found;
  }
  return length;
}

void DrainUtf8(std::string& bytes, std::string& text) {
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const auto [found, needed] = FirstSequence(rest);
    if (found < needed && found == rest.size()) break;
    text += found == needed ? rest.substr(0, found) : kReplacementCharacter;
    rest.remove_prefix(found);
  }
  bytes.erase(0, bytes.size() - rest.size());
}

void AppendUtf8(char32_t code_point, std::string& text) {
  std::array<uint8_t, 4> bytes{};
  const auto length = utf8proc_encode_char(static_cast<int32_t>(code_point), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), length);
}

char32_t TakeCodePoint(std::string_view& text) {
  utf8proc_int32_t code_point = 0;
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  text.remove_prefix(utf8proc_iterate(bytes, std::ssize(text), &code_point));
  return code_point;
}

std::string ToNfc(std::string_view text) {
  if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0x80; })) return std::string(text);
  std::vector<int32_t> code_points = Decompose(text);
  OrderCombiningMarks(code_points);
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  code_points.resize(
      utf8proc_normalize_utf32(code_points.data(), std::ssize(code_points), options));
  std::string composed;
  composed.reserve(text.size());
  for (const int32_t code_point : code_points) AppendUtf8(code_point, composed);
  return composed;
}

}  // namespace hadal
