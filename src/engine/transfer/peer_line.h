// The connection between a decode server and a prefill server. Notes go over TCP, and a parcel's
// bytes follow its note over UCX. One thread uses it, and any may call Wake and Shutdown.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "base/socket.h"
#include "cache/digest.h"
#include "cache/portable_layout.h"
#include "engine/options.h"
#include "engine/request.h"
#include "engine/transfer/ucx_link.h"

namespace hadal {

// What both sides of a server's connections go by.
struct PeerTerms {
  TransferOptions options;
  PortableLayout layout;
  // All that decides a page's bytes but its tokens, a line each. Nothing while that is not known.
  std::function<std::optional<std::string>()> identity;
};

struct Note {
  enum Kind : uint32_t {
    kHello,    // Either side's first, with the protocol and its identity.
    kAddress,  // Its second, with UCX's.
    // From the decode server.
    kAsk,  // For the room's pages from `parcel.first_page` on. With none left, it frees them.
    kWithdraw,
    // From the prefill server.
    kParcel,
    kEnd,  // With the reason, if the pages fall short.
    kHeartbeat,
  };

  Kind kind = kHeartbeat;
  uint32_t patience_ms = 0;  // For which an ask waits for its request to arrive.
  uint64_t ask = 0;          // The decode server's number for it.
  uint64_t room = 0;
  Parcel parcel;
  Digest prompt{};
};

// The pages that a prefill server hands over. The decode server computes the rest, and at least the
// last token.
int PagesToHandOver(const Request& request);
Digest DigestOfPrompt(const Request& request);

class PeerLine {
 public:
  struct Received {
    Note note;
    std::string text;
  };

  // Borrows the terms.
  explicit PeerLine(const PeerTerms& terms) : terms_(terms) {}

  // Throws, naming the difference, unless the other side has the same model. These and the next
  // two throw ConnectionLost.
  void Open(Socket socket);
  void Send(const Note& note, std::string_view text = {}) const;
  // Nothing if it is woken, or after a short while.
  std::optional<Received> Receive() const;
  UcxLink& ucx() { return *ucx_; }
  void Close();

  void Wake() const;
  // Ends the connection, now or as soon as there is one.
  void Shutdown();

 private:
  Received ReceiveWhole() const;
  std::string Exchange(Note::Kind kind, std::string_view text) const;

  const PeerTerms& terms_;
  std::pair<Socket, Socket> alarm_ = Socket::Pair();
  std::mutex mutex_;  // Guards changes to the next two.
  bool is_shut_ = false;
  Socket socket_;
  std::optional<UcxLink> ucx_;
};

// Such as "the connection has ended", for any of a line's errors.
std::string ExplainLineFailure(const std::exception& error);

}  // namespace hadal
