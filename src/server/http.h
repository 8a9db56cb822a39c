// The HTTP/1.1 transport: connections, limits, time-outs and streamed replies. It knows no route.
// One thread, the caller of HttpServer::Run, does all socket work and never blocks on a client.
#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace hadal {

// No client ever gets this status. As in nginx, it stands for one that left before its reply.
inline constexpr int kClientLeft = 499;

struct HttpLimits {
  size_t max_header_bytes = size_t{32} << 10;
  size_t max_body_bytes = size_t{32} << 20;
  size_t max_unread_bytes = size_t{64} << 20;  // Of a stream whose reader has fallen behind.
  // Of all connections together, beside the one that holds most. That one is then dropped.
  size_t max_arriving_bytes = size_t{512} << 20;
  size_t max_leaving_bytes = size_t{512} << 20;
  size_t max_connections = 16384;
  // At that limit, or at that of open files, one that has been silent this long makes room.
  std::chrono::milliseconds yielding_silence = std::chrono::milliseconds(250);
  // For a request to arrive, plus a second for each 16 KiB received; and for any transfer to
  // progress.
  std::chrono::milliseconds client_timeout = std::chrono::seconds(30);
  // Longer than common proxies keep an idle connection, so that they are the ones to close it.
  std::chrono::milliseconds idle_timeout = std::chrono::seconds(120);
  std::chrono::milliseconds heartbeat_interval = std::chrono::seconds(15);
};

struct HttpRequest {
  std::string client;  // Its address. Empty on a Unix socket.
  std::chrono::steady_clock::time_point arrival = std::chrono::steady_clock::now();
  std::string method;
  std::string path;  // Without the query.
  std::string authorization;
  std::string x_api_key;
  std::string x_request_id;
  std::string content_encoding;
  std::string origin;
  std::string access_control_request_headers;
  std::string body;
};

struct HttpResponse {
  int status = 200;
  std::string_view content_type = "application/json";  // A literal.
  std::string headers;                                 // Further lines, each ending in CRLF.
  std::string body;
};

// The reply to one request: either Send, or BeginStream, Write and EndStream. Any thread may call
// these; none waits, and all do nothing once the reply is complete or the client has gone.
class HttpReply {
 public:
  virtual ~HttpReply() = default;

  // Lines, each ending in CRLF, for the head of whichever kind of reply follows.
  virtual void SetHeaders(std::string headers) = 0;

  virtual void Send(HttpResponse response) = 0;

  // Sends blank lines, which JSON allows, while Send is awaited. The first commits to status 200,
  // so any other status after it can only be told by breaking the connection.
  virtual void PadWhileWaiting() = 0;

  // Starts server-sent events. `heartbeat` is written whenever the stream has been silent too long.
  virtual void BeginStream(std::string heartbeat) = 0;
  virtual void Write(std::string events) = 0;
  virtual void EndStream() = 0;

  // Runs on the socket thread if the client leaves, or has left, before the reply is complete. It
  // replaces an earlier callback.
  virtual void OnDisconnect(std::function<void()> callback) = 0;
};

// Called on the socket thread, so it must hand slow work to another.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;
  // Sees a request whose body is still arriving. If it has an answer, the body is not kept and
  // Handle is not called.
  virtual std::optional<HttpResponse> Screen(const HttpRequest& head) = 0;
  virtual void Handle(HttpRequest request, std::shared_ptr<HttpReply> reply) = 0;
  // The answer to a request that the transport refuses, or whose client left while sending it.
  // `head` has as much as was read.
  virtual HttpResponse Refusal(const HttpRequest& head, int status, std::string_view message) = 0;
};

class HttpServer {
 public:
  // Both listen at once, or throw kUnavailable. Clients wait until Run. Port 0 picks a free one.
  HttpServer(const std::string& host, int port, const HttpLimits& limits);
  // A Unix socket, whose file lasts as long as the server.
  HttpServer(const std::filesystem::path& socket_file, const HttpLimits& limits);
  ~HttpServer();

  int port() const;

  // Calls `callback` on the socket thread for each SIGINT or SIGTERM, and for SIGHUP unless that is
  // ignored, as under nohup.
  void OnTerminationSignal(std::function<void()> callback);

  // Serves until a Shutdown has completed, or until Suspend.
  void Run(HttpHandler& handler);
  // Makes Run return with all connections open, for the next Run. Any thread may call it.
  void Suspend();

  // Stops accepting, and closes each connection once its reply is sent, or at the latest after
  // `grace`. Any thread may call it, and a later call replaces the grace period.
  void Shutdown(std::chrono::milliseconds grace);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace hadal
