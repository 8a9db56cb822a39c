#include "cache/disk/folder_writer.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <thread>
#include <utility>

#include "base/portable.h"

namespace hadal {
namespace {

constexpr const char* kLedgerName = "ledger";
constexpr std::chrono::seconds kPatienceForTurn{30};
constexpr std::chrono::milliseconds kNapForTurn{2};
// A count finds this share of the records to delete, which bounds its cost for each.
constexpr size_t kRecordsForEachCandidate = 8;
constexpr size_t kFewestCandidates = 64;
// Set aside for what is written out of turn, which is the memo of the weights, and for the blocks
// by which the list of names grows.
constexpr int64_t kFolderSlackBytes = 64 << 10;

// With its share of the list of names.
int64_t RoomOfFile(int64_t bytes) { return RoundUp(bytes, int64_t{4096}) + 256; }

}  // namespace

class FolderWriter::Turn {
 public:
  explicit Turn(FolderWriter& owner) : owner_(owner), path_(owner.folder_ / kLedgerName) {
    const auto deadline = std::chrono::steady_clock::now() + kPatienceForTurn;
    while (!TryLock()) {
      if (owner.stop_.stop_requested() || std::chrono::steady_clock::now() > deadline) {
        Fail(ErrorCode::kUnavailable, "{}: another server keeps it locked", path_.string());
      }
      std::this_thread::sleep_for(kNapForTurn);
    }
    Figure figure{};
    if (pread(file_->get(), figure.data(), sizeof(figure), 0) == sizeof(figure) && figure[0] >= 0 &&
        figure[0] == ~figure[1]) {
      owner.used_bytes_ = figure[0];
    } else {
      owner.Count();
    }
  }

  void Enter(int64_t bytes) const {
    const Figure figure = {bytes, ~bytes};
    if (pwrite(file_->get(), figure.data(), sizeof(figure), 0) < 0) FailWithErrno(path_, "write");
  }

 private:
  using Figure = std::array<int64_t, 2>;  // The second is the first's complement.

  // Anyone may delete the folder or the ledger at any time.
  bool TryLock() {
    MakePrivateFolder(owner_.folder_);
    file_.emplace(path_, O_RDWR | O_CREAT);
    if (flock(file_->get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK) FailWithErrno(path_, "lock");
      return false;
    }
    struct stat status{};
    return fstat(file_->get(), &status) == 0 && status.st_nlink > 0;
  }

  FolderWriter& owner_;
  std::filesystem::path path_;
  std::optional<Descriptor> file_;
};

FolderWriter::FolderWriter(const std::filesystem::path& root, int64_t limit_bytes,
                           std::stop_token stop)
    : folder_(root / fmt::format("v{}", kRecordVersion)),
      limit_bytes_(limit_bytes),
      stop_(std::move(stop)) {
  MakePrivateFolder(folder_);
  if (access(folder_.c_str(), R_OK | W_OK | X_OK) != 0) FailWithErrno(folder_, "write");
}

void FolderWriter::Count() {
  const std::unique_ptr<DIR, int (*)(DIR*)> list(opendir(folder_.c_str()), closedir);
  if (list == nullptr) FailWithErrno(folder_, "list");
  std::vector<Candidate> records;
  int64_t bytes = kFolderSlackBytes;
  int64_t bytes_of_names = 0;
  while (const dirent* entry = readdir(list.get())) {
    if (stop_.stop_requested()) Fail(ErrorCode::kUnavailable, "the server is stopping");
    const std::string_view name = entry->d_name;
    struct stat status{};
    if (fstatat(dirfd(list.get()), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0) continue;
    if (name == ".") bytes_of_names = status.st_size;
    if (!S_ISREG(status.st_mode)) continue;
    // No record is being written now, but a memo may be.
    const bool is_left = name.ends_with(kDraftEnding) &&
                         (IsRecordName(std::filesystem::path(name).stem().stem().native()) ||
                          FileTime::clock::now() - TimeOf(status.st_ctim) > kPatienceForTurn);
    if (is_left && unlinkat(dirfd(list.get()), entry->d_name, 0) == 0) continue;
    bytes += RoomOfFile(status.st_size);
    if (IsRecordName(name)) records.push_back({TimeOf(status.st_mtim), std::string(name)});
  }
  // The list of names does not shrink with the folder.
  used_bytes_ = bytes + std::max<int64_t>(bytes_of_names - std::ssize(records) * RoomOfFile(0), 0);

  const size_t kept = std::min(
      records.size(), std::max(records.size() / kRecordsForEachCandidate, kFewestCandidates));
  std::ranges::partial_sort(records, records.begin() + kept, {}, &Candidate::used);
  candidates_.assign(records.rend() - kept, records.rend());
}

void FolderWriter::Delete(const std::string& name, std::optional<FileTime> if_used) {
  const std::filesystem::path path = folder_ / name;
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0 || (if_used && TimeOf(status.st_mtim) != *if_used)) return;
  if (unlink(path.c_str()) != 0) {
    if (errno == ENOENT) return;
    FailWithErrno(path, "delete");
  }
  used_bytes_ -= RoomOfFile(status.st_size);
  if (if_used) ++num_evicted_;
}

// A record from the future, as a clock that is set back leaves it, keeps nothing out.
bool FolderWriter::ShrinkTo(int64_t bytes, FileTime used) {
  while (used_bytes_ > bytes) {
    if (candidates_.empty()) {
      Count();
      if (used_bytes_ <= bytes || candidates_.empty()) break;
    }
    const Candidate& oldest = candidates_.back();
    if (oldest.used > used && oldest.used <= FileTime::clock::now()) break;
    Delete(oldest.name, oldest.used);
    candidates_.pop_back();
  }
  return used_bytes_ <= bytes;
}

void FolderWriter::Tidy() {
  const Turn turn(*this);
  Count();
  ShrinkTo(limit_bytes_, FileTime::max());
  turn.Enter(used_bytes_);
}

bool FolderWriter::WriteOne(const Item& item, const Turn& turn) {
  const int64_t room = RoomOfFile(kRecordHeaderBytes + std::ssize(item.contents));
  Delete(item.record.FileName());
  if (room > limit_bytes_ - kFolderSlackBytes || !ShrinkTo(limit_bytes_ - room, item.used)) {
    return false;
  }
  turn.Enter(used_bytes_ + room);
  try {
    WriteRecord(folder_, item.record, item.contents, item.used);
  } catch (const DiskFull&) {
    // The disk has less room than the folder may take, and new records still replace old ones.
    if (!ShrinkTo(used_bytes_ - room, item.used)) throw;
    WriteRecord(folder_, item.record, item.contents, item.used);
  }
  used_bytes_ += room;
  // Candidates stay in order only while every other record is younger.
  if (!candidates_.empty() && item.used < candidates_.front().used) {
    const auto place =
        std::ranges::lower_bound(candidates_, item.used, std::greater(), &Candidate::used);
    candidates_.insert(place, {item.used, item.record.FileName()});
  }
  return true;
}

int FolderWriter::Write(std::span<const Item> items) {
  const Turn turn(*this);
  int count = 0;
  try {
    while (count < std::ssize(items) && WriteOne(items[count], turn)) ++count;
  } catch (const Error&) {
    turn.Enter(used_bytes_);
    throw;
  }
  turn.Enter(used_bytes_);
  return count;
}

}  // namespace hadal
