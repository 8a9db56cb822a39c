#include "checkpoint/testing/loopback_server.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace hadal {

LoopbackServer::LoopbackServer(Handler handler)
    : handler_(std::move(handler)), listener_(socket(AF_INET, SOCK_STREAM, 0)) {
  sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof(address);
  HADAL_CHECK(bind(listener_, reinterpret_cast<sockaddr*>(&address), length) == 0);
  HADAL_CHECK(listen(listener_, SOMAXCONN) == 0);
  HADAL_CHECK(getsockname(listener_, reinterpret_cast<sockaddr*>(&address), &length) == 0);
  url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
  thread_ = std::thread([this] {
    for (int connection = 0; (connection = accept(listener_, nullptr, nullptr)) >= 0;) {
      Answer(connection);
      close(connection);
    }
  });
}

LoopbackServer::~LoopbackServer() {
  shutdown(listener_, SHUT_RDWR);
  thread_.join();
  close(listener_);
}

int LoopbackServer::CountRequests(std::string_view part) const {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(std::ranges::count_if(requests_, [&](const std::string& request) {
    return request.find(part) != std::string::npos;
  }));
}

void LoopbackServer::Answer(int connection) {
  std::string request;
  for (char c = 0; !request.ends_with("\r\n\r\n"); request += c) {
    if (recv(connection, &c, 1, 0) != 1) return;
  }
  const std::lock_guard lock(mutex_);
  requests_.push_back(request);
  const std::string response = handler_(request);
  send(connection, response.data(), response.size(), MSG_NOSIGNAL);
}

}  // namespace hadal
