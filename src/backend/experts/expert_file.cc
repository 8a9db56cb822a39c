#include "backend/experts/expert_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

namespace hadal::experts {

ExpertFile::ExpertFile(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / ("experts" + UniqueSuffix());
  file_.emplace(path, File::Mode::kAppend);
  std::filesystem::remove(path);
}

FileMatrix ExpertFile::Append(const StoredMatrix& matrix) {
  FileMatrix placed = {.matrix = matrix, .values_offset = file_->Size()};
  placed.scales_offset = placed.values_offset + matrix.ValueExtent();
  placed.matrix.values = placed.matrix.scales = nullptr;
  file_->Append(
      {reinterpret_cast<const char*>(matrix.values), static_cast<size_t>(matrix.ValueExtent())});
  file_->Append(
      {reinterpret_cast<const char*>(matrix.scales), static_cast<size_t>(matrix.ScaleExtent())});
  return placed;
}

std::filesystem::path ExpertFile::Finish() {
  fdatasync(file_->descriptor());
  posix_fadvise(file_->descriptor(), 0, 0, POSIX_FADV_DONTNEED);
  return fmt::format("/proc/self/fd/{}", file_->descriptor());
}

}  // namespace hadal::experts
