// A file of stored matrices that no checkpoint has, for random weights and for checks. It has no
// name, so it goes with the process.
#pragma once

#include <filesystem>
#include <optional>

#include "backend/expert_store.h"
#include "base/file.h"

namespace hadal::experts {

class ExpertFile {
 public:
  // Throws Error if the folder cannot be made or written.
  explicit ExpertFile(const std::filesystem::path& folder);

  // The result is in file 0.
  FileMatrix Append(const StoredMatrix& matrix);
  // Opens it for as long as this object lives. What was appended is on the disk, and not cached.
  std::filesystem::path Finish();

 private:
  std::optional<File> file_;
};

}  // namespace hadal::experts
