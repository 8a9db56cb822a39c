// Reads stored matrices from files and packs them into their slots, on threads of its own. Reads
// are direct where the file system allows, since the page cache would only hold a second copy. Any
// thread may use it.
#pragma once

#include <condition_variable>
#include <deque>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "backend/expert_store.h"
#include "checkpoint/direct_reader.h"

namespace hadal::experts {

// Writes `rows` into group 0 of `target`, from `first_row` on, a multiple of 128. May throw Error.
using PackRows = void (*)(const Matrix& target, int first_row, const StoredMatrix& rows);

// The PackRows of packed_layout.h.
void PackRowsForGpu(const Matrix& target, int first_row, const StoredMatrix& rows);

class DiskReader {
 public:
  // Called on one of the reader's threads, with what went wrong if anything did.
  using Done = std::function<void(std::optional<std::string> failure)>;

  // Throws Error if a file cannot be opened.
  DiskReader(std::span<const std::filesystem::path> paths, PackRows pack, int num_threads);
  // Reads that have not begun are dropped, with no call.
  ~DiskReader();

  // Urgent reads go before the others.
  void Read(const std::array<FileMatrix, 3>& source, const Ffn& target, bool urgent, Done done);

 private:
  struct Request;
  // Some rows of one matrix.
  struct Job {
    std::shared_ptr<Request> request;
    FileMatrix source;
    Matrix target;
    int first_row = 0;
  };

  std::optional<Job> NextJob();
  StoredMatrix ReadRows(DirectReader& reader, const FileMatrix& source) const;

  std::vector<std::unique_ptr<DirectFile>> files_;
  PackRows pack_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Job> urgent_, later_;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace hadal::experts
