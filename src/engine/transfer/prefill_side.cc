#include "engine/transfer/prefill_side.h"

#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "base/log.h"

namespace hadal {
namespace {

using Steady = std::chrono::steady_clock;

constexpr size_t kMostDecodeServers = 256;
constexpr size_t kMostAsksOfAServer = 1 << 16;
constexpr std::chrono::milliseconds kSweepInterval{200};
constexpr int kHeartbeatsPerTimeout = 5;
// After a prefill, a router has this long to bring the ask before other prompts may take the pages.
constexpr std::chrono::seconds kGraceOfARoom{2};

}  // namespace

// One request's pages. The engine fills it once a connection has taken it.
class PrefillSide::Room final : public PageSink {
 public:
  Room(const Request& request, std::chrono::milliseconds timeout)
      : PageSink({.lane = Lane::kToServer, .most_pages = PagesToHandOver(request)}),
        prompt_(DigestOfPrompt(request)),
        timeout_(timeout) {}

  const Digest& prompt() const { return prompt_; }

  Demand demand() override {
    const std::lock_guard lock(mutex_);
    if (is_over_) return {Demand::kOver};
    if (wake_) return {Demand::kNow, first_page_, true};
    const Steady::duration age = closed_ ? Steady::now() - *closed_ : Steady::duration();
    return {age > timeout_ ? Demand::kOver : Demand::kNotYet, 0, age < kGraceOfARoom};
  }

  void Close() override {
    const std::lock_guard lock(mutex_);
    closed_ = Steady::now();
  }

  void Take(std::shared_ptr<const Shipment> shipment) override {
    const std::lock_guard lock(mutex_);
    if (is_over_) return;
    shipments_.push_back(std::move(shipment));
    wake_();
  }

  void End() override {
    const std::lock_guard lock(mutex_);
    ended_ = Steady::now();
    if (wake_) wake_();
  }

  void Want(int first_page, std::function<void()> wake) {
    const std::lock_guard lock(mutex_);
    first_page_ = first_page;
    wake_ = std::move(wake);
  }

  // Null if none has come. `is_last` is set if none will.
  std::shared_ptr<const Shipment> Next(bool& is_last) {
    const std::lock_guard lock(mutex_);
    is_last = ended_ && shipments_.empty();
    if (shipments_.empty()) return nullptr;
    std::shared_ptr<const Shipment> shipment = std::move(shipments_.front());
    shipments_.pop_front();
    return shipment;
  }

  void Abandon() {
    const std::lock_guard lock(mutex_);
    is_over_ = true;
    wake_ = nullptr;
    shipments_.clear();
  }

  // It stays for a while after its end, so that a late ask is refused at once.
  bool IsStale() {
    const std::lock_guard lock(mutex_);
    return ended_ && Steady::now() - *ended_ > timeout_;
  }

 private:
  const Digest prompt_;
  const std::chrono::milliseconds timeout_;
  std::mutex mutex_;  // Guards the rest.
  std::function<void()> wake_;
  int first_page_ = 0;
  bool is_over_ = false;
  std::optional<Steady::time_point> closed_;
  std::optional<Steady::time_point> ended_;
  std::deque<std::shared_ptr<const Shipment>> shipments_;
};

class PrefillSide::Connection {
 public:
  Connection(PrefillSide& owner, Socket socket)
      : owner_(owner), line_(owner.terms_), thread_(&Connection::Run, this, std::move(socket)) {}
  ~Connection() { line_.Shutdown(); }

  void Wake() const { line_.Wake(); }
  bool is_done() const { return is_done_; }

 private:
  struct Ask {
    Note note;
    Deadline deadline;
    std::shared_ptr<Room> room;  // Null until the request is here.
  };

  void Run(Socket socket) {
    bool is_open = false;
    try {
      line_.Open(std::move(socket));
      is_open = true;
      Serve();
    } catch (const std::exception& error) {
      // A probe of the port, and a server that stops while idle, are no news.
      if (!asks_.empty() || dynamic_cast<const ConnectionLost*>(&error) == nullptr) {
        ++owner_.num_failures_;
        Log(LogLevel::kWarning, "a decode server is {}: {}", is_open ? "dropped" : "refused",
            ExplainLineFailure(error));
      }
    }
    while (!asks_.empty()) Forget(asks_.begin());
    line_.Close();
    is_done_ = true;
  }

  void Serve() {
    const auto interval = owner_.terms_.options.timeout / kHeartbeatsPerTimeout;
    for (Deadline next_heartbeat;;) {
      if (const auto received = line_.Receive()) Handle(received->note);
      for (auto ask = asks_.begin(); ask != asks_.end();) {
        const std::optional<std::string_view> end = Advance(ask->second);
        if (end) line_.Send({.kind = Note::kEnd, .ask = ask->first}, *end);
        ask = end ? Forget(ask) : std::next(ask);
      }
      if (Steady::now() < next_heartbeat) continue;
      line_.Send({.kind = Note::kHeartbeat});
      next_heartbeat =
          Steady::now() + std::min<Steady::duration>(interval, std::chrono::seconds(1));
    }
  }

  void Handle(const Note& note) {
    const auto known = asks_.find(note.ask);
    if (note.kind == Note::kWithdraw) {
      if (known != asks_.end()) Forget(known);
      return;
    }
    if (note.kind != Note::kAsk || known != asks_.end() || note.parcel.first_page < 0 ||
        asks_.size() == kMostAsksOfAServer) {
      Fail(ErrorCode::kInvalidArgument, "it broke the transfer protocol");
    }
    asks_[note.ask] = {note, Steady::now() + std::chrono::milliseconds(note.patience_ms)};
  }

  // Sends at most one parcel, so that requests take turns. Returns the reason once the ask is over.
  std::optional<std::string_view> Advance(Ask& ask) {
    if (ask.room == nullptr) {
      ask.room = owner_.TakeRoom(ask.note.room);
      if (ask.room == nullptr) {
        if (Steady::now() < ask.deadline) return std::nullopt;
        return "it does not have the request";
      }
      if (ask.room->prompt() != ask.note.prompt) {
        return "it has another prompt for the request; give both servers the same flags for "
               "prompts";
      }
      if (ask.note.parcel.first_page >= ask.room->facts().most_pages) return "";
      ask.room->Want(ask.note.parcel.first_page, [this] { Wake(); });
    }
    bool is_last = false;
    std::shared_ptr<const Shipment> shipment = ask.room->Next(is_last);
    if (is_last) return "it has ended the request, or has given up its pages";
    if (shipment == nullptr) return std::nullopt;
    const Parcel parcel = shipment->parcel();
    const std::span<const std::byte> bytes = shipment->Read(room_for_bytes_);
    shipment.reset();
    line_.Send({.kind = Note::kParcel, .ask = ask.note.ask, .parcel = parcel});
    line_.ucx().Send(bytes);
    owner_.sent_bytes_ += std::ssize(bytes);
    Wake();
    return std::nullopt;
  }

  std::map<uint64_t, Ask>::iterator Forget(std::map<uint64_t, Ask>::iterator ask) {
    if (ask->second.room != nullptr) ask->second.room->Abandon();
    return asks_.erase(ask);
  }

  PrefillSide& owner_;
  PeerLine line_;
  std::map<uint64_t, Ask> asks_;
  std::vector<std::byte> room_for_bytes_;
  std::atomic<bool> is_done_ = false;
  std::jthread thread_;
};

PrefillSide::PrefillSide(PeerTerms terms)
    : terms_(std::move(terms)),
      listener_(Socket::Listen({terms_.options.host, terms_.options.bootstrap_port})),
      thread_([this](const std::stop_token& stop) { Listen(stop); }) {}

PrefillSide::~PrefillSide() {
  thread_ = {};
  connections_.clear();
}

void PrefillSide::Listen(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    try {
      std::optional<Socket> socket = listener_.Accept(Steady::now() + kSweepInterval);
      Sweep();
      const std::lock_guard lock(mutex_);
      if (socket && connections_.size() < kMostDecodeServers) {
        connections_.push_back(std::make_shared<Connection>(*this, std::move(*socket)));
      }
    } catch (const std::exception& error) {
      Log(LogLevel::kWarning, "a decode server is refused: {}", error.what());
      std::this_thread::sleep_for(kSweepInterval);
    }
  }
}

void PrefillSide::Sweep() {
  const std::lock_guard lock(mutex_);
  connections_.remove_if([](const auto& connection) { return connection->is_done(); });
  std::erase_if(rooms_, [](const auto& entry) { return entry.second->IsStale(); });
}

std::shared_ptr<PageSink> PrefillSide::Offer(const Request& request) {
  if (PagesToHandOver(request) == 0) return nullptr;
  const auto room = std::make_shared<Room>(request, terms_.options.timeout);
  const std::lock_guard lock(mutex_);
  rooms_.emplace(request.handoff->room, room);
  for (const auto& connection : connections_) connection->Wake();
  // It also ends if the engine refuses the request, and so drops the sink unused.
  return {room.get(), [room](PageSink*) { room->End(); }};
}

std::shared_ptr<PrefillSide::Room> PrefillSide::TakeRoom(uint64_t number) {
  const std::lock_guard lock(mutex_);
  auto entry = rooms_.extract(number);
  return entry.empty() ? nullptr : std::move(entry.mapped());
}

void PrefillSide::AddStats(TransferStats& stats) const {
  stats.sent_bytes = sent_bytes_;
  stats.failed_transfers = num_failures_;
}

}  // namespace hadal
