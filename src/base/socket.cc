#include "base/socket.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <memory>
#include <string_view>
#include <thread>

namespace hadal {
namespace {

using std::chrono::milliseconds;
using std::chrono::steady_clock;

constexpr milliseconds kRetryInterval{50};
constexpr timeval kConnectTimeout = {.tv_sec = 3};

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

// Empty, with the reason in `cause`, if the name is not known.
AddressList Resolve(const SocketAddress& address, std::string& cause) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  if (status != 0) cause = gai_strerror(status);
  return {found, freeaddrinfo};
}

template <typename T>
void SetOption(const Socket& socket, int level, int name, const T& value) {
  setsockopt(socket.descriptor(), level, name, &value, sizeof(value));
}

bool WaitToRead(int descriptor, Deadline deadline) {
  for (pollfd entry = {.fd = descriptor, .events = POLLIN};;) {
    const auto left = std::chrono::ceil<milliseconds>(deadline - steady_clock::now()).count();
    if (left <= 0) return false;
    if (poll(&entry, 1, std::min<int64_t>(left, 1000)) > 0) return true;
  }
}

// The bytes of the IP address; empty for other families.
std::string_view HostOf(const sockaddr* address) {
  const auto bytes = [](const auto& field) {
    return std::string_view(reinterpret_cast<const char*>(&field), sizeof(field));
  };
  if (address == nullptr) return {};
  if (address->sa_family == AF_INET) {
    return bytes(reinterpret_cast<const sockaddr_in*>(address)->sin_addr);
  }
  if (address->sa_family != AF_INET6) return {};
  const in6_addr& host = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  return bytes(host).substr(IN6_IS_ADDR_V4MAPPED(&host) ? 12 : 0);
}

sockaddr_storage LocalAddress(int descriptor) {
  sockaddr_storage address{};
  socklen_t size = sizeof(address);
  getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &size);
  return address;
}

// With nobody listening on a local port, TCP now and then connects a socket to itself.
bool IsOwnPeer(const Socket& socket) {
  const sockaddr_storage local = LocalAddress(socket.descriptor());
  sockaddr_storage peer{};
  socklen_t size = sizeof(peer);
  getpeername(socket.descriptor(), reinterpret_cast<sockaddr*>(&peer), &size);
  return std::memcmp(&local, &peer, size) == 0;
}

}  // namespace

SocketAddress SocketAddress::Parse(const std::string& text) {
  std::string_view rest = text;
  if (rest.starts_with("tcp://")) rest.remove_prefix(6);
  const size_t colon = std::min(rest.rfind(':'), rest.size());
  std::string_view host = rest.substr(0, colon);
  const std::string_view digits = rest.substr(std::min(colon + 1, rest.size()));
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  int port = 0;
  const char* end = std::from_chars(digits.begin(), digits.end(), port).ptr;
  if (host.empty() || (!bracketed && host.find(':') != std::string_view::npos) ||
      end != digits.end() || port < 1 || port > 65535) {
    Fail(ErrorCode::kInvalidArgument,
         "expected HOST:PORT, such as 10.0.0.1:5000 or [fd00::1]:5000, found '{}'", text);
  }
  return {std::string(host), port};
}

std::string SocketAddress::ToString() const {
  const bool is_ipv6 = host.find(':') != std::string::npos;
  return fmt::format("{}:{}", is_ipv6 ? "[" + host + "]" : host, port);
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::pair<Socket, Socket> Socket::Pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    Fail(ErrorCode::kUnavailable, "cannot make a socket: {}", std::strerror(errno));
  }
  return {Socket(ends[0]), Socket(ends[1])};
}

Socket Socket::Connect(const SocketAddress& address, Deadline deadline) {
  std::string cause;
  do {
    const AddressList list = Resolve(address, cause);
    for (const addrinfo* next = list.get(); next != nullptr; next = next->ai_next) {
      Socket socket(::socket(next->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
      SetOption(socket, SOL_SOCKET, SO_REUSEADDR, 1);
      SetOption(socket, SOL_SOCKET, SO_SNDTIMEO, kConnectTimeout);
      if (connect(socket.descriptor(), next->ai_addr, next->ai_addrlen) != 0) {
        cause = std::strerror(errno == EINPROGRESS ? ETIMEDOUT : errno);
      } else if (!IsOwnPeer(socket)) {
        SetOption(socket, SOL_SOCKET, SO_SNDTIMEO, timeval{});
        SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
        return socket;
      }
    }
    std::this_thread::sleep_for(kRetryInterval);
  } while (steady_clock::now() < deadline);
  Fail(ErrorCode::kUnavailable, "cannot connect to {}: {}", address.ToString(), cause);
}

Socket Socket::Listen(const SocketAddress& address) {
  std::string cause;
  const AddressList list = Resolve(address, cause);
  for (const addrinfo* next = list.get(); next != nullptr; next = next->ai_next) {
    Socket socket(::socket(next->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    SetOption(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    if (bind(socket.descriptor(), next->ai_addr, next->ai_addrlen) == 0 &&
        listen(socket.descriptor(), SOMAXCONN) == 0) {
      return socket;
    }
    cause = std::strerror(errno);
  }
  Fail(ErrorCode::kUnavailable, "cannot listen on {}: {}", address.ToString(), cause);
}

std::optional<Socket> Socket::Accept(Deadline deadline) const {
  while (WaitToRead(descriptor_, deadline)) {
    Socket socket(accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC));
    if (socket.descriptor() >= 0) {
      SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
      return socket;
    }
    if (errno == EMFILE || errno == ENFILE) {
      Fail(ErrorCode::kUnavailable, "cannot accept a connection: {}", std::strerror(errno));
    }
  }
  return std::nullopt;
}

void Socket::Send(const void* data, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count =
        send(descriptor_, static_cast<const char*>(data) + done, bytes - done, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) throw ConnectionLost();
    done += std::max<ssize_t>(count, 0);
  }
}

void Socket::Receive(void* data, size_t bytes, std::optional<Deadline> deadline) const {
  for (size_t done = 0; done < bytes;) {
    if (deadline && !WaitToRead(descriptor_, *deadline)) throw ConnectionLost();
    const ssize_t count = recv(descriptor_, static_cast<char*>(data) + done, bytes - done, 0);
    if (count == 0 || (count < 0 && errno != EINTR)) throw ConnectionLost();
    done += std::max<ssize_t>(count, 0);
  }
}

void Socket::Shutdown() const { shutdown(descriptor_, SHUT_RDWR); }

int Socket::LocalPort() const {
  // The port lies at the same place in both families.
  const sockaddr_storage address = LocalAddress(descriptor_);
  return ntohs(reinterpret_cast<const sockaddr_in*>(&address)->sin_port);
}

std::string Socket::LocalInterface() const {
  const sockaddr_storage address = LocalAddress(descriptor_);
  const std::string_view host = HostOf(reinterpret_cast<const sockaddr*>(&address));
  if (host.size() == sizeof(in_addr) && host.front() == IN_LOOPBACKNET) return "lo";
  ifaddrs* list = nullptr;
  if (host.empty() || getifaddrs(&list) != 0) return "";
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  for (; list != nullptr; list = list->ifa_next) {
    if (HostOf(list->ifa_addr) == host) return list->ifa_name;
  }
  return "";
}

}  // namespace hadal
