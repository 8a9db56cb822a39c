#include "engine/transfer/peer_line.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <sstream>
#include <utility>

#include "cache/key_chain.h"

namespace hadal {
namespace {

// Raise it when notes, or the portable layout, change.
constexpr std::string_view kProtocolLine = "Hadal's transfer protocol 1\n";
constexpr uint64_t kMostNoteTextBytes = 1 << 20;
constexpr int kLinePollMs = 50;

static_assert(sizeof(Note) == 64);

void RequireSameIdentity(const std::string& own, const std::string& other) {
  if (own == other) return;
  std::istringstream own_lines(own), other_lines(other);
  std::string wanted, found;
  while (std::getline(own_lines, wanted) && std::getline(other_lines, found) && wanted == found) {
  }
  constexpr size_t kMostShown = 80;
  Fail(ErrorCode::kInvalidArgument,
       "it has '{}' where this server has '{}'; give both the same model, --kv-cache-dtype and "
       "--speculative-num-steps",
       found.substr(0, kMostShown), wanted);
}

}  // namespace

int PagesToHandOver(const Request& request) {
  return (static_cast<int>(request.prompt.size()) - 1) / kPageTokens;
}

Digest DigestOfPrompt(const Request& request) {
  KeyChain chain({}, 1, request.cache_salt, request.images);
  chain.Append(request.prompt);
  return chain.keys().at(PagesToHandOver(request) - 1);
}

void PeerLine::Open(Socket socket) {
  {
    const std::lock_guard lock(mutex_);
    if (is_shut_) throw ConnectionLost();
    socket_ = std::move(socket);
  }
  const timeval patience = {.tv_sec = terms_.options.timeout.count() / 1000 + 1};
  setsockopt(socket_.descriptor(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));

  const std::optional<std::string> identity = terms_.identity();
  const std::string own = std::string(kProtocolLine) + identity.value_or("");
  const std::string other = Exchange(Note::kHello, own);
  if (!identity || other == kProtocolLine) {
    Fail(ErrorCode::kUnavailable, "{} not yet hashed its weights",
         identity ? "it has" : "this server has");
  }
  RequireSameIdentity(own, other);
  ucx_.emplace(socket_, terms_.options.ib_devices, terms_.options.timeout);
  ucx_->Connect(Exchange(Note::kAddress, ucx_->address()));
}

std::string PeerLine::Exchange(Note::Kind kind, std::string_view text) const {
  Send({.kind = kind}, text);
  Received answer = ReceiveWhole();
  if (answer.note.kind != kind || answer.text.empty()) {
    Fail(ErrorCode::kInvalidArgument, "it does not speak Hadal's transfer protocol");
  }
  return std::move(answer.text);
}

// A note, the length of its text, and the text.
void PeerLine::Send(const Note& note, std::string_view text) const {
  const uint64_t text_bytes = text.size();
  std::string frame(reinterpret_cast<const char*>(&note), sizeof(note));
  frame.append(reinterpret_cast<const char*>(&text_bytes), sizeof(text_bytes)).append(text);
  socket_.Send(frame.data(), frame.size());
}

PeerLine::Received PeerLine::ReceiveWhole() const {
  const Deadline deadline = std::chrono::steady_clock::now() + terms_.options.timeout;
  Received received;
  uint64_t text_bytes = 0;
  socket_.Receive(&received.note, sizeof(Note), deadline);
  socket_.Receive(&text_bytes, sizeof(text_bytes), deadline);
  if (received.note.kind > Note::kHeartbeat || text_bytes > kMostNoteTextBytes) {
    Fail(ErrorCode::kInvalidArgument, "it does not speak Hadal's transfer protocol");
  }
  received.text.resize(text_bytes);
  socket_.Receive(received.text.data(), text_bytes, deadline);
  return received;
}

std::optional<PeerLine::Received> PeerLine::Receive() const {
  std::array<pollfd, 2> watched = {
      {{socket_.descriptor(), POLLIN}, {alarm_.second.descriptor(), POLLIN}}};
  poll(watched.data(), watched.size(), kLinePollMs);
  std::array<char, 4096> wakes{};
  if (watched[1].revents != 0) recv(watched[1].fd, wakes.data(), wakes.size(), MSG_DONTWAIT);
  if (watched[0].revents == 0) return std::nullopt;
  return ReceiveWhole();
}

void PeerLine::Close() {
  ucx_.reset();
  const std::lock_guard lock(mutex_);
  socket_ = Socket();
}

void PeerLine::Wake() const { send(alarm_.first.descriptor(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

void PeerLine::Shutdown() {
  const std::lock_guard lock(mutex_);
  is_shut_ = true;
  if (socket_.descriptor() >= 0) socket_.Shutdown();
}

std::string ExplainLineFailure(const std::exception& error) {
  const bool is_lost = dynamic_cast<const ConnectionLost*>(&error) != nullptr;
  return is_lost ? "the connection has ended, or has fallen silent" : error.what();
}

}  // namespace hadal
