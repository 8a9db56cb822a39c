#include "model/routing_tape.h"

#include <algorithm>
#include <numeric>
#include <string>

#include "base/error.h"
#include "base/file.h"
#include "base/portable.h"

namespace hadal {
namespace {

constexpr int kTraceHeaderBytes = 4;
constexpr int64_t kMaxTraceBytes = int64_t{256} << 20;
constexpr int kMaxLapTokens = 1 << 18;
constexpr int kTokensOfAllLaps = 1 << 15;  // Or two laps, if they are longer.

// Shuffles the first `count` places.
void Deal(std::vector<int32_t>& deck, int count, uint64_t seed) {
  for (int i = 0; i < count; ++i)
    std::swap(deck[i], deck[i + MixBits(seed + i) % (deck.size() - i)]);
}

}  // namespace

RoutingTape::RoutingTape(std::span<const std::filesystem::path> paths, const ModelConfig& config)
    : num_experts_(config.moe.n_routed_experts), top_k_(config.moe.num_experts_per_tok) {
  for (const std::filesystem::path& path : paths) {
    const auto require = [&](bool holds, const std::string& problem) {
      if (!holds)
        Fail(ErrorCode::kInvalidArgument, "--routing-trace: {}: {}", path.string(), problem);
    };
    const File file(path, File::Mode::kRead);
    require(file.Size() <= kMaxTraceBytes, fmt::format("is over {} MiB", kMaxTraceBytes >> 20));
    const std::string bytes = file.Read(0, file.Size());
    const auto at = [&](size_t index) { return int{static_cast<uint8_t>(bytes[index])}; };
    require(bytes.size() > kTraceHeaderBytes && at(1) > 0 && at(2) > 0 && at(3) <= 1,
            "is not a routing trace");
    require(at(2) == top_k_ && num_experts_ > 0,
            fmt::format("has {} experts for each token, but the model takes {}", at(2), top_k_));
    Trace trace = {at(0), at(1)};
    const int id_bytes = 1 + at(3);
    const int token_values = trace.num_layers * top_k_;
    require((bytes.size() - kTraceHeaderBytes) % (token_values * id_bytes) == 0,
            "ends within a token");
    for (size_t index = kTraceHeaderBytes; index < bytes.size(); index += id_bytes) {
      const int expert = at(index) + (id_bytes == 2 ? 256 * at(index + 1) : 0);
      if (expert >= num_experts_)
        require(false, fmt::format("names expert {}, but the model has {}", expert, num_experts_));
      trace.experts.push_back(expert);
    }
    require(trace.first_layer < config.num_hidden_layers, "has none of the model's layers");
    lap_tokens_ += trace.num_tokens = static_cast<int>(trace.experts.size()) / token_values;
    require(lap_tokens_ <= kMaxLapTokens,
            fmt::format("makes more than {} tokens in all", kMaxLapTokens));
    traces_.push_back(std::move(trace));
  }
  num_laps_ = std::clamp(kTokensOfAllLaps / lap_tokens_, 2, 32);
}

int RoutingTape::PromptRow(int64_t prompt_number, int position) const {
  const uint64_t start = MixBits(prompt_number) % lap_tokens_;
  return static_cast<int>(decode_rows() + prompt_number % num_laps_ * lap_tokens_ +
                          (start + position) % lap_tokens_);
}

bool RoutingTape::Covers(int layer) const {
  return std::ranges::any_of(traces_, [&](const Trace& trace) { return trace.Covers(layer); });
}

std::vector<int32_t> RoutingTape::Table(int layer) const {
  std::vector<int32_t> table, names(num_experts_);
  table.reserve(table_values());
  std::iota(names.begin(), names.end(), 0);
  std::vector<int32_t> deck = names;
  for (int lap = 0; lap < 2 * num_laps_; ++lap) {
    if (lap > 0) Deal(names, num_experts_, MixBits(MixBits(layer) + lap));
    for (const Trace& trace : traces_) {
      for (int64_t token = 0; token < trace.num_tokens; ++token) {
        if (!trace.Covers(layer)) {
          Deal(deck, top_k_, MixBits(MixBits(~layer) + table.size()));
          table.insert(table.end(), deck.begin(), deck.begin() + top_k_);
          continue;
        }
        const int64_t first = (token * trace.num_layers + layer - trace.first_layer) * top_k_;
        for (int i = 0; i < top_k_; ++i) table.push_back(names[trace.experts[first + i]]);
      }
    }
  }
  return table;
}

}  // namespace hadal
