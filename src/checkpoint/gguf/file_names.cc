#include "checkpoint/gguf/file_names.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <set>
#include <span>
#include <tuple>

#include "base/ascii.h"
#include "base/error.h"

namespace hadal {
namespace {

constexpr std::string_view kGgufExtension = ".gguf";

std::string_view LeafOf(std::string_view path) { return path.substr(path.rfind('/') + 1); }

bool HasPart(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::optional<int> NumberIn(std::string_view digits) {
  int number = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
  if (error != std::errc() || end != digits.end() || number < 1) return std::nullopt;
  return number;
}

// Of a file's own name, in lower case.
std::vector<std::string> WordsOf(std::string_view path) {
  std::vector<std::string> words(1);
  for (const char letter : AsciiLower(LeafOf(path))) {
    if (letter == '-' || letter == '.') {
      words.emplace_back();
    } else {
      words.back() += letter;
    }
  }
  return words;
}

// Of a word such as q4_k_m, iq2xxs or bf16; 0 for another.
int BitsOfWord(std::string_view word) {
  for (const std::string_view prefix : {"q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"}) {
    int bits = 0;
    if (word.starts_with(prefix)) std::from_chars(word.begin() + prefix.size(), word.end(), bits);
    if (bits > 0) return bits;
  }
  return 0;
}

int BitsOfName(std::string_view path) {
  for (const std::string& word : WordsOf(path)) {
    if (const int bits = BitsOfWord(word); bits > 0) return bits;
  }
  return 0;
}

// Letter case tells a drafter's prefix from a model that is called DSpark.
bool IsModelName(std::string_view path) {
  const std::string_view leaf = LeafOf(path);
  const std::string lower = AsciiLower(leaf);
  if (!IsGgufName(leaf) || leaf.starts_with('.')) return false;
  for (const std::string_view mark : {"mtp-", "dspark-", "dflash-", "-MTP-"}) {
    if (HasPart(leaf, mark)) return false;
  }
  const std::string folders = AsciiLower(fmt::format("/{}", path));
  for (const std::string_view own_folder : {"/mtp/", "/dspark/", "/dflash/", "/engram/"}) {
    if (HasPart(folders, own_folder)) return false;
  }
  // A model that was made with an importance matrix may say so, after its type.
  return !HasPart(lower, "mmproj") && !HasPart(lower, "engram") &&
         (!HasPart(lower, "imatrix") || BitsOfName(leaf) > 0);
}

// Both are in lower case.
bool HasTag(std::string_view path, std::string_view tag) {
  const auto is_one_of = [&](size_t at, std::string_view letters) {
    return at < path.size() && letters.find(path[at]) != std::string_view::npos;
  };
  for (size_t at = path.find(tag); at != std::string_view::npos; at = path.find(tag, at + 1)) {
    if ((at == 0 || is_one_of(at - 1, "-./")) && is_one_of(at + tag.size(), "-./")) return true;
  }
  return false;
}

std::optional<std::string> FindByTag(const std::vector<std::string>& models, std::string_view tag) {
  const std::string lower = AsciiLower(tag);
  for (const std::string& model : models) {
    if (HasTag(AsciiLower(model), lower)) return model;
  }
  return std::nullopt;
}

}  // namespace

bool IsGgufName(std::string_view name) { return AsciiLower(name).ends_with(kGgufExtension); }

std::optional<GgufPartName> GgufPartName::Parse(std::string_view name) {
  constexpr size_t kSuffixBytes = std::string_view("-00001-of-00002.gguf").size();
  if (!IsGgufName(name) || name.size() < kSuffixBytes) return std::nullopt;
  const std::string_view suffix = name.substr(name.size() - kSuffixBytes);
  const std::optional<int> number = NumberIn(suffix.substr(1, 5));
  const std::optional<int> count = NumberIn(suffix.substr(10, 5));
  if (suffix[0] != '-' || suffix.substr(6, 4) != "-of-" || !number || !count) return std::nullopt;
  return GgufPartName{std::string(name.substr(0, name.size() - kSuffixBytes)), *number, *count,
                      std::string(suffix.substr(15))};
}

std::string GgufPartName::Of(int other_number) const {
  return fmt::format("{}-{:05}-of-{:05}{}", stem, other_number, count, extension);
}

std::string FirstPartOf(const std::string& name) {
  const std::optional<GgufPartName> part = GgufPartName::Parse(name);
  return part ? part->Of(1) : name;
}

std::vector<std::string> ListGgufModels(const std::vector<std::string>& files) {
  std::set<std::string> models;
  for (const std::string& file : files) {
    if (IsModelName(file)) models.insert(FirstPartOf(file));
  }
  return {models.begin(), models.end()};
}

std::string ChooseGgufModel(std::string_view repository, const std::vector<std::string>& files,
                            std::string_view tag) {
  const std::string lower = AsciiLower(tag);
  for (const std::string& file : files) {
    const std::string name = "/" + AsciiLower(file);
    if (!tag.empty() && IsGgufName(file) &&
        (name.ends_with("/" + lower) || name.ends_with(fmt::format("/{}.gguf", lower)))) {
      return FirstPartOf(file);
    }
  }
  const std::vector<std::string> models = ListGgufModels(files);
  if (models.empty()) Fail(ErrorCode::kNotFound, "{}: has no model in GGUF format", repository);
  if (tag.empty()) {
    return FindByTag(models, "Q4_K_M").value_or(FindByTag(models, "Q8_0").value_or(models.front()));
  }
  if (const auto model = FindByTag(models, tag)) return *model;
  constexpr size_t kMostListed = 40;
  Fail(ErrorCode::kNotFound, "{}: no GGUF file has the tag {:.200}; it has {}{}", repository, tag,
       fmt::join(std::span(models).first(std::min(models.size(), kMostListed)), ", "),
       models.size() > kMostListed ? " and more" : "");
}

void SortByKinship(std::string_view model, std::vector<std::string>& names) {
  const std::vector<std::string> words = WordsOf(model);
  const int bits = BitsOfName(model);
  std::ranges::sort(names, {}, [&](const std::string& name) {
    const std::vector<std::string> own = WordsOf(name);
    const auto shared = std::ranges::count_if(words, [&](const std::string& word) {
      return BitsOfWord(word) == 0 && std::ranges::count(own, word) > 0;
    });
    return std::tuple(-shared, std::ranges::count(own, "dspark") == 0,
                      std::abs(BitsOfName(name) - bits), name);
  });
}

}  // namespace hadal
