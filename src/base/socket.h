// Blocking stream sockets between the ranks of one server. One thread may send while another
// receives, and any may call Shutdown.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <utility>

#include "base/error.h"

namespace hadal {

using Deadline = std::chrono::steady_clock::time_point;

class ConnectionLost : public Error {
 public:
  ConnectionLost() : Error(ErrorCode::kUnavailable, "the connection to another rank was lost") {}
};

struct SocketAddress {
  std::string host;
  int port = 0;

  // "HOST:PORT", with an IPv6 address in brackets and an optional "tcp://" in front.
  static SocketAddress Parse(const std::string& text);
  std::string ToString() const;
};

class Socket {
 public:
  Socket() = default;
  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket();

  static std::pair<Socket, Socket> Pair();
  // Tries again until the deadline, since the other side may not listen yet.
  static Socket Connect(const SocketAddress& address, Deadline deadline);
  static Socket Listen(const SocketAddress& address);
  // Nothing once the deadline has passed.
  std::optional<Socket> Accept(Deadline deadline) const;

  // All of the bytes, or ConnectionLost. Passing the deadline counts as that too.
  void Send(const void* data, size_t bytes) const;
  void Receive(void* data, size_t bytes, std::optional<Deadline> deadline = {}) const;
  // Ends the connection, and wakes the threads that wait on it.
  void Shutdown() const;

  int descriptor() const { return descriptor_; }
  int LocalPort() const;
  // Such as "eth0". Empty if this is not an IP socket.
  std::string LocalInterface() const;

 private:
  int descriptor_ = -1;
};

}  // namespace hadal
