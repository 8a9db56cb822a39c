#include "engine/ranks/rendezvous.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/log.h"

namespace hadal {
namespace {

using std::chrono::steady_clock;

constexpr std::chrono::seconds kTimeToGreet{2};

// The first bytes on each socket.
struct Greeting {
  std::array<char, 8> mark = {'h', 'a', 'd', 'a', 'l', 'r', 'k', '1'};
  int32_t tp_size = 0;
  int32_t nnodes = 0;
  int32_t rank = 0;
  int32_t channel = 0;
};

std::optional<Greeting> ReadGreeting(const Socket& socket) {
  Greeting greeting;
  try {
    socket.Receive(&greeting, sizeof(greeting), steady_clock::now() + kTimeToGreet);
  } catch (const ConnectionLost&) {
    return std::nullopt;
  }
  const bool is_valid =
      greeting.mark == Greeting().mark && greeting.nnodes > 1 &&
      greeting.tp_size >= greeting.nnodes && greeting.rank >= greeting.tp_size / greeting.nnodes &&
      greeting.rank < greeting.tp_size && greeting.channel >= 0 && greeting.channel < kNumChannels;
  return is_valid ? std::optional(greeting) : std::nullopt;
}

bool IsOpen(const Socket& socket) { return socket.descriptor() >= 0; }

}  // namespace

std::vector<RankLink> AwaitOtherNodes(const ParallelOptions& options) {
  const int per_node = options.ranks_per_node();
  std::vector<RankLink> links(options.tp_size - per_node);
  if (links.empty()) return links;
  const SocketAddress address = SocketAddress::Parse(options.dist_init_addr);
  const Socket listener = Socket::Listen(address);
  Log(LogLevel::kInfo, "waiting for the other machines at {}", address.ToString());

  const Deadline deadline = steady_clock::now() + options.dist_timeout;
  for (;;) {
    const auto missing = std::ranges::find_if_not(
        links, [](const RankLink& link) { return std::ranges::all_of(link, IsOpen); });
    if (missing == links.end()) return links;
    std::optional<Socket> socket = listener.Accept(deadline);
    if (!socket) {
      Fail(ErrorCode::kUnavailable,
           "the machine with --node-rank {} has not come to {} in {} s; start it with the same "
           "--dist-init-addr, or raise --dist-timeout",
           1 + (missing - links.begin()) / per_node, address.ToString(),
           options.dist_timeout.count() / 1000.0);
    }
    const std::optional<Greeting> greeting = ReadGreeting(*socket);
    if (!greeting) {
      Log(LogLevel::kWarning, "ignoring a connection to {} that is not from a rank",
          address.ToString());
      continue;
    }
    if (greeting->tp_size != options.tp_size || greeting->nnodes != options.nnodes) {
      Fail(ErrorCode::kInvalidArgument,
           "another machine has --tp {} --nnodes {}, but this one has --tp {} --nnodes {}",
           greeting->tp_size, greeting->nnodes, options.tp_size, options.nnodes);
    }
    Socket& place = links[greeting->rank - per_node][greeting->channel];
    if (IsOpen(place)) {
      Fail(ErrorCode::kInvalidArgument, "two machines have come with --node-rank {}",
           greeting->rank / per_node);
    }
    place = std::move(*socket);
  }
}

std::vector<RankLink> JoinFirstNode(const ParallelOptions& options) {
  const SocketAddress address = SocketAddress::Parse(options.dist_init_addr);
  Log(LogLevel::kInfo, "joining the first machine at {}", address.ToString());
  Deadline deadline = steady_clock::now() + options.dist_timeout;
  std::vector<RankLink> links(options.ranks_per_node());
  Greeting greeting = {.tp_size = options.tp_size,
                       .nnodes = options.nnodes,
                       .rank = options.node_rank * options.ranks_per_node()};
  for (RankLink& link : links) {
    for (greeting.channel = 0; greeting.channel < kNumChannels; ++greeting.channel) {
      try {
        link[greeting.channel] = Socket::Connect(address, deadline);
        link[greeting.channel].Send(&greeting, sizeof(greeting));
      } catch (const Error&) {
        if (!IsOpen(links.front().front())) throw;
        Fail(ErrorCode::kUnavailable, "the first machine has stopped listening; its log says why");
      }
      deadline = steady_clock::now() + kTimeToGreet;
    }
    ++greeting.rank;
  }
  return links;
}

}  // namespace hadal
