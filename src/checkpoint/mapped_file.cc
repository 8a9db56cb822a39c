#include "checkpoint/mapped_file.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "base/file.h"

namespace hadal {

MappedFile::MappedFile(const std::filesystem::path& path) : path_(path) {
  const File file(path, File::Mode::kRead);
  size_bytes_ = file.Size();
  if (size_bytes_ == 0) return;
  void* start = mmap(nullptr, size_bytes_, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (start == MAP_FAILED) {
    Fail(ErrorCode::kUnavailable, "{}: cannot map it: {}", path.string(),
         std::generic_category().message(errno));
  }
  mapping_ = {start, [size = size_bytes_](void* mapped) { munmap(mapped, size); }};
}

std::optional<int64_t> MappedFile::OffsetOf(const std::byte* address) const {
  const auto offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(mapping_.get());
  return offset < static_cast<uintptr_t>(size_bytes_) ? std::optional<int64_t>(offset)
                                                      : std::nullopt;
}

void MappedFile::Release(std::span<const std::byte> bytes) const {
  const std::optional<int64_t> offset = OffsetOf(bytes.data());
  if (!offset) return;
  // A fault also maps the cached pages around it, those of tensors released earlier included, so
  // whole aligned runs go. A neighbour that is still needed faults its pages in again.
  constexpr int64_t kFaultAroundBytes = 64 << 10;
  const int64_t first = *offset;
  const int64_t begin = std::max<int64_t>(0, (first / kFaultAroundBytes - 1) * kFaultAroundBytes);
  const int64_t end = std::min(size_bytes_, first + std::ssize(bytes) + kFaultAroundBytes);
  madvise(static_cast<std::byte*>(mapping_.get()) + begin, end - begin, MADV_DONTNEED);
}

}  // namespace hadal
