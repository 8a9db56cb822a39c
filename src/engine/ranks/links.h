// A rank's connections, and the thread that watches them. Rank 0 has a link to every other rank,
// and they have one to it.
//
// The first failure anywhere ends all links, with its cause, so every rank that waits for another
// wakes and learns why. The thread that runs the rank uses this; any may call failed().
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/socket.h"
#include "engine/options.h"

namespace hadal {

enum LinkChannel {
  kOrderChannel,      // Start-up, then orders and their replies.
  kDataChannel,       // Collectives, on the CPU.
  kHeartbeatChannel,  // A zero byte now and then. Other bytes are the cause of a failure.
  kBufferChannel,     // Pages that leave or enter the server. See RankStaging.
  kNumChannels,
};

using RankLink = std::array<Socket, kNumChannels>;

class RankLinks {
 public:
  // Ends the links if it is still there after `limit`. `what` is a literal.
  class TimeLimit {
   public:
    TimeLimit(RankLinks& links, const char* what, std::chrono::milliseconds limit);
    ~TimeLimit() { links_.limit_ms_ = 0; }
    TimeLimit(const TimeLimit&) = delete;
    TimeLimit& operator=(const TimeLimit&) = delete;

   private:
    RankLinks& links_;
  };

  // A rank cannot be woken while it waits for its GPU. So with `exit_delay`, the process exits if
  // this object is still there that long after a failure.
  RankLinks(int rank, std::vector<RankLink> links, const ParallelOptions& options,
            std::optional<std::chrono::seconds> exit_delay);
  ~RankLinks();

  int rank() const { return rank_; }
  int num_ranks() const { return options_.tp_size; }
  std::vector<const Socket*> Sockets(LinkChannel channel) const;

  // These throw ConnectionLost.
  void Send(int peer, const std::string& message) const;
  std::string Receive(int peer) const;
  // Every rank brings a message, and gets those of all in turn.
  std::vector<std::string> Share(const std::string& message = "") const;

  // Runs `action`. If it throws, that ends the links, and the first failure is thrown in its place.
  template <typename Action>
  void Guard(const Action& action) {
    try {
      action();
    } catch (const std::exception& cause) {
      throw Explain(cause);
    }
  }

  bool failed() const { return failed_; }
  // From now on a failure is logged when it is found, since nobody may be waiting on a link.
  void LogFailures() { log_failures_ = true; }
  // Before an orderly end, in which links close.
  void StopWatching();

 private:
  int PeerAt(size_t index) const { return rank_ == 0 ? static_cast<int>(index) + 1 : 0; }
  const Socket& OrdersOf(int peer) const {
    return links_[rank_ == 0 ? peer - 1 : 0][kOrderChannel];
  }
  Error Explain(const std::exception& cause);
  void End(const Error& error, const std::string& for_others);
  void Watch();
  std::optional<std::string> WaitForTrouble();

  int rank_;
  std::vector<RankLink> links_;
  ParallelOptions options_;
  std::optional<std::chrono::seconds> exit_delay_;
  std::pair<Socket, Socket> alarm_ = Socket::Pair();  // Shut down to wake the watcher.
  std::atomic<bool> failed_ = false;
  std::atomic<bool> log_failures_ = false;
  // Of the TimeLimit, if there is one. The watcher counts the time.
  std::atomic<const char*> limited_ = nullptr;
  std::atomic<int64_t> limit_ms_ = 0;
  std::atomic<int64_t> waited_us_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Error> failure_;
  bool stopping_ = false;
  std::thread watcher_;
};

}  // namespace hadal
