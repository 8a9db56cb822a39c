// The only source file that includes Asio's sockets.
#include "server/http.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <netdb.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdint>
#include <new>
#include <utility>
#include <vector>

// After <utility>, which Asio 1.74 uses without including.
#include <boost/asio/basic_socket_acceptor.hpp>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>

#include "base/error.h"
#include "base/log.h"
#include "server/http_connection.h"

namespace hadal {
namespace {

namespace asio = boost::asio;
using AnyStream = asio::generic::stream_protocol;
using Tcp = asio::ip::tcp;
using AsioError = boost::system::error_code;

constexpr auto kLongestTick = std::chrono::milliseconds(250);
constexpr auto kWarningInterval = std::chrono::minutes(1);

struct SocketSite : HttpSite {
  // The connections hold sockets, which must go before the context.
  ~SocketSite() { connections.clear(); }

  // If it were told that one thread runs it, other threads' calls could overtake that thread's.
  asio::io_context io;
  std::array<char, 64 << 10> read_buffer{};
};

// One client that takes the last memory loses only its own connection.
template <typename Action>
void CloseIfOutOfMemory(HttpConnection& connection, const Action& action) {
  try {
    action();
  } catch (const std::bad_alloc&) {
    connection.Close();
  }
}

// Carries calls from any thread to the socket thread.
class PostedReply : public HttpReply {
 public:
  PostedReply(asio::io_context& io, std::weak_ptr<HttpConnection> connection, uint64_t number)
      : io_(io), connection_(std::move(connection)), request_number_(number) {}

  void SetHeaders(std::string headers) override {
    Post([headers = std::move(headers)](HttpConnection& to) { to.SetHeaders(headers); });
  }

  void Send(HttpResponse response) override {
    Post([whole = std::move(response)](HttpConnection& to) mutable { to.Send(std::move(whole)); });
  }

  void PadWhileWaiting() override {
    Post([](HttpConnection& to) { to.SetHeartbeat("\n"); });
  }

  void BeginStream(std::string heartbeat) override {
    Post([heartbeat = std::move(heartbeat)](HttpConnection& to) {
      to.SetHeartbeat(heartbeat);
      to.BeginBody("text/event-stream; charset=utf-8");
    });
  }

  void Write(std::string events) override {
    if (events.empty()) return;
    Post([events = std::move(events)](HttpConnection& to) mutable { to.Write(std::move(events)); });
  }

  void EndStream() override {
    Post([](HttpConnection& to) { to.EndReply(); });
  }

  void OnDisconnect(std::function<void()> callback) override {
    Post([callback](HttpConnection& to) { to.SetOnDisconnect(callback); }, callback);
  }

 private:
  void Post(std::function<void(HttpConnection&)> action, std::function<void()> if_gone = nullptr) {
    asio::post(io_, [action = std::move(action), if_gone = std::move(if_gone), weak = connection_,
                     number = request_number_] {
      const std::shared_ptr<HttpConnection> connection = weak.lock();
      if (connection && connection->IsAnswering(number)) {
        CloseIfOutOfMemory(*connection, [&] { action(*connection); });
      } else if (if_gone) {
        if_gone();
      }
    });
  }

  asio::io_context& io_;
  std::weak_ptr<HttpConnection> connection_;
  uint64_t request_number_;
};

class SocketConnection final : public HttpConnection {
 public:
  SocketConnection(SocketSite& site, AnyStream::socket socket, std::string client)
      : HttpConnection(site, std::move(client)), site_(site), socket_(std::move(socket)) {
    AsioError ignored;
    socket_.set_option(Tcp::no_delay(true), ignored);
    socket_.non_blocking(true, ignored);
  }

  // Waiting first lets all connections read into one buffer.
  void AwaitInput() {
    socket_.async_wait(AnyStream::socket::wait_read, [self = Self()](AsioError error) {
      if (error || self->is_closed()) return self->Close();
      CloseIfOutOfMemory(*self, [&] { self->ReadInput(); });
    });
  }

 private:
  std::shared_ptr<SocketConnection> Self() {
    return std::static_pointer_cast<SocketConnection>(shared_from_this());
  }

  void ReadInput() {
    AsioError error;
    const size_t size = socket_.read_some(asio::buffer(site_.read_buffer), error);
    if (error && error != asio::error::would_block) return Close();
    OnRead({site_.read_buffer.data(), size});
    if (!is_closed()) AwaitInput();
  }

  void WriteSome(std::string_view bytes) override {
    socket_.async_write_some(asio::const_buffer(bytes.data(), bytes.size()),
                             [self = Self()](AsioError error, size_t size) {
                               if (error) return self->Close();
                               CloseIfOutOfMemory(*self, [&] { self->OnWritten(size); });
                             });
  }

  void EndWriting() override {
    AsioError ignored;
    socket_.shutdown(AnyStream::socket::shutdown_send, ignored);
  }

  void CloseSocket() override {
    AsioError ignored;
    socket_.close(ignored);
  }

  std::shared_ptr<HttpReply> NewReply(uint64_t request_number) override {
    return std::make_shared<PostedReply>(site_.io, weak_from_this(), request_number);
  }

  SocketSite& site_;
  AnyStream::socket socket_;
};

// The host and the port in numbers. Both are empty for a Unix socket.
std::pair<std::string, std::string> NamesOf(const AnyStream::endpoint& endpoint) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (endpoint.protocol().family() != AF_UNIX) {
    getnameinfo(endpoint.data(), endpoint.size(), host.data(), host.size(), port.data(),
                port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  }
  return {host.data(), port.data()};
}

}  // namespace

class HttpServer::Listener {
 public:
  Listener(const std::string& host, int port, const HttpLimits& limits)
      : address_(fmt::format("{}:{}", host, port)), flags_("--host or --port") {
    site_.limits = limits;
    AsioError error;
    const auto found =
        Tcp::resolver(site_.io).resolve(host, std::to_string(port), Tcp::resolver::passive, error);
    Require(error);
    // "localhost" has an address of each kind, and clients expect the IPv4 one.
    Tcp::endpoint endpoint = *found.begin();
    for (const auto& entry : found) {
      if (entry.endpoint().address().is_v4()) endpoint = entry;
    }
    Listen(endpoint);
    port_ = std::stoi(NamesOf(acceptor_.local_endpoint()).second);
  }

  Listener(const std::filesystem::path& file, const HttpLimits& limits)
      : address_(file.string()), flags_("--uds") {
    site_.limits = limits;
    if (address_.size() >= sizeof(sockaddr_un::sun_path)) Require(asio::error::name_too_long);
    const AnyStream::endpoint endpoint = asio::local::stream_protocol::endpoint(address_);
    // A server that was killed leaves its file behind.
    std::error_code ignored;
    if (std::filesystem::is_socket(file, ignored)) {
      AsioError error;
      AnyStream::socket(site_.io).connect(endpoint, error);
      if (error == asio::error::connection_refused) std::filesystem::remove(file, ignored);
    }
    Listen(endpoint);
    socket_file_ = file;
  }

  ~Listener() {
    StopListening();
    if (spare_descriptor_ >= 0) close(spare_descriptor_);
  }

  int port() const { return port_; }

  void OnTerminationSignal(std::function<void()> callback) {
    on_signal_ = std::move(callback);
    signals_.add(SIGINT);
    signals_.add(SIGTERM);
    struct sigaction hang_up = {};
    sigaction(SIGHUP, nullptr, &hang_up);
    if (hang_up.sa_handler != SIG_IGN) signals_.add(SIGHUP);
    AwaitSignal();
  }

  void Run(HttpHandler& handler) {
    const bool is_first = std::exchange(site_.handler, &handler) == nullptr;
    site_.io.restart();
    if (is_first) Tick();
    site_.io.run();
  }

  void Suspend() {
    asio::post(site_.io, [this] { site_.io.stop(); });
  }

  void Shutdown(std::chrono::milliseconds grace) {
    asio::post(site_.io, [this, grace] {
      site_.shutting_down = true;
      deadline_ = Clock::now() + grace;
      StopListening();
      timer_.cancel();
    });
  }

 private:
  using Clock = std::chrono::steady_clock;

  void Require(AsioError error) const {
    if (!error) return;
    Fail(ErrorCode::kUnavailable, "cannot listen on {}: {}; choose another {}", address_,
         error.message(), flags_);
  }

  void Listen(const AnyStream::endpoint& endpoint) {
    AsioError error;
    acceptor_.open(endpoint.protocol(), error);
    // Connections of an earlier run may linger.
    if (!error) acceptor_.set_option(asio::socket_base::reuse_address(true), error);
    if (!error) acceptor_.bind(endpoint, error);
    if (!error) acceptor_.listen(asio::socket_base::max_listen_connections, error);
    if (!error) acceptor_.non_blocking(true, error);
    Require(error);
  }

  void StopListening() {
    AsioError ignored;
    acceptor_.close(ignored);
    if (!socket_file_.empty()) unlink(std::exchange(socket_file_, {}).c_str());
  }

  // It waits before it accepts, because without a free descriptor accepting fails even when there
  // is no client. After a failure, the next tick tries again.
  void AwaitClient() {
    awaiting_client_ = true;
    acceptor_.async_wait(asio::socket_base::wait_read, [this](AsioError error) {
      awaiting_client_ = false;
      if (!error && !site_.shutting_down && Accept()) AwaitClient();
    });
  }

  bool Accept() {
    // A descriptor is kept back, so that a client can be told when no other is left.
    if (spare_descriptor_ < 0) spare_descriptor_ = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (spare_descriptor_ < 0 && site_.MakeRoom()) return true;
    AnyStream::socket socket(site_.io);
    AnyStream::endpoint peer;
    AsioError error;
    acceptor_.accept(socket, peer, error);
    bool is_full = false;
    if (error == asio::error::no_descriptors) {
      Warn("the limit of open files has been reached; raise it with ulimit -n or LimitNOFILE");
      if (site_.MakeRoom()) return true;
      is_full = true;
      if (spare_descriptor_ >= 0) close(std::exchange(spare_descriptor_, -1));
      acceptor_.accept(socket, peer, error);
    }
    if (error == asio::error::would_block || error == asio::error::connection_aborted) return true;
    if (error) {
      Warn("cannot accept a connection: " + error.message());
      return false;
    }
    const size_t num_open = site_.connections.size();
    is_full = is_full || (num_open >= site_.limits.max_connections && !site_.MakeRoom());
    const auto connection =
        std::make_shared<SocketConnection>(site_, std::move(socket), NamesOf(peer).first);
    site_.connections.insert(connection);
    connection->AwaitInput();
    if (is_full) {
      connection->Refuse(503,
                         fmt::format("the server is at its limit of {} connections", num_open));
    }
    return true;
  }

  void Warn(const std::string& message) {
    if (Clock::now() < next_warning_) return;
    next_warning_ = Clock::now() + kWarningInterval;
    LogLine(LogLevel::kWarning, message);
  }

  // One timer sweeps all connections, which is cheaper than rearming one for every token.
  void Tick() {
    const Clock::time_point now = Clock::now();
    const std::vector connections(site_.connections.begin(), site_.connections.end());
    for (const std::shared_ptr<HttpConnection>& connection : connections) {
      now >= deadline_ ? connection->Close() : connection->Tick(now);
    }
    site_.LimitLeavingBytes();
    if (site_.shutting_down && site_.connections.empty()) return site_.io.stop();
    if (!site_.shutting_down && !awaiting_client_) AwaitClient();
    timer_.expires_after(std::min(kLongestTick, site_.limits.heartbeat_interval));
    timer_.async_wait([this](AsioError) { Tick(); });
  }

  void AwaitSignal() {
    signals_.async_wait([this](AsioError error, int) {
      if (error) return;
      on_signal_();
      AwaitSignal();
    });
  }

  SocketSite site_;
  std::string address_;
  const char* flags_;  // That choose the address.
  int port_ = 0;
  std::filesystem::path socket_file_;
  asio::basic_socket_acceptor<AnyStream> acceptor_{site_.io};
  bool awaiting_client_ = false;
  int spare_descriptor_ = -1;
  Clock::time_point next_warning_;
  asio::steady_timer timer_{site_.io};
  Clock::time_point deadline_ = Clock::time_point::max();
  asio::signal_set signals_{site_.io};
  std::function<void()> on_signal_;
};

HttpServer::HttpServer(const std::string& host, int port, const HttpLimits& limits)
    : listener_(std::make_unique<Listener>(host, port, limits)) {}

HttpServer::HttpServer(const std::filesystem::path& socket_file, const HttpLimits& limits)
    : listener_(std::make_unique<Listener>(socket_file, limits)) {}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return listener_->port(); }

void HttpServer::OnTerminationSignal(std::function<void()> callback) {
  listener_->OnTerminationSignal(std::move(callback));
}

void HttpServer::Run(HttpHandler& handler) { listener_->Run(handler); }

void HttpServer::Suspend() { listener_->Suspend(); }

void HttpServer::Shutdown(std::chrono::milliseconds grace) { listener_->Shutdown(grace); }

}  // namespace hadal
