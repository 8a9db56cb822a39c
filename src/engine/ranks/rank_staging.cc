#include "engine/ranks/rank_staging.h"

#include <algorithm>
#include <memory>

#include "engine/run/start_up.h"

namespace hadal {
namespace {

// The bytes follow a write, and one byte answers it. They answer a read.
struct BufferAccess {
  int32_t buffer = 0;
  int32_t writes = 0;
  int64_t bytes = 0;
};

void ServeBuffers(const Socket& socket, const CacheStore& store) {
  try {
    for (BufferAccess access;;) {
      socket.Receive(&access, sizeof(access));
      if (access.writes != 0) {
        socket.Receive(store.ToImport(access.buffer), access.bytes);
        socket.Send("", 1);
      } else {
        socket.Send(store.Exported(access.buffer), access.bytes);
      }
    }
  } catch (const ConnectionLost&) {
    return;  // The links' watcher knows whether that is a failure.
  }
}

}  // namespace

RankStaging::RankStaging(const Rank& first, const std::vector<const Socket*>& others,
                         int num_groups)
    : store_(first.cache()),
      layout_(PortableLayoutOf(first.model().plan(), first.plan())),
      shares_(first.shares()),
      group_size_(static_cast<int>(shares_.size()) / num_groups) {
  for (const Socket* socket : others) others_.emplace_back(*socket);
}

// Most models' ranks all have the same pages, and the group's first gives them.
void RankStaging::Read(int group, int buffer, Parcel parcel, std::byte* portable) {
  const int first = group * group_size_;
  const BufferAccess access = {.buffer = buffer, .bytes = layout_.StagedBytesOf(parcel)};
  for (int rank = first; rank < first + (parcel.is_snapshot() ? 1 : group_size_); ++rank) {
    if (rank > first && shares_[rank].parts == shares_[rank - 1].parts) continue;
    if (rank == 0) {
      layout_.FromStaged(parcel, shares_[0], store_.Exported(buffer), portable);
      continue;
    }
    const auto staged = std::make_unique_for_overwrite<std::byte[]>(access.bytes);
    Other& other = others_[rank - 1];
    const std::lock_guard lock(other.mutex);
    other.socket.Send(&access, sizeof(access));
    other.socket.Receive(staged.get(), access.bytes);
    layout_.FromStaged(parcel, shares_[rank], staged.get(), portable);
  }
}

void RankStaging::Write(int group, int buffer, Parcel parcel, const std::byte* portable) {
  const int first = group * group_size_;
  const BufferAccess access = {buffer, 1, layout_.StagedBytesOf(parcel)};
  // The first rank's buffer is room for each other's bytes, and so gets its own last.
  std::byte* staged = store_.ToImport(buffer);
  const int last = first + group_size_ - 1;
  for (int rank = last; rank >= first; --rank) {
    if (rank == last || shares_[rank] != shares_[rank + 1]) {
      layout_.ToStaged(parcel, shares_[rank], portable, staged);
    }
    if (rank == 0) break;
    Other& other = others_[rank - 1];
    const std::lock_guard lock(other.mutex);
    other.socket.Send(&access, sizeof(access));
    other.socket.Send(staged, access.bytes);
    char answer = 0;
    other.socket.Receive(&answer, 1);
  }
}

BufferServer::BufferServer(const Socket& socket, const CacheStore& store)
    : socket_(socket), thread_(ServeBuffers, std::cref(socket), std::cref(store)) {}

}  // namespace hadal
