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
constexpr std::chrono::milliseconds kSpinTime{50};
constexpr std::chrono::microseconds kNapTime{1000};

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

// Polls for some tens of microseconds.
bool Changes(std::atomic_ref<uint32_t> word, uint32_t from) {
  for (int i = 0; i < 1024; ++i) {
    if (word.load(std::memory_order_acquire) != from) return true;
    PauseInSpin();
  }
  return false;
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

ExpertService::ExpertService(std::vector<PackedFfn> layers, const MailboxShape& shape,
                             const Mailbox& mailbox, int num_threads)
    : layers_(std::move(layers)),
      mailbox_(mailbox),
      cpu_(layers_, shape.max_tokens, shape.max_rows, num_threads, *SupportedProducts().front()) {
  MeasureCosts(shape);
  thread_ = std::thread([this] { Serve(); });
}

ExpertService::~ExpertService() {
  stopping_ = true;
  thread_.join();
}

HostExpertStats ExpertService::Stats() const {
  return {.cpu_bytes = cpu_bytes_,
          .cpu_seconds = 1e-9 * static_cast<double>(cpu_nanoseconds_),
          .link_bytes = link_bytes_};
}

// Each trial takes other experts, so that they come from memory and not from a cache.
void ExpertService::MeasureCosts(const MailboxShape& shape) {
  constexpr int kTrials = 9;
  constexpr int kTiles = 2;
  const int many_rows = std::min(8, shape.max_rows / kTiles);
  std::fill_n(mailbox_.x, shape.d, FloatToBf16(1));
  size_t turn = 0;
  const auto median_seconds = [&](int rows, int matrix_unit_rows = kNoMatrixUnit) {
    std::array<float, kTrials> seconds;
    for (float& trial : seconds) {
      const PackedFfn& ffn = layers_[turn % layers_.size()];
      std::array<Tile, kTiles> tiles;
      for (int i = 0; i < kTiles; ++i) {
        const auto expert =
            static_cast<int>((turn / layers_.size() * kTiles + i) % ffn.gate.groups);
        tiles[i] = {expert, i * rows, rows};
      }
      ++turn;
      const Clock::time_point start = Clock::now();
      cpu_.Run(
          {&ffn, 0, tiles, mailbox_.row_tokens, 1, mailbox_.x, mailbox_.out, matrix_unit_rows});
      trial = std::chrono::duration<float>(Clock::now() - start).count() / kTiles *
              layers_.front().ExpertBytes() / ffn.ExpertBytes();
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
  while (!stopping_) {
    if (Changes(posted, answered)) {
      answered = posted;
      Answer();
      std::atomic_ref(mailbox_.header->answered).store(answered, std::memory_order_release);
      spin_until = Clock::now() + kSpinTime;
    } else if (Clock::now() > spin_until) {
      while (posted == answered && gave_up == 0 && !stopping_)
        std::this_thread::sleep_for(kNapTime);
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

void ExpertService::Answer() {
  const Clock::time_point start = Clock::now();
  const Request request = mailbox_.header->request;
  const PackedFfn& ffn = layers_[request.layer];
  const std::span<const Tile> tiles(mailbox_.tiles + request.num_link_tiles,
                                    mailbox_.tiles + request.num_tiles);
  const PackedFfn part = ffn.Channels(request.link_width, ffn.gate.rows - request.link_width);
  cpu_.Run({.ffn = &part,
            .swiglu_limit = request.swiglu_limit,
            .tiles = tiles,
            .row_tokens = mailbox_.row_tokens,
            .num_tokens = request.num_tokens,
            .x = mailbox_.x,
            .out = mailbox_.out,
            .matrix_unit_rows = costs_.matrix_unit_rows});
  cpu_nanoseconds_ += std::chrono::nanoseconds(Clock::now() - start).count();
  const int64_t cpu_bytes = std::ssize(tiles) * ffn.ExpertBytes() * part.gate.rows / ffn.gate.rows;
  cpu_bytes_ += cpu_bytes;
  link_bytes_ += request.num_tiles * ffn.ExpertBytes() - cpu_bytes;
}

}  // namespace hadal::experts
