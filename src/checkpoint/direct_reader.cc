#include "checkpoint/direct_reader.h"

#include <fcntl.h>
#include <liburing.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/portable.h"

namespace hadal {

DirectFile::DirectFile(std::filesystem::path path, Cache cache) : path_(std::move(path)) {
  if (cache == Cache::kBypass) descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
  if (descriptor_ >= 0) return;
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  alignment_ = 1;
  if (descriptor_ < 0) {
    Fail(ErrorCode::kUnavailable, "cannot open {}: {}", path_.string(),
         std::generic_category().message(errno));
  }
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
}

DirectFile::~DirectFile() { close(descriptor_); }

Extent::Extent(const DirectFile& file, int64_t offset, int64_t bytes)
    : descriptor_(file.descriptor()),
      start_(offset - offset % file.alignment()),
      lead_(offset - start_),
      needed_(bytes > 0 ? lead_ + bytes : 0),
      length_(RoundUp(needed_, file.alignment())) {}

std::string Extent::cause() const {
  return error_ == 0 ? "the file has been cut short" : std::generic_category().message(error_);
}

void Extent::ReadRest() {
  while (failed()) {
    const int64_t from = done_ / kDirectAlignment * kDirectAlignment;
    const ssize_t count = pread(descriptor_, blocks_ + from, length_ - from, start_ + from);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) error_ = errno;
    if (from + count <= done_) return;
    done_ = from + count;
  }
}

DirectReader::DirectReader(int most_extents) : ring_(std::make_unique<io_uring>()) {
  if (io_uring_queue_init(most_extents, ring_.get(), 0) != 0) ring_.reset();
}

DirectReader::~DirectReader() { CloseRing(); }

void DirectReader::CloseRing() {
  if (ring_ != nullptr) io_uring_queue_exit(ring_.get());
  ring_.reset();
}

void DirectReader::Read(std::span<Extent> extents) {
  size_t blocks = 0;
  for (const Extent& extent : extents) blocks += CeilDiv(extent.length_, kDirectAlignment);
  buffer_.resize(std::max(buffer_.size(), blocks));
  Block* next = buffer_.data();
  for (Extent& extent : extents) {
    extent.blocks_ = reinterpret_cast<std::byte*>(next);
    next += CeilDiv(extent.length_, kDirectAlignment);
  }
  if (ring_ != nullptr) ReadTogether(extents);
  for (Extent& extent : extents) extent.ReadRest();
}

// A read that fails here is tried again by ReadRest, which notes why.
void DirectReader::ReadTogether(std::span<Extent> extents) {
  for (Extent& extent : extents) {
    io_uring_sqe* entry = io_uring_get_sqe(ring_.get());
    io_uring_prep_read(entry, extent.descriptor_, extent.blocks_, extent.length_, extent.start_);
    io_uring_sqe_set_data(entry, &extent);
  }
  const int submitted = io_uring_submit(ring_.get());
  for (int left = submitted; left > 0;) {
    io_uring_cqe* result = nullptr;
    if (io_uring_wait_cqe_nr(ring_.get(), &result, left) != 0) continue;
    static_cast<Extent*>(io_uring_cqe_get_data(result))->done_ = std::max(result->res, 0);
    io_uring_cqe_seen(ring_.get(), result);
    --left;
  }
  if (submitted != std::ssize(extents)) CloseRing();
}

}  // namespace hadal
