// A prefill server's listener. It offers each request's pages under the request's room, and sends
// them to the decode server that asks, as they are computed. A thread serves each decode server,
// and any may call this.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "engine/engine.h"
#include "engine/transfer/page_routes.h"
#include "engine/transfer/peer_line.h"

namespace hadal {

class PrefillSide {
 public:
  // Throws Error if it cannot listen. It must outlive the use of its sinks.
  explicit PrefillSide(PeerTerms terms);
  ~PrefillSide();

  int port() const { return listener_.LocalPort(); }
  // For a request with a handoff. Null if it has no page to hand over.
  std::shared_ptr<PageSink> Offer(const Request& request);
  void AddStats(TransferStats& stats) const;

 private:
  class Room;
  class Connection;

  void Listen(const std::stop_token& stop);
  // Null if there is none by that number, or it has been taken.
  std::shared_ptr<Room> TakeRoom(uint64_t number);
  void Sweep();

  PeerTerms terms_;
  Socket listener_;
  std::atomic<int64_t> sent_bytes_ = 0;
  std::atomic<int64_t> num_failures_ = 0;

  std::mutex mutex_;  // Guards the next two.
  std::multimap<uint64_t, std::shared_ptr<Room>> rooms_;
  std::list<std::shared_ptr<Connection>> connections_;
  std::jthread thread_;
};

}  // namespace hadal
