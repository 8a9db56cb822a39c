#include "fuzz/input.h"

#include <algorithm>
#include <cstdint>

#include "base/file.h"
#include "base/testing/temp_folder.h"

namespace hadal {

std::string_view FuzzInput::Part() {
  const std::string_view part = rest_.substr(0, rest_.find(kPartSeparator));
  rest_.remove_prefix(std::min(part.size() + 1, rest_.size()));
  return part;
}

int FuzzInput::Choose(int count) {
  if (rest_.empty()) return 0;
  const auto value = static_cast<uint8_t>(rest_.front() - '0');
  rest_.remove_prefix(1);
  return value % count;
}

const std::filesystem::path& PlaceFiles(std::initializer_list<FuzzFile> files) {
  static const TempFolder folder;
  for (const auto& [name, contents] : files) {
    std::filesystem::remove(folder.path() / name);
    if (!contents.empty()) File(folder.path() / name, File::Mode::kAppend).Append(contents);
  }
  return folder.path();
}

}  // namespace hadal
