#include "backend/experts/expert_service.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <utility>

#include "base/log.h"
#include "base/numeric.h"
#include "base/thread_pool.h"

namespace hadal::experts {
namespace {

using Clock = std::chrono::steady_clock;

// A GPU cannot wake a thread, so this one spins between requests and naps when they stop coming.
constexpr std::chrono::milliseconds kServiceSpinTime{50};
constexpr std::chrono::microseconds kNapTime{500};

constexpr size_t kAlignment = 128;

// The offsets of a mailbox's arrays, and its end.
std::array<size_t, 5> OffsetsOf(const MailboxShape& shape) {
  const size_t row_bytes = shape.d * sizeof(uint16_t);
  std::array<size_t, 5> offsets = {sizeof(MailboxHeader), shape.max_rows * sizeof(Tile),
                                   shape.max_rows * sizeof(int32_t), shape.max_tokens * row_bytes,
                                   shape.max_rows * row_bytes};
  size_t end = 0;
  for (size_t& offset : offsets) offset = end += RoundUp(offset, kAlignment);
  return offsets;
}

std::vector<PackedFfn> HostSlotsOf(const Tiers& tiers) {
  std::vector<PackedFfn> layers;
  layers.reserve(tiers.num_layers());
  for (int layer = 0; layer < tiers.num_layers(); ++layer) {
    layers.push_back(PackedFfn::OfSlots(tiers.ExpertAt(layer, tiers.host_end()), 0));
  }
  return layers;
}

}  // namespace

size_t MailboxShape::bytes() const { return OffsetsOf(*this).back(); }

Mailbox MailboxShape::Place(std::byte* memory) const {
  const std::array<size_t, 5> offsets = OffsetsOf(*this);
  return {.header = reinterpret_cast<MailboxHeader*>(memory),
          .tiles = reinterpret_cast<Tile*>(memory + offsets[0]),
          .row_tokens = reinterpret_cast<int32_t*>(memory + offsets[1]),
          .x = reinterpret_cast<uint16_t*>(memory + offsets[2]),
          .out = reinterpret_cast<uint16_t*>(memory + offsets[3])};
}

ExpertService::ExpertService(Tiers& tiers, const MailboxShape& shape, const Mailbox& mailbox,
                             int num_threads, std::span<const int32_t> timed_places)
    : tiers_(tiers),
      layers_(HostSlotsOf(tiers)),
      mailbox_(mailbox),
      cpu_(layers_, shape.max_tokens, shape.max_rows, num_threads, *SupportedProducts().front()) {
  MeasureCosts(shape, timed_places);
  thread_ = std::thread([this] { Serve(); });
}

ExpertService::~ExpertService() {
  stopping_ = true;
  thread_.join();
}

ExpertStats ExpertService::Stats() const {
  return {.cpu_bytes = cpu_bytes_,
          .cpu_seconds = 1e-9 * static_cast<double>(cpu_nanoseconds_),
          .link_bytes = link_bytes_};
}

// Each trial takes other experts, so that they come from memory and not from a cache.
void ExpertService::MeasureCosts(const MailboxShape& shape, std::span<const int32_t> places) {
  constexpr int kTrials = 9;
  constexpr int kTiles = 2;
  const int many_rows = std::min(8, shape.max_rows / kTiles);
  std::fill_n(mailbox_.x, shape.d, FloatToBf16(1));
  size_t turn = 0;
  const auto median_seconds = [&](int rows, int matrix_unit_rows = kNoMatrixUnit) {
    std::array<float, kTrials> seconds;
    for (float& trial : seconds) {
      const PackedFfn& ffn = layers_.front();
      std::array<Tile, kTiles> tiles;
      for (int i = 0; i < kTiles; ++i) tiles[i] = {places[turn++ % places.size()], i * rows, rows};
      const Clock::time_point start = Clock::now();
      cpu_.Run(
          {&ffn, 0, tiles, mailbox_.row_tokens, 1, mailbox_.x, mailbox_.out, matrix_unit_rows});
      trial = std::chrono::duration<float>(Clock::now() - start).count() / kTiles;
    }
    std::ranges::sort(seconds);
    return seconds[kTrials / 2];
  };
  const float many = median_seconds(many_rows);
  const float one = median_seconds(1);
  costs_.cpu_row = std::clamp((many - one) / std::max(many_rows - 1, 1), 0.0F, one);
  costs_.cpu_base = one - costs_.cpu_row;
  if (!cpu_.TakesMatrixUnit(layers_.front())) return;
  const float on_matrix_unit = median_seconds(many_rows, 1);
  for (int rows = kMaxStripTokens; rows > 1 && on_matrix_unit < costs_.Cpu(1, rows); --rows) {
    costs_.matrix_unit_rows = rows;
  }
}

void ExpertService::Serve() {
  const std::atomic_ref posted(mailbox_.header->posted);
  const std::atomic_ref gave_up(mailbox_.header->gave_up);
  uint32_t answered = 0;
  Clock::time_point spin_until;
  const auto has_work = [&] {
    return posted.load(std::memory_order_acquire) != answered || host_waits_;
  };
  while (!stopping_) {
    // Some tens of microseconds.
    for (int i = 0; i < 1024 && !has_work(); ++i) PauseInSpin();
    if (host_waits_) {
      Compute(host_request_, {mailbox_.tiles, static_cast<size_t>(host_request_.num_tiles)}, 0);
      host_waits_ = false;
      spin_until = Clock::now() + kServiceSpinTime;
    } else if (has_work()) {
      answered = posted;
      AnswerGpu();
      std::atomic_ref(mailbox_.header->answered).store(answered, std::memory_order_release);
      spin_until = Clock::now() + kServiceSpinTime;
    } else if (Clock::now() <= spin_until) {
      std::this_thread::yield();  // The disk's threads have no cores of their own.
    } else {
      while (!has_work() && gave_up == 0 && !stopping_) std::this_thread::sleep_for(kNapTime);
    }
    if (gave_up != 0) {
      Log(LogLevel::kError,
          "the GPU gave up waiting for the CPU's experts (request {} of layer {}, {} answered); "
          "was the process stopped, or are its cores taken?",
          gave_up.load(), mailbox_.header->request.layer, answered);
      return;
    }
  }
}

void ExpertService::Post(const Request& request) {
  host_request_ = request;
  host_waits_ = true;
}

void ExpertService::AwaitAnswer() const {
  while (host_waits_) PauseInSpin();
}

// The disk reads while the CPU computes the experts that are in memory.
void ExpertService::AnswerGpu() {
  const Clock::time_point start = Clock::now();
  const Request request = mailbox_.header->request;
  const std::span all(mailbox_.tiles, request.num_tiles);
  const std::span<Tile> unlisted = std::ranges::partition(all, IsOnHost, &Tile::place);
  const std::span listed = all.first(all.size() - unlisted.size());
  std::vector<Tiers::Need> needs;
  for (const Tile& tile : unlisted) needs.push_back({tile.group, tile.rows});
  if (!needs.empty()) tiers_.Claim(request.layer, needs, false);

  Compute(request, listed, request.link_width);
  cpu_nanoseconds_ += std::chrono::nanoseconds(Clock::now() - start).count();
  const PackedFfn& ffn = layers_[request.layer];
  const int64_t bytes = std::ssize(listed) * ffn.ExpertBytes();
  link_bytes_ += bytes * request.link_width / ffn.gate.rows;
  cpu_bytes_ += bytes - bytes * request.link_width / ffn.gate.rows;
  AnswerUnlisted(request, unlisted, needs);
}

// A few at a time, so that the first are computed while the last are read.
void ExpertService::AnswerUnlisted(const Request& request, std::span<Tile> tiles,
                                   std::span<Tiers::Need> needs) {
  constexpr size_t kReadTilesAtOnce = 4;
  std::vector<Tile> ready;
  for (const bool reading : {false, true}) {
    for (size_t i = 0; i < tiles.size(); ++i) {
      if (needs[i].reading != reading) continue;
      const std::span tokens(mailbox_.row_tokens + tiles[i].first_row, tiles[i].rows);
      // This leaves the cores to the disk's threads, and to a virtual machine's host.
      if (reading) cpu_.Rest();
      if (tiers_.Await(request.layer, needs[i], request.step, tokens)) {
        ready.push_back({needs[i].place, tiles[i].first_row, tiles[i].rows});
      }
      if (reading && ready.size() == kReadTilesAtOnce)
        Compute(request, std::exchange(ready, {}), 0);
    }
    Compute(request, std::exchange(ready, {}), 0);
  }
}

void ExpertService::Compute(const Request& request, std::span<const Tile> tiles,
                            int first_channel) {
  const PackedFfn& ffn = layers_[request.layer];
  const PackedFfn part = ffn.Channels(first_channel, ffn.gate.rows - first_channel);
  cpu_.Run({.ffn = &part,
            .swiglu_limit = request.swiglu_limit,
            .tiles = tiles,
            .row_tokens = mailbox_.row_tokens,
            .num_tokens = request.num_tokens,
            .x = mailbox_.x,
            .out = mailbox_.out,
            .matrix_unit_rows = costs_.matrix_unit_rows});
}

}  // namespace hadal::experts
