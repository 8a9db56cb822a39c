// The only source file that includes Beast and Asio.
#include "server/http.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdint>
#include <optional>
#include <unordered_set>
#include <utility>
#include <vector>

// After <utility>, which Asio 1.74 uses without including.
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "base/error.h"
#include "base/log.h"

namespace hadal {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Tcp = asio::ip::tcp;
using SystemError = boost::system::error_code;
using Clock = std::chrono::steady_clock;

constexpr size_t kSlowestBytesPerSecond = 16 << 10;
constexpr auto kLinger = std::chrono::seconds(2);
constexpr auto kLongestTick = std::chrono::milliseconds(250);

class Connection;

// What the connections of one server have in common.
struct Site {
  HttpLimits limits;
  asio::io_context io{1};
  HttpHandler* handler = nullptr;
  bool shutting_down = false;
  std::unordered_set<std::shared_ptr<Connection>> connections;
  std::array<char, 64 << 10> read_buffer{};
};

// Reads all the time, also while a reply is being made: that is how a disconnect is seen at once.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Site& site, Tcp::socket socket) : site_(site), socket_(std::move(socket)) {}

  void Start() {
    SystemError ignored;
    socket_.set_option(Tcp::no_delay(true), ignored);
    socket_.non_blocking(true, ignored);
    AwaitRequest();
    AwaitInput();
    if (site_.connections.size() > site_.limits.max_connections) {
      Refuse(503, fmt::format("the server is at its limit of {} connections",
                              site_.limits.max_connections));
    }
  }

  // Enforces time-outs and sends heartbeats.
  void Tick(Clock::time_point now) {
    const HttpLimits& limits = site_.limits;
    const auto elapsed = now - phase_start_;
    if (!sending_.empty()) {
      if (now - last_write_ > limits.client_timeout) Close();
    } else if (phase_ == Phase::kIdle) {
      if (elapsed > limits.idle_timeout || site_.shutting_down) Close();
    } else if (phase_ == Phase::kReceiving) {
      const std::chrono::seconds earned(received_bytes_ / kSlowestBytesPerSecond);
      if (elapsed > limits.client_timeout + earned) Refuse(408, "the request arrived too slowly");
    } else if (phase_ == Phase::kLingering) {
      if (elapsed > kLinger) Close();
    } else if (!heartbeat_.empty() && now - last_write_ >= limits.heartbeat_interval) {
      if (!streaming_) BeginBody("application/json");
      Write(heartbeat_);
    }
  }

  void Close() {
    if (phase_ == Phase::kClosed) return;
    phase_ = Phase::kClosed;
    SystemError ignored;
    socket_.close(ignored);
    if (on_disconnect_) std::exchange(on_disconnect_, nullptr)();
    site_.connections.erase(shared_from_this());
  }

  bool IsAnswering(uint64_t number) const {
    return phase_ == Phase::kAnswering && number == request_number_;
  }

  void Send(const HttpResponse& response) {
    if (!streaming_) {
      QueueHead(response, fmt::format("Content-Length: {}\r\n", response.body.size()));
      if (!head_only_) queued_ += response.body;
    } else if (response.status == 200) {
      Write(response.body);
    } else {
      Close();
    }
    EndReply();
  }

  void SetHeaders(std::string headers) { headers_ = std::move(headers); }
  void SetHeartbeat(std::string heartbeat) { heartbeat_ = std::move(heartbeat); }
  void SetOnDisconnect(std::function<void()> callback) { on_disconnect_ = std::move(callback); }

  // HTTP/1.0 has no chunks: there, a body of unknown length ends with the connection.
  void BeginBody(std::string_view content_type) {
    streaming_ = true;
    keep_alive_ = keep_alive_ && chunked_;
    QueueHead({.content_type = content_type,
               .headers = "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"},
              chunked_ ? "Transfer-Encoding: chunked\r\n" : "");
    Flush();
  }

  void Write(const std::string& data) {
    if (data.empty()) return;
    if (queued_.size() > site_.limits.max_unread_bytes) return Close();
    queued_ += chunked_ ? fmt::format("{:x}\r\n{}\r\n", data.size(), data) : data;
    Flush();
  }

  void EndReply() {
    if (phase_ == Phase::kClosed) return;
    if (streaming_ && chunked_) queued_ += "0\r\n\r\n";
    heartbeat_.clear();
    on_disconnect_ = nullptr;
    Enter(Phase::kFlushing);
    Flush();
  }

 private:
  enum class Phase { kIdle, kReceiving, kAnswering, kFlushing, kLingering, kClosed };

  void Enter(Phase phase) {
    phase_ = phase;
    phase_start_ = Clock::now();
  }

  void AwaitRequest() {
    Enter(Phase::kIdle);
    parser_.emplace();
    parser_->header_limit(site_.limits.max_header_bytes);
    parser_->body_limit(site_.limits.max_body_bytes);
    received_bytes_ = 0;
    headers_.clear();
    streaming_ = head_only_ = false;
  }

  // Waiting first lets all connections read into one buffer.
  void AwaitInput() {
    socket_.async_wait(Tcp::socket::wait_read, [self = shared_from_this()](SystemError error) {
      if (error) return self->Close();
      self->ReadInput();
    });
  }

  void ReadInput() {
    SystemError error;
    const size_t size = socket_.read_some(asio::buffer(site_.read_buffer), error);
    if (error && error != asio::error::would_block) return Close();
    const bool wanted = keep_alive_ || phase_ == Phase::kIdle || phase_ == Phase::kReceiving;
    if (wanted) input_.append(site_.read_buffer.data(), size);
    Parse();
    // Requests may be pipelined, but not without bound.
    if (input_.size() > site_.limits.max_body_bytes + site_.limits.max_header_bytes) Close();
    if (phase_ != Phase::kClosed) AwaitInput();
  }

  void Parse() {
    if (phase_ == Phase::kIdle) {
      input_.erase(0, input_.find_first_not_of("\r\n"));
      if (!input_.empty()) Enter(Phase::kReceiving);
    }
    size_t used = 0;
    while (phase_ == Phase::kReceiving && used < input_.size()) {
      const bool had_header = parser_->is_header_done();
      SystemError error;
      used += parser_->put(asio::buffer(input_) + used, error);
      if (error == http::error::need_more) break;
      if (error) return RefuseMalformed(error);
      if (parser_->is_done()) {
        Dispatch();
      } else if (!had_header && parser_->is_header_done() &&
                 boost::beast::iequals(parser_->get()[http::field::expect], "100-continue")) {
        queued_ += "HTTP/1.1 100 Continue\r\n\r\n";
        Flush();
      }
    }
    received_bytes_ += used;
    input_.erase(0, used);
  }

  void RefuseMalformed(SystemError error) {
    const HttpLimits& limits = site_.limits;
    if (error == http::error::body_limit) {
      Refuse(413, fmt::format("the body exceeds the limit of {} bytes", limits.max_body_bytes));
    } else if (error == http::error::header_limit) {
      Refuse(431, fmt::format("the headers exceed the limit of {} bytes", limits.max_header_bytes));
    } else {
      Refuse(400, "malformed HTTP request: " + error.message());
    }
  }

  void Refuse(int status, std::string_view message) {
    keep_alive_ = false;
    input_.clear();
    Send(site_.handler->Refusal(status, message));
  }

  void Dispatch();

  void QueueHead(const HttpResponse& response, std::string_view framing) {
    keep_alive_ = keep_alive_ && !site_.shutting_down;
    const auto reason = http::obsolete_reason(http::int_to_status(response.status));
    queued_ +=
        fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\nConnection: {}\r\n{}{}{}\r\n",
                    response.status, std::string(reason), response.content_type,
                    keep_alive_ ? "keep-alive" : "close", headers_, response.headers, framing);
  }

  // Whatever is queued during one write leaves together in the next.
  void Flush() {
    if (!sending_.empty()) return;
    if (!queued_.empty()) {
      sending_ = std::exchange(queued_, {});
      WriteFrom(0);
    } else if (phase_ == Phase::kFlushing && keep_alive_) {
      AwaitRequest();
      Parse();
    } else if (phase_ == Phase::kFlushing) {
      // Closing with unread input would reset the connection and could destroy the reply.
      SystemError ignored;
      socket_.shutdown(Tcp::socket::shutdown_send, ignored);
      Enter(Phase::kLingering);
    }
  }

  void WriteFrom(size_t offset) {
    last_write_ = Clock::now();
    socket_.async_write_some(asio::buffer(sending_) + offset,
                             [self = shared_from_this(), offset](SystemError error, size_t size) {
                               if (error) return self->Close();
                               self->OnWritten(offset + size);
                             });
  }

  void OnWritten(size_t offset) {
    if (offset < sending_.size()) return WriteFrom(offset);
    sending_.clear();
    Flush();
  }

  Site& site_;
  Tcp::socket socket_;
  Phase phase_ = Phase::kIdle;
  Clock::time_point phase_start_;

  std::string input_;
  std::optional<http::request_parser<http::string_body>> parser_;
  size_t received_bytes_ = 0;
  uint64_t request_number_ = 0;
  bool keep_alive_ = true;
  bool chunked_ = true;
  bool head_only_ = false;

  bool streaming_ = false;
  std::string headers_;
  std::string queued_;
  std::string sending_;
  Clock::time_point last_write_;
  std::string heartbeat_;
  std::function<void()> on_disconnect_;
};

// Carries calls from any thread to the socket thread.
class PostedReply : public HttpReply {
 public:
  PostedReply(asio::io_context& io, std::weak_ptr<Connection> connection, uint64_t request_number)
      : io_(io), connection_(std::move(connection)), request_number_(request_number) {}

  void SetHeaders(std::string headers) override {
    Post(
        [headers = std::move(headers)](Connection& connection) { connection.SetHeaders(headers); });
  }

  void Send(HttpResponse response) override {
    Post([response = std::move(response)](Connection& connection) { connection.Send(response); });
  }

  void PadWhileWaiting() override {
    Post([](Connection& connection) { connection.SetHeartbeat("\n"); });
  }

  void BeginStream(std::string heartbeat) override {
    Post([heartbeat = std::move(heartbeat)](Connection& connection) {
      connection.SetHeartbeat(heartbeat);
      connection.BeginBody("text/event-stream; charset=utf-8");
    });
  }

  void Write(std::string events) override {
    Post([events = std::move(events)](Connection& connection) { connection.Write(events); });
  }

  void EndStream() override {
    Post([](Connection& connection) { connection.EndReply(); });
  }

  void OnDisconnect(std::function<void()> callback) override {
    Post([callback](Connection& connection) { connection.SetOnDisconnect(callback); }, callback);
  }

 private:
  void Post(std::function<void(Connection&)> action, std::function<void()> if_gone = nullptr) {
    asio::post(io_, [action = std::move(action), if_gone = std::move(if_gone), weak = connection_,
                     number = request_number_] {
      const std::shared_ptr<Connection> connection = weak.lock();
      if (connection && connection->IsAnswering(number)) {
        action(*connection);
      } else if (if_gone) {
        if_gone();
      }
    });
  }

  asio::io_context& io_;
  std::weak_ptr<Connection> connection_;
  uint64_t request_number_;
};

void Connection::Dispatch() {
  http::request<http::string_body> message = parser_->release();
  keep_alive_ = message.keep_alive();
  chunked_ = message.version() >= 11;
  head_only_ = message.method() == http::verb::head;
  Enter(Phase::kAnswering);
  last_write_ = phase_start_;
  site_.handler->Handle(
      {.method = head_only_ ? "GET" : std::string(message.method_string()),
       .path = std::string(message.target().substr(0, message.target().find('?'))),
       .authorization = std::string(message[http::field::authorization]),
       .x_api_key = std::string(message["x-api-key"]),
       .origin = std::string(message[http::field::origin]),
       .access_control_request_headers =
           std::string(message[http::field::access_control_request_headers]),
       .body = std::move(message.body())},
      std::make_shared<PostedReply>(site_.io, weak_from_this(), ++request_number_));
}

}  // namespace

class HttpServer::Listener {
 public:
  Listener(const std::string& host, int port, const HttpLimits& limits)
      : site_{.limits = limits}, address_(fmt::format("{}:{}", host, port)) {
    SystemError error;
    const auto found =
        Tcp::resolver(site_.io).resolve(host, std::to_string(port), Tcp::resolver::passive, error);
    Require(error);
    // "localhost" has an address of each kind, and clients expect the IPv4 one.
    Tcp::endpoint endpoint = *found.begin();
    for (const auto& entry : found) {
      if (entry.endpoint().address().is_v4()) endpoint = entry;
    }
    acceptor_.open(endpoint.protocol(), error);
    Require(error);
    // Reuse is needed while connections of an earlier run linger. Otherwise it stays off until
    // Listen, because it would let another server bind too while this one loads its model.
    acceptor_.bind(endpoint, error);
    if (error) {
      acceptor_.set_option(Tcp::acceptor::reuse_address(true));
      acceptor_.bind(endpoint, error);
    }
    Require(error);
    port_ = acceptor_.local_endpoint().port();
  }

  int port() const { return port_; }

  void Listen() {
    SystemError error;
    acceptor_.set_option(Tcp::acceptor::reuse_address(true));
    acceptor_.listen(Tcp::acceptor::max_listen_connections, error);
    Require(error);
  }

  void OnTerminationSignal(std::function<void()> callback) {
    on_signal_ = std::move(callback);
    signals_.add(SIGINT);
    signals_.add(SIGTERM);
    AwaitSignal();
  }

  void Run(HttpHandler& handler) {
    site_.handler = &handler;
    Listen();
    Tick();
    site_.io.run();
  }

  void Shutdown(std::chrono::milliseconds grace) {
    asio::post(site_.io, [this, grace] {
      site_.shutting_down = true;
      deadline_ = Clock::now() + grace;
      SystemError ignored;
      acceptor_.close(ignored);
      timer_.cancel();
    });
  }

 private:
  void Require(SystemError error) const {
    if (!error) return;
    Fail(ErrorCode::kUnavailable, "cannot listen on {}: {}; choose another --host or --port",
         address_, error.message());
  }

  // After a failure, such as running out of file descriptors, the next tick tries again.
  void Accept() {
    accepting_ = true;
    acceptor_.async_accept([this](SystemError error, Tcp::socket socket) {
      accepting_ = false;
      if (site_.shutting_down) return;
      if (error) return Log(LogLevel::kWarning, "cannot accept a connection: {}", error.message());
      const auto connection = std::make_shared<Connection>(site_, std::move(socket));
      site_.connections.insert(connection);
      connection->Start();
      Accept();
    });
  }

  // One timer sweeps all connections, which is cheaper than rearming one for every token.
  void Tick() {
    const Clock::time_point now = Clock::now();
    const std::vector connections(site_.connections.begin(), site_.connections.end());
    for (const std::shared_ptr<Connection>& connection : connections) {
      now >= deadline_ ? connection->Close() : connection->Tick(now);
    }
    if (site_.shutting_down && site_.connections.empty()) return site_.io.stop();
    if (!site_.shutting_down && !accepting_) Accept();
    timer_.expires_after(std::min(kLongestTick, site_.limits.heartbeat_interval));
    timer_.async_wait([this](SystemError) { Tick(); });
  }

  void AwaitSignal() {
    signals_.async_wait([this](SystemError error, int) {
      if (error) return;
      on_signal_();
      AwaitSignal();
    });
  }

  Site site_;
  std::string address_;
  int port_ = 0;
  Tcp::acceptor acceptor_{site_.io};
  bool accepting_ = false;
  asio::steady_timer timer_{site_.io};
  Clock::time_point deadline_ = Clock::time_point::max();
  asio::signal_set signals_{site_.io};
  std::function<void()> on_signal_;
};

HttpServer::HttpServer(const std::string& host, int port, const HttpLimits& limits)
    : listener_(std::make_unique<Listener>(host, port, limits)) {}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return listener_->port(); }

void HttpServer::Listen() { listener_->Listen(); }

void HttpServer::OnTerminationSignal(std::function<void()> callback) {
  listener_->OnTerminationSignal(std::move(callback));
}

void HttpServer::Run(HttpHandler& handler) { listener_->Run(handler); }

void HttpServer::Shutdown(std::chrono::milliseconds grace) { listener_->Shutdown(grace); }

}  // namespace hadal
