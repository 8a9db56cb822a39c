#include "server/http.h"

#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "base/testing/errors.h"
#include "server/testing/client.h"

namespace hadal {
namespace {

using namespace std::chrono_literals;

// Echoes every request but one to /held, whose reply the test makes itself.
class HttpTest : public testing::Test, public HttpHandler {
 protected:
  ~HttpTest() override {
    server_->Shutdown(0ms);
    thread_.join();
  }

  int Start(const HttpLimits& limits = {}) {
    server_.emplace("127.0.0.1", 0, limits);
    thread_ = std::thread([this] { server_->Run(*this); });
    return server_->port();
  }

  std::shared_ptr<HttpReply> Hold(const TestClient& client, std::string_view version = "1.1") {
    client.SendRaw(fmt::format("GET /held HTTP/{}\r\n\r\n", version));
    return held_.get_future().get();
  }

  void Handle(HttpRequest request, std::shared_ptr<HttpReply> reply) override {
    if (request.path == "/held") return held_.set_value(reply);
    if (request.path == "/worker") {
      reply->SetHeaders("First: 1\r\n");
      return std::thread([&] { reply->Send({}); }).join();
    }
    reply->Send({.body = request.path + " " + request.body});
  }

  std::optional<HttpResponse> Screen(const HttpRequest& head) override {
    if (head.path != "/locked") return std::nullopt;
    return HttpResponse{.status = 401};
  }

  HttpResponse Refusal(const HttpRequest& /*head*/, int status, std::string_view message) override {
    return {.status = status, .body = std::string(message)};
  }

  std::optional<HttpServer> server_;
  std::thread thread_;
  std::promise<std::shared_ptr<HttpReply>> held_;
  std::promise<void> disconnected_;
};

TEST_F(HttpTest, AnswersPipelinedRequestsInOrderOnOneConnection) {
  TestClient client(Start());
  client.Send("POST", "/a?beta=true", "1");
  client.SendRaw("\r\nPOST /b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n2\r\n0\r\n\r\n");
  client.Send("GET", "/c", "", "Connection: close\r\n");
  EXPECT_EQ(client.Receive().body, "/a 1");
  EXPECT_EQ(client.Receive().body, "/b 2");
  EXPECT_EQ(client.Receive().body, "/c ");
  EXPECT_TRUE(client.AwaitEnd());
}

TEST_F(HttpTest, AWorkerDoesNotOvertakeTheSocketThread) {
  TestClient client(Start());
  client.Send("GET", "/worker");
  EXPECT_NE(client.Receive().head.find("First: 1"), std::string::npos);
}

TEST_F(HttpTest, AsksForTheBodyWhenTheClientExpectsIt) {
  TestClient client(Start());
  client.SendRaw("POST /a HTTP/1.1\r\nContent-Length: 2\r\nExpect: 100-Continue\r\n\r\n");
  EXPECT_EQ(client.Receive().status, 100);
  client.SendRaw("hi");
  EXPECT_EQ(client.Receive().body, "/a hi");
}

TEST_F(HttpTest, RefusesMalformedAndOversizedRequestsAndServesTheNext) {
  const int port = Start({.max_header_bytes = 200, .max_body_bytes = 100});
  const std::string filler(300, 'x');
  const std::pair<std::string, int> cases[] = {
      {"hello there\r\n\r\n", 400},
      {"POST / HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400},
      {"POST / HTTP/1.1\r\nContent-Length: 300\r\n\r\n" + filler, 413},
      {"POST / HTTP/1.1\r\nContent-Length: 300\r\nExpect: 100-continue\r\n\r\n", 413},
      {"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n12c\r\n" + filler, 413},
      {"GET / HTTP/1.1\r\nName: " + filler + "\r\n\r\n", 431}};
  for (const auto& [request, status] : cases) {
    TestClient client(port);
    client.SendRaw(request);
    EXPECT_EQ(client.Receive().status, status) << request;
    EXPECT_TRUE(client.AwaitEnd());
  }
  TestClient client(port);
  client.Send("POST", "/", std::string(100, 'x'));
  EXPECT_EQ(client.Receive().status, 200);
}

TEST_F(HttpTest, GivesUpOnSlowAndIdleClients) {
  const int port = Start({.client_timeout = 20ms, .idle_timeout = 500ms});
  TestClient slow(port);
  slow.SendRaw("POST / HTTP/1.1\r\nContent-Length: 5\r\n\r\nab");
  TestClient idle(port);
  EXPECT_EQ(slow.Receive().status, 408);
  EXPECT_TRUE(idle.AwaitEnd());
}

TEST_F(HttpTest, RefusesConnectionsBeyondTheLimit) {
  const int port = Start({.max_connections = 1, .yielding_silence = 0ms});
  const TestClient first(port);
  const std::shared_ptr<HttpReply> reply = Hold(first);
  EXPECT_EQ(TestClient(port).Receive().status, 503);
}

TEST_F(HttpTest, AtTheLimitAnIdleConnectionMakesRoom) {
  const int port = Start({.max_connections = 1, .yielding_silence = 0ms});
  TestClient idle(port);
  TestClient next(port);
  next.Send("GET", "/a");
  EXPECT_EQ(next.Receive().status, 200);
  EXPECT_TRUE(idle.AwaitEnd());
}

TEST_F(HttpTest, ARequestThatIsScreenedOutIsAnsweredBeforeItsBody) {
  const int port = Start();
  const std::string body(8 << 20, 'x');
  for (const bool sends_body : {false, true}) {
    TestClient client(port);
    client.SendRaw(fmt::format("POST /locked HTTP/1.1\r\nContent-Length: {}\r\n\r\n", body.size()));
    if (sends_body) client.SendRaw(body);
    EXPECT_EQ(client.Receive().status, 401);
  }
}

TEST_F(HttpTest, OfTooManyUploadsTheLargestIsDropped) {
  const int port = Start({.max_arriving_bytes = 1000});
  TestClient large(port);
  TestClient small(port);
  large.SendRaw("POST /a HTTP/1.1\r\nContent-Length: 9000\r\n\r\n" + std::string(5000, 'x'));
  small.SendRaw("POST /a HTTP/1.1\r\nContent-Length: 2001\r\n\r\n" + std::string(2000, 'x'));
  EXPECT_EQ(large.Receive().status, 429);
  small.SendRaw("x");
  EXPECT_EQ(small.Receive().status, 200);
}

TEST_F(HttpTest, ALongPipelineIsAnsweredInOrder) {
  TestClient client(Start());
  std::string requests;
  for (int i = 0; i < 2000; ++i) requests += fmt::format("GET /{} HTTP/1.1\r\n\r\n", i);
  client.SendRaw(requests);
  for (int i = 0; i < 2000; ++i) ASSERT_EQ(client.Receive().body, fmt::format("/{} ", i));
}

TEST_F(HttpTest, NoticesADisconnectWithoutWriting) {
  std::optional<TestClient> client(Start());
  const std::shared_ptr<HttpReply> reply = Hold(*client);
  client.reset();
  reply->OnDisconnect([this] { disconnected_.set_value(); });
  EXPECT_EQ(disconnected_.get_future().wait_for(60s), std::future_status::ready);
}

TEST_F(HttpTest, DropsAReaderThatFallsBehindAndServesOthers) {
  const int port = Start({.max_unread_bytes = 1 << 20});
  const TestClient stuck(port);
  const std::shared_ptr<HttpReply> reply = Hold(stuck);
  reply->OnDisconnect([this] { disconnected_.set_value(); });
  reply->BeginStream("");
  for (int i = 0; i < 32; ++i) reply->Write(std::string(1 << 20, 'x'));
  TestClient other(port);
  other.Send("GET", "/a");
  EXPECT_EQ(other.Receive().status, 200);
  EXPECT_EQ(disconnected_.get_future().wait_for(60s), std::future_status::ready);
}

TEST_F(HttpTest, SilentStreamsGetHeartbeatsAndTheConnectionIsReused) {
  TestClient client(Start({.heartbeat_interval = 10ms}));
  const std::shared_ptr<HttpReply> reply = Hold(client);
  reply->BeginStream("beat;");
  ASSERT_TRUE(client.Await("beat;"));
  reply->EndStream();
  reply->Write("late");
  EXPECT_TRUE(client.Receive().complete);
  client.Send("GET", "/a");
  EXPECT_EQ(client.Receive().body, "/a ");
}

TEST_F(HttpTest, AFailureAfterPaddingIsNotPassedOffAsSuccess) {
  TestClient client(Start({.heartbeat_interval = 10ms}));
  const std::shared_ptr<HttpReply> reply = Hold(client);
  reply->PadWhileWaiting();
  ASSERT_TRUE(client.Await("1\r\n\n\r\n"));
  reply->Send({.status = 503, .body = "{}"});
  EXPECT_FALSE(client.Receive().complete);
}

TEST_F(HttpTest, StreamsToHttp10WithoutChunks) {
  TestClient client(Start());
  const std::shared_ptr<HttpReply> reply = Hold(client, "1.0");
  reply->BeginStream("");
  reply->Write("event");
  reply->EndStream();
  EXPECT_EQ(client.Receive().body, "event");
}

TEST_F(HttpTest, ShutdownLetsOpenRepliesFinish) {
  const int port = Start();
  TestClient idle(port);
  TestClient busy(port);
  const std::shared_ptr<HttpReply> reply = Hold(busy);
  server_->Shutdown(60s);
  EXPECT_TRUE(idle.AwaitEnd());
  reply->Send({.body = "done"});
  EXPECT_EQ(busy.Receive().body, "done");
}

TEST_F(HttpTest, APortIsTakenEvenBeforeItIsServed) {
  const int listening = Start();
  const HttpServer loading("127.0.0.1", 0, {});
  for (const int port : {listening, loading.port()}) {
    EXPECT_TRUE(
        FailsWith("already in use", [port] { const HttpServer second("127.0.0.1", port, {}); }));
  }
}

}  // namespace
}  // namespace hadal
