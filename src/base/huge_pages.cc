#include "base/huge_pages.h"

#include <sys/mman.h>

#include "base/error.h"

namespace hadal {

std::shared_ptr<std::byte> MapHugePages(size_t bytes) {
  size_t length = bytes + kHugePageBytes;
  void* region = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (region == MAP_FAILED) {
    Fail(ErrorCode::kOutOfMemory, "cannot allocate {} MiB of host memory", bytes >> 20);
  }
  madvise(region, length, MADV_HUGEPAGE);
  madvise(region, length, MADV_DONTDUMP);
  const std::shared_ptr<void> owner(region, [length](void* start) { munmap(start, length); });
  return {owner, static_cast<std::byte*>(std::align(kHugePageBytes, bytes, region, length))};
}

}  // namespace hadal
