// A blocking HTTP client on a raw loopback socket, so that tests control every byte.
#pragma once

#include <string>
#include <string_view>

namespace hadal {

struct ClientResponse {
  int status = 0;  // 0: the connection ended first.
  std::string head;
  std::string body;       // With the framing of chunks removed.
  bool complete = false;  // False if the connection ended inside the body.
};

class TestClient {
 public:
  explicit TestClient(int port);
  ~TestClient();
  TestClient(const TestClient&) = delete;
  TestClient& operator=(const TestClient&) = delete;

  void SendRaw(std::string_view bytes) const;
  // `headers` are lines that end in CRLF.
  void Send(std::string_view method, std::string_view path, std::string_view body = "",
            std::string_view headers = "") const;

  ClientResponse Receive();
  // Reads until `text` has arrived, and leaves everything for Receive. False if it never does.
  bool Await(std::string_view text);
  // True once the server has closed the connection, with nothing more sent.
  bool AwaitEnd();

 private:
  bool ReadMore();
  std::string TakeUntil(std::string_view delimiter);
  bool Take(size_t size, std::string& target);

  int socket_;
  std::string input_;
  bool ended_ = false;
};

}  // namespace hadal
