// What the names of GGUF files say. Folders and Hub repositories follow the same rules.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hadal {

// By its extension, in any letter case.
bool IsGgufName(std::string_view name);

// STEM-00002-of-00003.gguf
struct GgufPartName {
  std::string stem;
  int number = 0;  // From 1.
  int count = 0;
  std::string extension;

  static std::optional<GgufPartName> Parse(std::string_view name);
  std::string Of(int other_number) const;
};

// The name itself, unless it is that of a later part.
std::string FirstPartOf(const std::string& name);

// The models among these paths, sorted, each as its first part. Drafters, vision towers, Engram
// tables and importance matrices are left out.
std::vector<std::string> ListGgufModels(const std::vector<std::string>& files);

// The model among `files`, the listing of `repository`, that `tag` names: by the whole name of a
// file, or else as the first with that word in its path. An empty tag prefers Q4_K_M, then Q8_0.
// Throws kNotFound, with the models that there are.
std::string ChooseGgufModel(std::string_view repository, const std::vector<std::string>& files,
                            std::string_view tag);

// Sorts the names of files that might go with `model`, the likeliest first: by the words that they
// share with it, DSpark before MTP, and then by the nearest number of bits.
void SortByKinship(std::string_view model, std::vector<std::string>& names);

}  // namespace hadal
