#include "engine/transfer/decode_side.h"

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "base/log.h"

namespace hadal {
namespace {

constexpr size_t kMostPrefillServers = 256;

}  // namespace

// An ask, from the engine to a connection.
struct DecodeSide::Order {
  Note note;
  Deadline arrival_limit;      // For the request to reach the prefill server.
  std::shared_ptr<Load> load;  // Null if the ask only frees the room.
};

class DecodeSide::Connection {
 public:
  Connection(DecodeSide& owner, SocketAddress address, Order first)
      : owner_(owner),
        address_(std::move(address)),
        line_(owner.terms_),
        orders_{std::move(first)},
        thread_([this] { Run(); }) {}
  ~Connection() { line_.Shutdown(); }

  // Returns false if it has failed.
  bool Post(const Order& order) {
    const std::lock_guard lock(mutex_);
    if (has_failed_) return false;
    orders_.push_back(order);
    line_.Wake();
    return true;
  }

  bool has_failed() {
    const std::lock_guard lock(mutex_);
    return has_failed_;
  }

 private:
  struct Progress {
    std::shared_ptr<Load> load;
    int next_page = 0;
  };

  void Run() {
    std::string cause;
    try {
      Socket socket = Socket::Connect(address_, {});
      const std::string interface = socket.LocalInterface();
      if (!owner_.interface_.empty() && interface != owner_.interface_) {
        Fail(ErrorCode::kInvalidArgument,
             "it is reached through {}, where this server may not listen; set "
             "--disaggregation-host to an address there",
             interface);
      }
      line_.Open(std::move(socket));
      Serve();
    } catch (const std::exception& error) {
      cause = ExplainLineFailure(error);
    }
    line_.Close();
    const std::lock_guard lock(mutex_);
    has_failed_ = true;
    for (const auto& [ask, progress] : std::exchange(loads_, {})) GiveUp(*progress.load, cause);
    for (const Order& order : std::exchange(orders_, {})) {
      if (order.load != nullptr) GiveUp(*order.load, cause);
    }
  }

  void GiveUp(Load& load, std::string_view cause) {
    if (load.cancelled()) return;
    ++owner_.num_failures_;
    Log(LogLevel::kWarning, "a prompt is computed here, in place of the prefill server {}: {}",
        address_.ToString(), cause);
    load.End();
  }

  void Serve() {
    const std::chrono::milliseconds timeout = owner_.terms_.options.timeout;
    for (Deadline limit = Deadline::clock::now() + timeout;;) {
      SendOrders();
      if (const auto received = line_.Receive()) {
        Handle(received->note, received->text);
        limit = Deadline::clock::now() + timeout;
      } else if (Deadline::clock::now() > limit) {
        Fail(ErrorCode::kUnavailable, "it has given no sign of life for {} s",
             timeout.count() / 1e3);
      }
    }
  }

  void SendOrders() {
    std::unique_lock lock(mutex_);
    std::vector<Order> orders = std::exchange(orders_, {});
    lock.unlock();
    for (auto& [note, arrival_limit, load] : orders) {
      note.ask = ++last_ask_;
      const auto left = std::max(arrival_limit, Deadline::clock::now()) - Deadline::clock::now();
      note.patience_ms = std::max<int64_t>(left / std::chrono::milliseconds(1), 0);
      if (load != nullptr) loads_[note.ask] = {load, load->first_page()};
    }
    for (const Order& order : orders) line_.Send(order.note);
    std::erase_if(loads_, [&](const auto& entry) {
      if (!entry.second.load->cancelled()) return false;
      line_.Send({.kind = Note::kWithdraw, .ask = entry.first});
      return true;
    });
  }

  void Handle(const Note& note, const std::string& text) {
    const auto found = loads_.find(note.ask);
    if (note.kind == Note::kEnd && found != loads_.end()) {
      constexpr size_t kMostShown = 200;
      GiveUp(*found->second.load, text.substr(0, kMostShown));
      loads_.erase(found);
    }
    if (note.kind != Note::kParcel) return;

    const Parcel parcel = note.parcel;
    const PortableLayout& layout = owner_.terms_.layout;
    if (parcel.first_page < 0 || parcel.first_page > kMaxPages || parcel.num_pages < 0 ||
        parcel.num_pages > kMostParcelPages) {
      Fail(ErrorCode::kInvalidArgument, "it broke the transfer protocol");
    }
    // Those of an ask that has been withdrawn must be taken too.
    const auto bytes = static_cast<size_t>(layout.BytesOf(parcel));
    if (room_for_bytes_.size() < bytes) room_for_bytes_.resize(bytes);
    line_.ucx().Receive(std::span(room_for_bytes_).first(bytes));
    owner_.received_bytes_ += static_cast<int64_t>(bytes);
    if (found == loads_.end()) return;

    auto& [load, next_page] = found->second;
    if (parcel.is_snapshot() && parcel.first_page <= load->first_page()) return;
    if (parcel.end_page() > load->end_page() ||
        (!parcel.is_snapshot() && parcel.first_page != next_page)) {
      Fail(ErrorCode::kInvalidArgument, "it broke the transfer protocol");
    }
    load->Put(parcel, std::span(room_for_bytes_).first(bytes));
    next_page += parcel.num_pages;
    if (next_page == load->end_page() && parcel.end_page() == next_page &&
        parcel.is_snapshot() == layout.has_snapshots()) {
      load->End();
      loads_.erase(found);
    }
  }

  DecodeSide& owner_;
  const SocketAddress address_;
  PeerLine line_;
  uint64_t last_ask_ = 0;
  std::map<uint64_t, Progress> loads_;
  std::vector<std::byte> room_for_bytes_;

  std::mutex mutex_;  // Guards the next two.
  std::vector<Order> orders_;
  bool has_failed_ = false;
  std::jthread thread_;
};

class DecodeSide::Source final : public PageSource {
 public:
  Source(DecodeSide& owner, const Request& request)
      : PageSource({.num_pages = PagesToHandOver(request)}),
        owner_(owner),
        address_{request.handoff->prefill_host, request.handoff->prefill_port},
        order_{.note = {.kind = Note::kAsk,
                        .room = request.handoff->room,
                        .parcel = {.first_page = facts().num_pages},
                        .prompt = DigestOfPrompt(request)},
               .arrival_limit = request.handoff->prefill_has_answered
                                    ? Deadline()
                                    : Deadline::clock::now() + owner.terms_.options.timeout} {}

  // Pages that are not needed after all are freed at once.
  ~Source() override {
    if (order_.load == nullptr) owner_.Post(address_, order_);
  }

  bool Start(const std::shared_ptr<Load>& load) override {
    order_.note.parcel.first_page = load->first_page();
    order_.load = load;
    return owner_.Post(address_, order_);
  }

 private:
  DecodeSide& owner_;
  SocketAddress address_;
  Order order_;
};

// UCX listens on the interface of each connection, so only those of its own address are allowed.
DecodeSide::DecodeSide(PeerTerms terms)
    : terms_(std::move(terms)),
      interface_(Socket::Listen({terms_.options.host, 0}).LocalInterface()) {}

DecodeSide::~DecodeSide() = default;

std::shared_ptr<PageSource> DecodeSide::SourceFor(const Request& request) {
  return PagesToHandOver(request) > 0 ? std::make_shared<Source>(*this, request) : nullptr;
}

bool DecodeSide::Post(const SocketAddress& address, Order order) {
  const std::lock_guard lock(mutex_);
  const auto known = connections_.find(address.ToString());
  if (known != connections_.end() && known->second->Post(order)) return true;
  std::erase_if(connections_, [](const auto& entry) { return entry.second->has_failed(); });
  try {
    if (connections_.size() == kMostPrefillServers) {
      Fail(ErrorCode::kOverloaded, "this server has {} connections", kMostPrefillServers);
    }
    connections_.emplace(address.ToString(),
                         std::make_unique<Connection>(*this, address, std::move(order)));
    return true;
  } catch (const std::exception& error) {
    ++num_failures_;
    Log(LogLevel::kWarning, "the prefill server {} is not asked: {}", address.ToString(),
        error.what());
    return false;
  }
}

void DecodeSide::AddStats(TransferStats& stats) const {
  stats.received_bytes = received_bytes_;
  stats.failed_transfers = num_failures_;
}

}  // namespace hadal
