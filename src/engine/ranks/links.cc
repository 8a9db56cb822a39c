#include "engine/ranks/links.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <iterator>
#include <string_view>

#include "base/log.h"
#include "engine/ranks/wire.h"

namespace hadal {
namespace {

using std::chrono::milliseconds;
using std::chrono::steady_clock;

constexpr char kHeartbeat = '\0';
constexpr int kHeartbeatsPerLimit = 15;
constexpr size_t kMaxCauseBytes = 2048;
constexpr uint64_t kMaxMessageBytes = uint64_t{1} << 32;
// A rank sends its cause before it closes any channel, but channels may overtake each other.
constexpr milliseconds kTimeForCause{1000};

// A full buffer means that the peer has stopped reading, which its silence will show.
void SendWithoutWaiting(const Socket& socket, std::string_view bytes) {
  send(socket.descriptor(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

struct Heartbeat {
  steady_clock::duration silence{};
  bool heard = false;
  std::string cause;

  // Returns false at the end of the connection.
  bool Read(int descriptor) {
    std::array<char, kMaxCauseBytes> bytes{};
    const ssize_t count = recv(descriptor, bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (count <= 0) return count < 0 && (errno == EAGAIN || errno == EINTR);
    std::remove_copy(bytes.begin(), bytes.begin() + count, std::back_inserter(cause), kHeartbeat);
    cause.resize(std::min(cause.size(), kMaxCauseBytes));
    silence = {};
    heard = true;
    return true;
  }
};

}  // namespace

RankLinks::TimeLimit::TimeLimit(RankLinks& links, const char* what, milliseconds limit)
    : links_(links) {
  links.limited_ = what;
  links.waited_us_ = 0;
  links.limit_ms_ = limit.count();
}

RankLinks::RankLinks(int rank, std::vector<RankLink> links, const ParallelOptions& options,
                     std::optional<std::chrono::seconds> exit_delay)
    : rank_(rank),
      links_(std::move(links)),
      options_(options),
      exit_delay_(exit_delay),
      watcher_([this] { Watch(); }) {}

RankLinks::~RankLinks() { StopWatching(); }

void RankLinks::StopWatching() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  alarm_.first.Shutdown();
  if (watcher_.joinable()) watcher_.join();
}

std::vector<const Socket*> RankLinks::Sockets(LinkChannel channel) const {
  std::vector<const Socket*> sockets;
  sockets.reserve(links_.size());
  for (const RankLink& link : links_) sockets.push_back(&link[channel]);
  return sockets;
}

void RankLinks::Send(int peer, const std::string& message) const {
  WireWriter framed;
  framed.PutArray(message);
  OrdersOf(peer).Send(framed.bytes().data(), framed.bytes().size());
}

std::string RankLinks::Receive(int peer) const {
  uint64_t size = 0;
  OrdersOf(peer).Receive(&size, sizeof(size));
  if (size > kMaxMessageBytes) {
    Fail(ErrorCode::kInternal, "rank {} announced a message of {} bytes", peer, size);
  }
  std::string message(size, '\0');
  OrdersOf(peer).Receive(message.data(), size);
  return message;
}

std::vector<std::string> RankLinks::Share(const std::string& message) const {
  std::vector<std::string> all(num_ranks(), message);
  if (rank_ != 0) {
    Send(0, message);
    for (std::string& part : all) part = Receive(0);
    return all;
  }
  for (int peer = 1; peer < num_ranks(); ++peer) all[peer] = Receive(peer);
  for (int peer = 1; peer < num_ranks(); ++peer) {
    for (const std::string& part : all) Send(peer, part);
  }
  return all;
}

Error RankLinks::Explain(const std::exception& cause) {
  if (dynamic_cast<const ConnectionLost*>(&cause) != nullptr) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kTimeForCause, [&] { return failure_ || stopping_; });
  }
  const auto* error = dynamic_cast<const Error*>(&cause);
  End(error != nullptr ? *error : Error(ErrorCode::kInternal, cause.what()),
      fmt::format("rank {}: {}", rank_, cause.what()));
  const std::lock_guard lock(mutex_);
  return *failure_;
}

void RankLinks::End(const Error& error, const std::string& for_others) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_ = error;
  if (log_failures_) LogLine(LogLevel::kError, error.what());
  failed_ = true;
  for (const RankLink& link : links_) {
    SendWithoutWaiting(link[kHeartbeatChannel],
                       std::string_view(for_others).substr(0, kMaxCauseBytes));
    for (const Socket& socket : link) socket.Shutdown();
  }
  changed_.notify_all();
}

void RankLinks::Watch() {
  if (const std::optional<std::string> trouble = WaitForTrouble()) {
    End(Error(ErrorCode::kUnavailable, *trouble), *trouble);
  }
  std::unique_lock lock(mutex_);
  if (!exit_delay_ || changed_.wait_for(lock, *exit_delay_, [&] { return stopping_; })) return;
  if (!log_failures_) LogLine(LogLevel::kError, failure_->what());
  std::_Exit(EXIT_FAILURE);
}

// Nothing if it is told to stop first.
std::optional<std::string> RankLinks::WaitForTrouble() {
  const milliseconds interval =
      std::max(options_.silence_limit / kHeartbeatsPerLimit, milliseconds(1));
  std::vector<Heartbeat> heartbeats(links_.size());
  std::vector<pollfd> watched;
  watched.reserve(links_.size() + 1);
  for (const RankLink& link : links_)
    watched.push_back({link[kHeartbeatChannel].descriptor(), POLLIN});
  watched.push_back({alarm_.second.descriptor(), POLLIN});

  for (steady_clock::time_point next_heartbeat = {};;) {
    const steady_clock::time_point start = steady_clock::now();
    if (start >= next_heartbeat) {
      for (const RankLink& link : links_)
        SendWithoutWaiting(link[kHeartbeatChannel], {&kHeartbeat, 1});
      next_heartbeat = start + interval;
    }
    const int wait_ms = std::chrono::ceil<milliseconds>(next_heartbeat - start).count();
    if (poll(watched.data(), watched.size(), wait_ms) < 0) continue;
    if (watched.back().revents != 0) return std::nullopt;
    // Time for which this process was itself suspended says nothing about the others.
    const auto waited = std::min<steady_clock::duration>(steady_clock::now() - start, interval);
    waited_us_ += std::chrono::duration_cast<std::chrono::microseconds>(waited).count();
    if (const int64_t limit_ms = limit_ms_; limit_ms > 0 && waited_us_ > 1000 * limit_ms) {
      return fmt::format(
          "{} did not end within {} s. If the GPUs are joined by PCIe, set NCCL_P2P_DISABLE=1, or "
          "turn off IOMMU and ACS; in a container, give /dev/shm a few GB with --shm-size",
          limited_.load(), limit_ms / 1000.0);
    }

    for (size_t i = 0; i < heartbeats.size(); ++i) {
      Heartbeat& heartbeat = heartbeats[i];
      heartbeat.silence += waited;
      if (watched[i].revents != 0 && !heartbeat.Read(watched[i].fd)) {
        return heartbeat.cause.empty() ? fmt::format("rank {} has died", PeerAt(i))
                                       : heartbeat.cause;
      }
      // Rank 0 sends no heartbeat until all machines have arrived.
      const milliseconds limit =
          options_.silence_limit +
          (heartbeat.heard || rank_ == 0 ? milliseconds(0) : options_.dist_timeout);
      if (heartbeat.silence > limit) {
        return fmt::format("rank {} has given no sign of life for {} s", PeerAt(i),
                           limit.count() / 1000.0);
      }
    }
  }
}

}  // namespace hadal
