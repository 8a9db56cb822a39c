#include "checkpoint/direct_reader.h"

#include <fcntl.h>
#include <liburing.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/huge_pages.h"
#include "base/portable.h"

namespace hadal {
namespace {

constexpr int64_t kDirectAlignment = 4096;
// A disk delivers about this much in the time that a further request takes.
constexpr int64_t kMostSkippedBytes = 16 << 10;

int64_t AlignmentOf(const DirectFile& file) { return file.bypasses_cache() ? kDirectAlignment : 1; }

}  // namespace

DirectFile::DirectFile(std::filesystem::path path, Cache cache) : path_(std::move(path)) {
  if (cache == Cache::kBypass) descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
  bypasses_cache_ = descriptor_ >= 0;
  if (bypasses_cache_) return;
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) {
    Fail(ErrorCode::kUnavailable, "cannot open {}: {}", path_.string(),
         std::generic_category().message(errno));
  }
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
}

DirectFile::~DirectFile() { close(descriptor_); }

Extent::Extent(const DirectFile& file, int64_t offset, int64_t bytes)
    : file_(&file),
      start_(offset - offset % AlignmentOf(file)),
      lead_(offset - start_),
      needed_(bytes > 0 ? lead_ + bytes : 0),
      length_(RoundUp(needed_, AlignmentOf(file))) {}

std::string Extent::cause() const {
  return error_ == 0 ? "the file has been cut short" : std::generic_category().message(error_);
}

bool Extent::Absorb(const Extent& next) {
  if (next.file_ != file_ || !file_->bypasses_cache() || next.start_ < start_ ||
      next.start_ > start_ + length_ + kMostSkippedBytes) {
    return false;
  }
  needed_ = std::max(needed_, next.start_ - start_ + next.needed_);
  length_ = RoundUp(needed_, kDirectAlignment);
  return true;
}

void Extent::ReadRest() {
  while (failed()) {
    const int64_t from = done_ / kDirectAlignment * kDirectAlignment;
    const ssize_t count = pread(file_->descriptor(), blocks_ + from, length_ - from, start_ + from);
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
  reads_.clear();
  read_of_extent_.clear();
  for (const Extent& extent : extents) {
    if (reads_.empty() || !reads_.back().Absorb(extent)) reads_.push_back(extent);
    read_of_extent_.push_back(reads_.size() - 1);
  }
  num_reads_ += std::ssize(reads_);
  PlaceReads();
  if (ring_ != nullptr) ReadTogether();
  for (Extent& read : reads_) read.ReadRest();
  for (size_t i = 0; i < extents.size(); ++i) {
    Extent& extent = extents[i];
    const Extent& read = reads_[read_of_extent_[i]];
    const int64_t skipped = extent.start_ - read.start_;
    extent.blocks_ = read.blocks_ + skipped;
    extent.done_ = std::max<int64_t>(read.done_ - skipped, 0);
    extent.error_ = read.error_;
  }
}

void DirectReader::PlaceReads() {
  int64_t bytes = 0;
  for (const Extent& read : reads_) bytes += RoundUp(read.length_, kDirectAlignment);
  if (bytes > buffer_bytes_) {
    // Each small page would be a transfer of its own, which slows a virtual machine's disk.
    bytes = RoundUp(bytes, int64_t{kHugePageBytes});
    buffer_ = MapHugePages(bytes);
    buffer_bytes_ = bytes;
  }
  std::byte* next = buffer_.get();
  for (Extent& read : reads_) {
    read.blocks_ = next;
    next += RoundUp(read.length_, kDirectAlignment);
  }
}

// A read that fails here is tried again by ReadRest, which notes why. The disk starts on its reads
// before the page cache's are copied.
void DirectReader::ReadTogether() {
  int submitted = 0;
  for (auto read = reads_.begin(); read != reads_.end(); ++read) {
    io_uring_sqe* entry = io_uring_get_sqe(ring_.get());
    io_uring_prep_read(entry, read->file_->descriptor(), read->blocks_, read->length_,
                       read->start_);
    io_uring_sqe_set_data(entry, &*read);
    if (read + 1 == reads_.end() ||
        read[1].file_->bypasses_cache() != read->file_->bypasses_cache())
      submitted += std::max(io_uring_submit(ring_.get()), 0);
  }
  for (int left = submitted; left > 0;) {
    io_uring_cqe* result = nullptr;
    if (io_uring_wait_cqe_nr(ring_.get(), &result, left) != 0) continue;
    static_cast<Extent*>(io_uring_cqe_get_data(result))->done_ = std::max(result->res, 0);
    io_uring_cqe_seen(ring_.get(), result);
    --left;
  }
  if (submitted != std::ssize(reads_)) CloseRing();
}

}  // namespace hadal
