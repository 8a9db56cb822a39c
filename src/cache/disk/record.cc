#include "cache/disk/record.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

namespace hadal {
namespace {

constexpr std::string_view kPageEnding = ".page";
constexpr std::string_view kSnapshotEnding = ".snapshot";

struct RecordHeader {
  std::array<char, 8> magic = {'H', 'A', 'D', 'A', 'L', 'K', 'V', '\n'};
  uint32_t version = kRecordVersion;
  RecordKind kind = RecordKind::kPage;
  uint64_t content_bytes = 0;
  Digest key{};
  Digest checksum{};  // Of the fields above, and then the contents.

  bool operator==(const RecordHeader&) const = default;
};
static_assert(sizeof(RecordHeader) == kRecordHeaderBytes);

RecordHeader HeaderOf(const Record& record, std::span<const std::byte> contents) {
  RecordHeader header = {.kind = record.kind, .content_bytes = contents.size(), .key = record.key};
  const auto fields = std::as_bytes(std::span(&header, 1)).first(offsetof(RecordHeader, checksum));
  header.checksum = Hasher().Add(fields).Add(contents).Finish();
  return header;
}

// Returns false at the end of the file, or if the disk fails.
bool ReadWhole(const Descriptor& file, std::span<std::byte> rest) {
  while (!rest.empty()) {
    const ssize_t count = read(file.get(), rest.data(), rest.size());
    if (count <= 0) return false;
    rest = rest.subspan(count);
  }
  return true;
}

}  // namespace

std::string Record::FileName() const {
  return ToHex(key).append(kind == RecordKind::kPage ? kPageEnding : kSnapshotEnding);
}

bool IsRecordName(std::string_view name) {
  const size_t dot = name.find('.');
  return dot != std::string_view::npos && IsHexDigest(name.substr(0, dot)) &&
         (name.substr(dot) == kPageEnding || name.substr(dot) == kSnapshotEnding);
}

void WriteRecord(const std::filesystem::path& folder, const Record& record,
                 std::span<const std::byte> contents, FileTime used) {
  const RecordHeader header = HeaderOf(record, contents);
  WritePrivateFile(folder / record.FileName(), {std::as_bytes(std::span(&header, 1)), contents},
                   used);
}

void ReadRecord(const std::filesystem::path& folder, const Record& record,
                std::span<std::byte> contents) {
  const std::filesystem::path path = folder / record.FileName();
  const Descriptor file(path, O_RDONLY);
  struct stat status{};
  RecordHeader header;
  if (fstat(file.get(), &status) == 0 &&
      status.st_size == kRecordHeaderBytes + std::ssize(contents) &&
      ReadWhole(file, std::as_writable_bytes(std::span(&header, 1))) && ReadWhole(file, contents) &&
      header == HeaderOf(record, contents)) {
    return;
  }
  unlink(path.c_str());
  Fail(ErrorCode::kInvalidArgument, "{}: is damaged, and has been deleted", path.string());
}

void PrefetchRecord(const std::filesystem::path& folder, const Record& record) {
  const int file = open((folder / record.FileName()).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return;
  posix_fadvise(file, 0, 0, POSIX_FADV_WILLNEED);
  close(file);
}

}  // namespace hadal
