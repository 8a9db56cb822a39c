// The buffers of all ranks, as the first sees them. Another rank's are reached over a channel of
// their own, which a thread of that rank serves, so no step waits for their bytes.
#pragma once

#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "base/socket.h"
#include "engine/run/rank.h"
#include "engine/transfer/dock.h"

namespace hadal {

class RankStaging final : public Staging {
 public:
  // Borrows the first rank, and a socket to each other one.
  RankStaging(const Rank& first, const std::vector<const Socket*>& others, int num_groups);

  const PortableLayout& layout() const override { return layout_; }
  void Read(int group, int buffer, Parcel parcel, std::byte* portable) override;
  void Write(int group, int buffer, Parcel parcel, const std::byte* portable) override;

 private:
  struct Other {
    explicit Other(const Socket& link) : socket(link) {}

    const Socket& socket;
    std::mutex mutex;
  };

  const CacheStore& store_;
  PortableLayout layout_;
  std::vector<RankShare> shares_;
  int group_size_;
  std::deque<Other> others_;
};

// Answers a RankStaging for as long as it lives. It borrows both.
class BufferServer {
 public:
  BufferServer(const Socket& socket, const CacheStore& store);
  ~BufferServer() { socket_.Shutdown(); }

 private:
  const Socket& socket_;
  std::jthread thread_;
};

}  // namespace hadal
