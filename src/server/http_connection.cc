#include "server/http_connection.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace hadal {
namespace {

constexpr size_t kSlowestBytesPerSecond = 16 << 10;
constexpr auto kLinger = std::chrono::seconds(2);
// Smaller pieces of a reply leave together, and larger ones are never copied.
constexpr size_t kJoinedBytes = 64 << 10;

}  // namespace

void HttpSite::LimitArrivingBytes() {
  while (arriving_bytes > limits.max_arriving_bytes) {
    const std::shared_ptr<HttpConnection> largest = *std::ranges::max_element(
        connections, {}, [](const auto& connection) { return connection->arriving_bytes_; });
    if (arriving_bytes - largest->arriving_bytes_ <= limits.max_arriving_bytes) return;
    if (largest->phase_ == HttpConnection::Phase::kReceiving) {
      largest->Refuse(429, "too many large requests are arriving at once; try again");
    } else {
      largest->Close();
    }
  }
}

void HttpSite::LimitLeavingBytes() {
  size_t bytes = 0;
  for (const auto& connection : connections) bytes += connection->leaving_bytes_;
  while (bytes > limits.max_leaving_bytes) {
    const std::shared_ptr<HttpConnection> largest = *std::ranges::max_element(
        connections, {}, [](const auto& connection) { return connection->leaving_bytes_; });
    bytes -= largest->leaving_bytes_;
    if (bytes > limits.max_leaving_bytes) largest->Close();
  }
}

bool HttpSite::MakeRoom() {
  using Phase = HttpConnection::Phase;
  // Those that are done go first, then idle ones, then stalled requests; and of each the oldest.
  const auto worth = [](const std::shared_ptr<HttpConnection>& connection) {
    constexpr Phase kOrder[] = {Phase::kLingering, Phase::kIdle, Phase::kReceiving};
    return std::pair(std::ranges::find(kOrder, connection->phase_) - std::begin(kOrder),
                     std::max(connection->last_read_, connection->phase_start_));
  };
  const auto silent_since = HttpConnection::Clock::now() - limits.yielding_silence;
  std::shared_ptr<HttpConnection> least;
  for (const auto& connection : connections) {
    const Phase phase = connection->phase_;
    const bool is_waited_for = phase == Phase::kIdle || phase == Phase::kReceiving;
    const bool can_go =
        phase == Phase::kLingering || (is_waited_for && worth(connection).second <= silent_since);
    if (can_go && (least == nullptr || worth(connection) < worth(least))) least = connection;
  }
  if (least != nullptr) least->Close();
  return least != nullptr;
}

void HttpConnection::Tick(Clock::time_point now) {
  const HttpLimits& limits = site_.limits;
  const auto elapsed = now - phase_start_;
  if (writing_) {
    if (now - last_write_ > limits.client_timeout) Close();
  } else if (phase_ == Phase::kIdle) {
    if (elapsed > limits.idle_timeout || site_.shutting_down) Close();
  } else if (phase_ == Phase::kReceiving) {
    const std::chrono::seconds earned(received_bytes_ / kSlowestBytesPerSecond);
    if (elapsed > limits.client_timeout + earned || now - last_read_ > limits.client_timeout) {
      Refuse(408, "the request arrived too slowly");
    }
  } else if (phase_ == Phase::kLingering) {
    // Many clients read their answer only once they have sent the whole body.
    const auto silence = now - std::max(last_read_, phase_start_);
    if (silence > kLinger || elapsed > kLinger + limits.client_timeout) Close();
  } else if (!heartbeat_.empty() && now - last_write_ >= limits.heartbeat_interval) {
    if (!streaming_) BeginBody("application/json");
    Write(heartbeat_);
  }
}

void HttpConnection::Refuse(int status, std::string_view message) {
  const HttpRequest unread = {.client = client_};
  SendLast(site_.handler->Refusal(parser_ ? parser_->request() : unread, status, message));
}

void HttpConnection::Close() {
  if (std::exchange(phase_, Phase::kClosed) == Phase::kClosed) return;
  CloseSocket();
  if (parser_ && parser_->has_head()) site_.handler->Refusal(parser_->request(), kClientLeft, "");
  DropInput();
  heartbeat_.clear();
  if (on_disconnect_) std::exchange(on_disconnect_, nullptr)();
  site_.connections.erase(shared_from_this());
}

bool HttpConnection::IsAnswering(uint64_t request_number) const {
  return phase_ == Phase::kAnswering && request_number == request_number_;
}

void HttpConnection::Send(HttpResponse response) {
  if (!streaming_) {
    QueueHead(response, fmt::format("Content-Length: {}\r\n", response.body.size()));
    if (!framing_.head_only) Queue(std::move(response.body));
  } else if (response.status == 200) {
    Write(std::move(response.body));
  } else {
    Close();
  }
  EndReply();
}

// HTTP/1.0 has no chunks: there, a body of unknown length ends with the connection.
void HttpConnection::BeginBody(std::string_view content_type) {
  streaming_ = true;
  framing_.keep_alive = framing_.keep_alive && framing_.takes_chunks;
  QueueHead({.content_type = content_type,
             .headers = "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"},
            framing_.takes_chunks ? "Transfer-Encoding: chunked\r\n" : "");
  Flush();
}

void HttpConnection::Write(std::string data) {
  if (data.empty()) return;
  const size_t being_written = output_.empty() ? 0 : output_.front().size();
  if (leaving_bytes_ - being_written > site_.limits.max_unread_bytes) return Close();
  if (framing_.takes_chunks) Queue(fmt::format("{:x}\r\n", data.size()));
  Queue(std::move(data));
  if (framing_.takes_chunks) Queue("\r\n");
  Flush();
}

void HttpConnection::EndReply() {
  if (phase_ == Phase::kClosed) return;
  if (streaming_ && framing_.takes_chunks) Queue("0\r\n\r\n");
  heartbeat_.clear();
  on_disconnect_ = nullptr;
  Enter(Phase::kFlushing);
  Flush();
}

void HttpConnection::OnRead(std::string_view bytes) {
  last_read_ = Clock::now();
  if (!framing_.keep_alive && phase_ != Phase::kReceiving) return;
  input_ += bytes;
  Parse();
  // Requests may be pipelined, but not without bound.
  const HttpLimits& limits = site_.limits;
  if (input_.size() - parsed_bytes_ > limits.max_body_bytes + limits.max_header_bytes) Close();
  site_.LimitArrivingBytes();
}

void HttpConnection::OnWritten(size_t size) {
  writing_ = false;
  written_bytes_ += size;
  if (written_bytes_ == output_.front().size()) {
    leaving_bytes_ -= std::exchange(written_bytes_, 0);
    output_.pop_front();
  }
  Flush();
}

void HttpConnection::Enter(Phase phase) {
  phase_ = phase;
  phase_start_ = Clock::now();
}

void HttpConnection::Parse() {
  if (phase_ == Phase::kIdle) {
    parsed_bytes_ = std::min(input_.find_first_not_of("\r\n", parsed_bytes_), input_.size());
    if (parsed_bytes_ < input_.size()) {
      Enter(Phase::kReceiving);
      last_read_ = phase_start_;
      parser_.emplace(site_.limits, client_);
      received_bytes_ = 0;
    }
  }
  if (phase_ == Phase::kReceiving) {
    const bool had_head = parser_->has_head();
    try {
      const size_t used = parser_->Put(std::string_view(input_).substr(parsed_bytes_));
      parsed_bytes_ += used;
      received_bytes_ += used;
    } catch (const HttpParser::Refusal& refusal) {
      return Refuse(refusal.status, refusal.message);
    }
    if (parser_->done()) {
      Dispatch();
    } else if (!had_head && parser_->has_head()) {
      AwaitBody();
    }
  }
  // Moving the rest only when it is the smaller part keeps a long pipeline linear.
  if (2 * parsed_bytes_ > input_.size()) {
    input_.substr(std::exchange(parsed_bytes_, 0)).swap(input_);
  }
  CountInput();
}

void HttpConnection::AwaitBody() {
  if (std::optional<HttpResponse> answer = site_.handler->Screen(parser_->request())) {
    SendLast(std::move(*answer));
  } else if (parser_->framing().expects_continue) {
    Queue("HTTP/1.1 100 Continue\r\n\r\n");
    Flush();
  }
}

void HttpConnection::Dispatch() {
  framing_ = parser_->framing();
  HttpRequest request = std::move(parser_->request());
  parser_.reset();
  Enter(Phase::kAnswering);
  last_write_ = phase_start_;
  site_.handler->Handle(std::move(request), NewReply(++request_number_));
}

void HttpConnection::SendLast(HttpResponse response) {
  framing_.keep_alive = false;
  DropInput();
  Send(std::move(response));
}

void HttpConnection::DropInput() {
  parser_.reset();
  std::string().swap(input_);
  parsed_bytes_ = 0;
  CountInput();
}

void HttpConnection::CountInput() {
  const size_t bytes = input_.size() + (parser_ ? parser_->request().body.size() : 0);
  site_.arriving_bytes += bytes - std::exchange(arriving_bytes_, bytes);
}

void HttpConnection::QueueHead(const HttpResponse& response, std::string_view framing) {
  framing_.keep_alive = framing_.keep_alive && !site_.shutting_down;
  Queue(fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\nConnection: {}\r\n{}{}{}\r\n",
                    response.status, HttpReason(response.status), response.content_type,
                    framing_.keep_alive ? "keep-alive" : "close", headers_, response.headers,
                    framing));
}

void HttpConnection::Queue(std::string bytes) {
  if (bytes.empty()) return;
  leaving_bytes_ += bytes.size();
  const bool has_open_piece = output_.size() > (writing_ ? 1 : 0);
  if (has_open_piece && output_.back().size() + bytes.size() <= kJoinedBytes) {
    output_.back() += bytes;
  } else {
    output_.push_back(std::move(bytes));
  }
}

void HttpConnection::Flush() {
  if (writing_ || phase_ == Phase::kClosed) return;
  if (!output_.empty()) {
    writing_ = true;
    last_write_ = Clock::now();
    WriteSome(std::string_view(output_.front()).substr(written_bytes_));
  } else if (phase_ == Phase::kFlushing && framing_.keep_alive) {
    Enter(Phase::kIdle);
    framing_ = {};
    headers_.clear();
    streaming_ = false;
    Parse();
  } else if (phase_ == Phase::kFlushing) {
    // Closing with unread input would reset the connection and could destroy the reply.
    EndWriting();
    Enter(Phase::kLingering);
  }
}

}  // namespace hadal
