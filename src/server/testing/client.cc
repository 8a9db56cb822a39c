#include "server/testing/client.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/error.h"

namespace hadal {

TestClient::TestClient(int port) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
  // Only so that a broken server fails the test rather than hanging it.
  const timeval patience = {.tv_sec = 120};
  setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  if (connect(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    close(socket_);
    Fail(ErrorCode::kUnavailable, "cannot connect to port {}", port);
  }
}

TestClient::~TestClient() { close(socket_); }

void TestClient::SendRaw(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent <= 0) return;
    bytes.remove_prefix(sent);
  }
}

void TestClient::Send(std::string_view method, std::string_view path, std::string_view body,
                      std::string_view headers) const {
  SendRaw(fmt::format("{} {} HTTP/1.1\r\nHost: test\r\nContent-Length: {}\r\n{}\r\n{}", method,
                      path, body.size(), headers, body));
}

ClientResponse TestClient::Receive() {
  ClientResponse response = {.head = TakeUntil("\r\n\r\n")};
  if (response.head.empty()) return response;
  response.status = std::stoi(response.head.substr(response.head.find(' ')));
  constexpr std::string_view kLength = "Content-Length:";
  if (const size_t at = response.head.find(kLength); at != std::string::npos) {
    response.complete = Take(std::stoul(response.head.substr(at + kLength.size())), response.body);
  } else if (response.head.find("chunked") != std::string::npos) {
    while (!response.complete) {
      const std::string line = TakeUntil("\r\n");
      if (line.empty() || !Take(std::stoul(line, nullptr, 16), response.body)) break;
      TakeUntil("\r\n");
      response.complete = line == "0";
    }
  } else if (response.status >= 200) {
    while (ReadMore()) continue;
    response.complete = Take(input_.size(), response.body);
  }
  return response;
}

bool TestClient::Await(std::string_view text) {
  while (input_.find(text) == std::string::npos) {
    if (!ReadMore()) return false;
  }
  return true;
}

bool TestClient::AwaitEnd() { return input_.empty() && !ReadMore() && ended_; }

bool TestClient::ReadMore() {
  std::array<char, 16384> buffer{};
  const ssize_t size = recv(socket_, buffer.data(), buffer.size(), 0);
  ended_ = size == 0 || (size < 0 && errno == ECONNRESET);
  input_.append(buffer.data(), std::max<ssize_t>(size, 0));
  return size > 0;
}

std::string TestClient::TakeUntil(std::string_view delimiter) {
  std::string text;
  if (!Await(delimiter)) return text;
  Take(input_.find(delimiter), text);
  input_.erase(0, delimiter.size());
  return text;
}

bool TestClient::Take(size_t size, std::string& target) {
  while (input_.size() < size) {
    if (!ReadMore()) return false;
  }
  target.append(input_, 0, size);
  input_.erase(0, size);
  return true;
}

}  // namespace hadal
