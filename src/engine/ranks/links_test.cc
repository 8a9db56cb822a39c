#include "engine/ranks/links.h"

#include <gtest/gtest.h>

#include <future>
#include <tuple>

#include "base/testing/errors.h"
#include "engine/ranks/rendezvous.h"

namespace hadal {
namespace {

using std::chrono::milliseconds;

std::pair<std::vector<RankLink>, std::vector<RankLink>> LinkedPair() {
  std::vector<RankLink> first(1), second(1);
  for (int channel = 0; channel < kNumChannels; ++channel) {
    std::tie(first[0][channel], second[0][channel]) = Socket::Pair();
  }
  return {std::move(first), std::move(second)};
}

ParallelOptions OnLoopback(int tp_size, int nnodes) {
  const int port = Socket::Listen({"127.0.0.1", 0}).LocalPort();
  return {.tp_size = tp_size,
          .nnodes = nnodes,
          .dist_init_addr = fmt::format("127.0.0.1:{}", port),
          .dist_timeout = std::chrono::seconds(30)};
}

TEST(RankLinks, WakeARankThatWaitsForOneThatHangs) {
  auto [near, far] = LinkedPair();
  RankLinks links(0, std::move(near), {.tp_size = 2, .silence_limit = milliseconds(50)}, {});
  EXPECT_TRUE(FailsWith("rank 1 has given no sign of life for 0.05 s",
                        [&] { links.Guard([&] { links.Receive(1); }); }));
  EXPECT_TRUE(links.failed());
}

TEST(RankLinks, WakeARankThatWaitsForOneThatDies) {
  auto [near, far] = LinkedPair();
  RankLinks links(1, std::move(near), {.tp_size = 2}, {});
  far.clear();
  EXPECT_TRUE(FailsWith("rank 0 has died", [&] { links.Guard([&] { links.Receive(0); }); }));
}

TEST(Rendezvous, LinksEveryRankIgnoresStrangersAndThenStopsListening) {
  const ParallelOptions first = OnLoopback(4, 2);
  const SocketAddress address = SocketAddress::Parse(first.dist_init_addr);
  auto awaited = std::async(std::launch::async, AwaitOtherNodes, first);
  const std::string request = "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n";
  Socket::Connect(address, Deadline::max()).Send(request.data(), request.size());

  ParallelOptions second = first;
  second.node_rank = 1;
  const std::vector<RankLink> far = JoinFirstNode(second);
  const std::vector<RankLink> near = awaited.get();
  ASSERT_EQ(near.size(), 2);
  for (int i = 0; i < 2 * kNumChannels; ++i) {
    int received = -1;
    far[i % 2][i / 2].Send(&i, sizeof(i));
    near[i % 2][i / 2].Receive(&received, sizeof(received));
    EXPECT_EQ(received, i);
  }
  EXPECT_EQ(near[0][0].LocalInterface(), "lo");
  EXPECT_TRUE(FailsWith("cannot connect", [&] { Socket::Connect(address, {}); }));
}

TEST(Rendezvous, NamesTheMachineThatIsMissing) {
  ParallelOptions options = OnLoopback(2, 2);
  options.dist_timeout = milliseconds(20);
  EXPECT_TRUE(FailsWith("--node-rank 1 has not come", [&] { AwaitOtherNodes(options); }));
}

TEST(SocketAddress, TakesTheUsualSpellingsAndRefusesOthers) {
  EXPECT_EQ(SocketAddress::Parse("tcp://node-0.local:5000").ToString(), "node-0.local:5000");
  EXPECT_EQ(SocketAddress::Parse("[fd00::1]:80").host, "fd00::1");
  for (const char* text : {"", "host", "host:", ":80", "host:0", "host:65536", "h:8x", "::1:80"}) {
    EXPECT_TRUE(FailsWith("expected HOST:PORT", [&] { SocketAddress::Parse(text); })) << text;
  }
}

}  // namespace
}  // namespace hadal
