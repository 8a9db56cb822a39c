#include "backend/experts/disk_reader.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "base/error.h"

namespace hadal::experts {
namespace {

constexpr int64_t kJobBytes = 1 << 20;  // So that one expert keeps a disk's queue full.

}  // namespace

struct DiskReader::Request {
  Done done;
  std::atomic<int> unfinished = 0;
  std::once_flag failed;
  std::optional<std::string> failure;
};

// The result lasts until the reader's next call.
StoredMatrix DiskReader::ReadRows(DirectReader& reader, const FileMatrix& source) const {
  StoredMatrix rows = source.matrix;
  std::array extents = {
      Extent(*files_[source.values_file], source.values_offset, rows.ValueExtent()),
      Extent(*files_[source.scales_file], source.scales_offset, rows.ScaleExtent())};
  reader.Read(extents);
  for (const Extent& extent : extents) {
    if (extent.failed()) Fail(ErrorCode::kUnavailable, "{}", extent.cause());
  }
  rows.values = extents[0].data();
  rows.scales = extents[1].data();
  return rows;
}

DiskReader::DiskReader(std::span<const std::filesystem::path> paths, PackRows pack, int num_threads)
    : pack_(pack) {
  for (const std::filesystem::path& path : paths)
    files_.push_back(std::make_unique<DirectFile>(path));
  for (int thread = 0; thread < num_threads; ++thread) {
    threads_.emplace_back([this] {
      DirectReader reader(2);
      while (const std::optional<Job> job = NextJob()) {
        Request& request = *job->request;
        const DirectFile& file = *files_[job->source.values_file];
        try {
          pack_(job->target, job->first_row, ReadRows(reader, job->source));
        } catch (const std::exception& error) {
          std::call_once(request.failed, [&] {
            request.failure = fmt::format("cannot read an expert from {}: {}",
                                          file.path().filename().string(), error.what());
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
