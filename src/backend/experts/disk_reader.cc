#include "backend/experts/disk_reader.h"

#include <fcntl.h>
#include <liburing.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/error.h"

namespace hadal::experts {
namespace {

constexpr int64_t kDirectAlignment = 4096;
constexpr int64_t kJobBytes = 1 << 20;  // So that one expert keeps a disk's queue full.

// The blocks of a file that hold some bytes.
struct Extent {
  Extent(int file, int64_t offset, int64_t bytes)
      : descriptor(file),
        start(offset / kDirectAlignment * kDirectAlignment),
        lead(offset - start),
        needed(bytes > 0 ? lead + bytes : 0) {}

  int64_t length() const { return RoundUp(needed, kDirectAlignment); }

  int descriptor;
  int64_t start, lead, needed;
  std::byte* data = nullptr;
  int64_t done = 0;
};

}  // namespace

struct DiskReader::OpenFile {
  explicit OpenFile(const std::filesystem::path& name)
      : path(name), descriptor(open(name.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT)) {
    if (descriptor < 0 && errno == EINVAL) descriptor = open(name.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
      Fail(ErrorCode::kUnavailable, "cannot open {}: {}", name.string(),
           std::generic_category().message(errno));
    }
  }
  ~OpenFile() { close(descriptor); }

  std::filesystem::path path;
  int descriptor;
};

struct DiskReader::Request {
  Done done;
  std::atomic<int> unfinished = 0;
  std::once_flag failed;
  std::optional<std::string> failure;
};

// One thread's buffer, and its ring unless the system forbids those.
class DiskReader::Worker {
 public:
  Worker() : has_ring_(io_uring_queue_init(4, &ring_, 0) == 0) {}
  ~Worker() {
    if (has_ring_) io_uring_queue_exit(&ring_);
  }

  // The result lasts until the next call.
  StoredMatrix Read(std::span<const std::unique_ptr<OpenFile>> files, const FileMatrix& source) {
    StoredMatrix rows = source.matrix;
    std::array extents = {
        Extent(files[source.values_file]->descriptor, source.values_offset, rows.ValueExtent()),
        Extent(files[source.scales_file]->descriptor, source.scales_offset, rows.ScaleExtent())};
    const size_t blocks = (extents[0].length() + extents[1].length()) / kDirectAlignment;
    buffer_.resize(std::max(buffer_.size(), blocks));
    extents[0].data = buffer_.front().bytes.data();
    extents[1].data = extents[0].data + extents[0].length();
    if (has_ring_) ReadTogether(extents);
    for (Extent& extent : extents) ReadRest(extent);
    rows.values = extents[0].data + extents[0].lead;
    rows.scales = extents[1].data + extents[1].lead;
    return rows;
  }

 private:
  struct alignas(kDirectAlignment) Block {
    std::array<std::byte, kDirectAlignment> bytes;
  };

  // A read that fails here is tried again by ReadRest, which says why.
  void ReadTogether(std::span<Extent> extents) {
    for (Extent& extent : extents) {
      io_uring_sqe* entry = io_uring_get_sqe(&ring_);
      io_uring_prep_read(entry, extent.descriptor, extent.data, extent.length(), extent.start);
      io_uring_sqe_set_data(entry, &extent);
    }
    const int submitted = io_uring_submit(&ring_);
    for (int left = submitted; left > 0;) {
      io_uring_cqe* result = nullptr;
      if (io_uring_wait_cqe(&ring_, &result) != 0) continue;
      static_cast<Extent*>(io_uring_cqe_get_data(result))->done = std::max(result->res, 0);
      io_uring_cqe_seen(&ring_, result);
      --left;
    }
    if (submitted == std::ssize(extents)) return;
    io_uring_queue_exit(&ring_);
    has_ring_ = false;
  }

  static void ReadRest(Extent& extent) {
    while (extent.done < extent.needed) {
      const int64_t from = extent.done / kDirectAlignment * kDirectAlignment;
      const ssize_t count =
          pread(extent.descriptor, extent.data + from, extent.length() - from, extent.start + from);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0 || from + count <= extent.done) {
        Fail(ErrorCode::kUnavailable, "{}",
             count < 0 ? std::generic_category().message(errno) : "the file has become shorter");
      }
      extent.done = from + count;
    }
  }

  io_uring ring_{};
  bool has_ring_;
  std::vector<Block> buffer_;
};

DiskReader::DiskReader(std::span<const std::filesystem::path> paths, PackRows pack, int num_threads)
    : pack_(pack) {
  for (const std::filesystem::path& path : paths)
    files_.push_back(std::make_unique<OpenFile>(path));
  for (int thread = 0; thread < num_threads; ++thread) {
    threads_.emplace_back([this] {
      Worker worker;
      while (const std::optional<Job> job = NextJob()) {
        Request& request = *job->request;
        const OpenFile& file = *files_[job->source.values_file];
        try {
          pack_(job->target, job->first_row, worker.Read(files_, job->source));
        } catch (const std::exception& error) {
          std::call_once(request.failed, [&] {
            request.failure = fmt::format("cannot read an expert from {}: {}",
                                          file.path.filename().string(), error.what());
          });
        }
        if (--request.unfinished == 0) request.done(request.failure);
      }
    });
  }
}

DiskReader::~DiskReader() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
}

void DiskReader::Read(const std::array<FileMatrix, 3>& source, const Ffn& target, bool urgent,
                      Done done) {
  const auto request = std::make_shared<Request>();
  request->done = std::move(done);
  {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < source.size(); ++i) {
      const StoredMatrix& whole = source[i].matrix;
      const int64_t step =
          RoundUp(CeilDiv(kJobBytes, whole.row_stride_bytes), int64_t{kFp8BlockSize});
      for (int64_t row = 0; row < whole.rows; row += step, ++request->unfinished) {
        FileMatrix part = source[i];
        part.matrix.rows = std::min(step, whole.rows - row);
        part.values_offset += row * whole.row_stride_bytes;
        part.scales_offset += whole.ScaleOffset(row);
        (urgent ? urgent_ : later_)
            .push_back({request, part, target.*kFfnMembers[i], static_cast<int>(row)});
      }
    }
  }
  wake_.notify_all();
}

std::optional<DiskReader::Job> DiskReader::NextJob() {
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [this] { return stopping_ || !urgent_.empty() || !later_.empty(); });
  if (stopping_) return std::nullopt;
  std::deque<Job>& jobs = urgent_.empty() ? later_ : urgent_;
  Job job = std::move(jobs.front());
  jobs.pop_front();
  return job;
}

}  // namespace hadal::experts
