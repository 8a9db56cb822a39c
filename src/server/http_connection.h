// One client's requests and replies, whatever socket carries them. Only the socket thread uses it.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>

#include "server/http.h"
#include "server/http_parser.h"

namespace hadal {

class HttpConnection;

// What the connections of one server have in common.
struct HttpSite {
  // Drops the connections that hold most, until the rest are within the limit.
  void LimitArrivingBytes();
  void LimitLeavingBytes();
  // Closes the connection that is least missed, if any can be spared.
  bool MakeRoom();

  HttpLimits limits;
  HttpHandler* handler = nullptr;
  bool shutting_down = false;
  std::unordered_set<std::shared_ptr<HttpConnection>> connections;
  size_t arriving_bytes = 0;
};

// Reads all the time, also while a reply is being made: that is how a disconnect is seen at once.
class HttpConnection : public std::enable_shared_from_this<HttpConnection> {
 public:
  using Clock = std::chrono::steady_clock;

  HttpConnection(HttpSite& site, std::string client) : site_(site), client_(std::move(client)) {}
  virtual ~HttpConnection() = default;

  // Enforces time-outs and sends heartbeats.
  void Tick(Clock::time_point now);
  // Answers in the handler's place, and then ends the connection.
  void Refuse(int status, std::string_view message);
  void Close();

  // As in HttpReply. Call them only while IsAnswering.
  bool IsAnswering(uint64_t request_number) const;
  void SetHeaders(std::string headers) { headers_ = std::move(headers); }
  void SetHeartbeat(std::string heartbeat) { heartbeat_ = std::move(heartbeat); }
  void SetOnDisconnect(std::function<void()> callback) { on_disconnect_ = std::move(callback); }
  void Send(HttpResponse response);
  void BeginBody(std::string_view content_type);
  void Write(std::string data);
  void EndReply();

 protected:
  bool is_closed() const { return phase_ == Phase::kClosed; }
  void OnRead(std::string_view bytes);
  void OnWritten(size_t size);

 private:
  friend struct HttpSite;
  enum class Phase { kIdle, kReceiving, kAnswering, kFlushing, kLingering, kClosed };

  // Writes some of `bytes` later, and then calls OnWritten or Close.
  virtual void WriteSome(std::string_view bytes) = 0;
  virtual void EndWriting() = 0;
  virtual void CloseSocket() = 0;
  virtual std::shared_ptr<HttpReply> NewReply(uint64_t request_number) = 0;

  void Enter(Phase phase);
  void Parse();
  void AwaitBody();
  void Dispatch();
  void SendLast(HttpResponse response);
  void DropInput();
  void CountInput();
  void QueueHead(const HttpResponse& response, std::string_view framing);
  void Queue(std::string bytes);
  void Flush();

  HttpSite& site_;
  const std::string client_;
  Phase phase_ = Phase::kIdle;
  Clock::time_point phase_start_ = Clock::now();

  std::string input_;
  size_t parsed_bytes_ = 0;           // Of `input_`.
  std::optional<HttpParser> parser_;  // While receiving.
  size_t received_bytes_ = 0;         // Of this request.
  size_t arriving_bytes_ = 0;         // Its part of the site's.
  Clock::time_point last_read_ = Clock::now();
  uint64_t request_number_ = 0;
  HttpFraming framing_;

  bool streaming_ = false;
  std::string headers_;
  std::deque<std::string> output_;  // The first is being written.
  size_t written_bytes_ = 0;        // Of that one.
  size_t leaving_bytes_ = 0;        // Of all of them.
  bool writing_ = false;
  Clock::time_point last_write_;
  std::string heartbeat_;
  std::function<void()> on_disconnect_;
};

}  // namespace hadal
