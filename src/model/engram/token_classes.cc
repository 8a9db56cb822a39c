#include "model/engram/token_classes.h"

#include <utf8proc.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "base/error.h"
#include "base/json.h"

namespace hadal {
namespace {

// Nothing unless `text` is UTF-8.
std::optional<std::u32string> CodePoints(std::string_view text, int options = 0) {
  const auto decompose = [&](std::vector<int32_t>& out) {
    return utf8proc_decompose(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text),
                              out.data(), std::ssize(out), static_cast<utf8proc_option_t>(options));
  };
  std::vector<int32_t> points(text.size() + 1);
  const auto count = decompose(points);
  if (count < 0) return std::nullopt;
  if (count > std::ssize(points)) {
    points.resize(count);
    decompose(points);
  }
  return std::u32string(points.begin(), points.begin() + count);
}

// The bytes that an entry of a byte-level vocabulary stands for. One with other letters, such as an
// added token, stands for itself.
std::string BytesOfEntry(const std::string& entry) {
  static const std::unordered_map<char32_t, char> kAlphabet = [] {
    std::unordered_map<char32_t, char> alphabet;
    for (char32_t byte = 0, next_stand_in = 256; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
      alphabet[printable ? byte : next_stand_in++] = static_cast<char>(byte);
    }
    return alphabet;
  }();
  std::string bytes;
  const std::u32string letters = CodePoints(entry).value();
  for (const char32_t letter : letters) {
    const auto found = kAlphabet.find(letter);
    if (found == kAlphabet.end()) return entry;
    bytes += found->second;
  }
  return bytes;
}

// Without accents and capitals, and with one space for each run of blanks.
std::u32string FoldedText(std::string_view text) {
  constexpr std::u32string_view kBlanks = U" \t\r\n";
  // Unicode's other white space has been decomposed to plain spaces.
  constexpr std::u32string_view kTrimmed = U" \v\f\x85\u1680\u2028\u2029";
  std::u32string folded;
  const std::u32string letters =
      CodePoints(text, UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT | UTF8PROC_STRIPMARK).value();
  for (const char32_t letter : letters) {
    if (kBlanks.find(letter) == std::u32string_view::npos) {
      folded += static_cast<char32_t>(utf8proc_tolower(static_cast<int32_t>(letter)));
    } else if (!folded.ends_with(U' ')) {
      folded += U' ';
    }
  }
  if (folded == U" ") return folded;
  folded.erase(folded.find_last_not_of(kTrimmed) + 1);
  folded.erase(0, folded.find_first_not_of(kTrimmed));
  // DeepSeek's code hides a lone space behind this private character while it trims.
  std::ranges::replace(folded, U'\ue000', U' ');
  return folded;
}

std::u32string ClassKey(const std::string& entry) {
  const std::string bytes = BytesOfEntry(entry);
  const std::optional<std::u32string> text = CodePoints(bytes);
  if (!text || text->find(U'\ufffd') != std::u32string::npos) return CodePoints(entry).value();
  std::u32string folded = FoldedText(bytes);
  return folded.empty() ? *text : folded;
}

// By id, up to the largest that has an entry.
std::vector<std::string> ReadVocabularyEntries(const std::filesystem::path& path, int vocab_size) {
  std::vector<std::string> entries;
  const auto add = [&](const nlohmann::json& id, const std::string& entry) {
    const auto index = id.get<int64_t>();
    if (index < 0 || index >= vocab_size) return;
    if (index >= std::ssize(entries)) entries.resize(index + 1);
    entries[index] = entry;
  };
  nlohmann::json file = ReadJsonFile(path);
  try {
    for (const auto& [entry, id] : file.at("model").at("vocab").items()) add(id, entry);
    for (const nlohmann::json& token : file["added_tokens"]) {
      add(token.at("id"), token.at("content").get<std::string>());
    }
  } catch (const nlohmann::json::exception& error) {
    Fail(ErrorCode::kInvalidArgument, "{}: {:.200}", path.string(), error.what());
  }
  return entries;
}

}  // namespace

std::vector<int32_t> ReadTokenClasses(const std::filesystem::path& tokenizer, int vocab_size,
                                      int num_classes) {
  std::unordered_map<std::u32string, int32_t> numbers;
  std::vector<int32_t> classes;
  for (const std::string& entry : ReadVocabularyEntries(tokenizer, vocab_size)) {
    classes.push_back(numbers.try_emplace(ClassKey(entry), numbers.size()).first->second);
  }
  if (std::ssize(numbers) != num_classes) {
    Fail(ErrorCode::kInvalidArgument,
         "{}: has {} classes of tokens, but engram_compressed_vocab_size is {}; is it this "
         "model's own tokenizer?",
         tokenizer.string(), numbers.size(), num_classes);
  }
  classes.resize(vocab_size);  // Ids that only pad the vocabulary.
  return classes;
}

}  // namespace hadal
