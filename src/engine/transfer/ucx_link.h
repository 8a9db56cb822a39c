// Moves large messages between two processes with UCX, which uses RDMA where both have it and else
// TCP. The library is opened on first use. One thread uses a link.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "base/socket.h"

namespace hadal {

// Throws kUnavailable if the machine, or this build, has no UCX.
void RequireUcx();

class UcxLink {
 public:
  // It borrows the connection to the other process, and gives up when that ends. Of the network's
  // interfaces it uses only that connection's. `ib_devices` is as in TransferOptions.
  UcxLink(const Socket& control, const std::string& ib_devices, std::chrono::milliseconds timeout);
  ~UcxLink();

  // What the other side gives to Connect.
  std::string address() const;
  void Connect(const std::string& address);

  // Each waits for the other side to call its counterpart, with the same size. If they throw, the
  // link no longer touches the bytes, and cannot be used again.
  void Send(std::span<const std::byte> bytes);
  void Receive(std::span<std::byte> bytes);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace hadal
