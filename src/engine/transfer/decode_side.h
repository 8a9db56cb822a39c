// A decode server's connections to prefill servers, as sources of pages. Each has a thread, and is
// made when a request first names its address. What fails to come costs a log line, and is
// computed. Any thread may call this.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "engine/engine.h"
#include "engine/transfer/page_routes.h"
#include "engine/transfer/peer_line.h"

namespace hadal {

class DecodeSide {
 public:
  // Throws Error if its address is not this machine's. It must outlive its sources.
  explicit DecodeSide(PeerTerms terms);
  ~DecodeSide();

  // For a request with a handoff. Null if it has no page to get.
  std::shared_ptr<PageSource> SourceFor(const Request& request);
  void AddStats(TransferStats& stats) const;

 private:
  struct Order;
  class Source;
  class Connection;

  // Returns false if there are too many connections.
  bool Post(const SocketAddress& address, Order order);

  PeerTerms terms_;
  std::string interface_;  // Of its own address. Empty: any.
  std::atomic<int64_t> received_bytes_ = 0;
  std::atomic<int64_t> num_failures_ = 0;
  std::mutex mutex_;
  std::map<std::string, std::unique_ptr<Connection>> connections_;
};

}  // namespace hadal
