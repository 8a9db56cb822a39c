// What the fuzz targets share. An input is several parts, such as the files of a folder, with a
// form feed between each two. A target passes if it returns or throws Error.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace hadal {

inline constexpr char kPartSeparator = '\f';

class FuzzInput {
 public:
  explicit FuzzInput(std::string_view bytes) : rest_(bytes) {}

  // Empty once the input is used up.
  std::string_view Part();
  std::string_view Rest() { return std::exchange(rest_, {}); }
  // Turns the next byte into a number below `count`. '0' gives 0, so that seeds are readable.
  int Choose(int count);

 private:
  std::string_view rest_;
};

// Each target defines this.
void Fuzz(FuzzInput input);

struct FuzzFile {
  std::string_view name;
  std::string_view contents;  // If empty, the file is absent.
};

// Writes the files into the one temporary folder of the process, and returns that folder.
const std::filesystem::path& PlaceFiles(std::initializer_list<FuzzFile> files);

// Runs `action`, which may refuse its input but must not blame Hadal.
template <typename Action>
void AllowRefusal(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    HADAL_CHECK(error.code() != ErrorCode::kInternal, "{}", error.what());
  }
}

}  // namespace hadal
