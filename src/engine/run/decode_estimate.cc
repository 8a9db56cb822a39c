#include "engine/run/decode_estimate.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "backend/create.h"

namespace hadal {
namespace {

constexpr double kAssumedHostSpeed = 80e9;
constexpr double kAssumedLinkSpeed = 42e9;
constexpr double kAssumedDiskSpeed = 2e9;

struct Card {
  double most_gib;
  double bytes_per_second;
  const char* name;
};

// The most common card of each size.
constexpr std::array<Card, 7> kCards = {{
    {17, 0.7e12, "an RTX 4080"},
    {25, 1.0e12, "an RTX 4090"},
    {33, 1.79e12, "an RTX 5090"},
    {49, 0.96e12, "an RTX 6000 Ada"},
    {81, 3.35e12, "an H100"},
    {97, 1.79e12, "an RTX PRO 6000"},
    {1e9, 4.8e12, "an H200"},
}};
constexpr double kShareOfRatedSpeed = 0.92;  // That a plain read reaches.

// The share of choices that miss when `held` of the experts are kept, from replaying V4-Flash's
// recorded routing through the placement.
double MissShare(double held) {
  constexpr std::array<std::pair<double, double>, 9> kCurve = {{{0, 1},
                                                                {0.03, 0.67},
                                                                {0.11, 0.41},
                                                                {0.25, 0.23},
                                                                {0.35, 0.14},
                                                                {0.47, 0.076},
                                                                {0.6, 0.038},
                                                                {0.82, 0.012},
                                                                {1, 0}}};
  for (size_t i = 1; i < kCurve.size(); ++i) {
    const auto [from, from_misses] = kCurve[i - 1];
    const auto [to, to_misses] = kCurve[i];
    if (held <= to) return from_misses + (to_misses - from_misses) * (held - from) / (to - from);
  }
  return 0;
}

}  // namespace

MachineSpeeds SpeedsOf(const EngineOptions& options, Backend& backend, const MemoryPlan& plan) {
  const bool has_gpu = backend.info().asynchronous;
  const bool is_planned = options.backend.planned_gpu_bytes > 0;
  MachineSpeeds speeds = {.host = kAssumedHostSpeed,
                          .link = has_gpu ? kAssumedLinkSpeed : 0,
                          .disk = kAssumedDiskSpeed};
  const bool assumes_host = is_planned || options.host_memory_bytes.has_value();
  const bool uses_host = !has_gpu || plan.economy.stores_experts;
  if (uses_host && !assumes_host) {
    speeds.host =
        CreateBackend({.device = Device::kCpu, .num_threads = options.backend.num_threads})
            ->MeasureReadBandwidth();
  }
  speeds.device = speeds.host;
  if (is_planned) {
    const double gib = static_cast<double>(options.backend.planned_gpu_bytes) / (1 << 30);
    const Card& card = *std::ranges::lower_bound(kCards, gib, {}, &Card::most_gib);
    speeds.device = kShareOfRatedSpeed * card.bytes_per_second;
    speeds.source =
        fmt::format("a GPU that reads {:.0f} GB/s, like {}", speeds.device / 1e9, card.name);
  } else if (has_gpu) {
    speeds.device = backend.MeasureReadBandwidth();
    speeds.source = fmt::format("this GPU, which reads {:.0f} GB/s", speeds.device / 1e9);
  }
  if (uses_host) {
    speeds.source += fmt::format("{}{} that reads {:.0f} GB/s", has_gpu ? "; " : "",
                                 assumes_host ? "RAM" : "this RAM,", speeds.host / 1e9);
  }
  if (has_gpu && uses_host) speeds.source += "; PCIe 5";
  if (plan.tiers.UsesDisk())
    speeds.source += fmt::format("; a disk that reads {:.0f} GB/s", speeds.disk / 1e9);
  return speeds;
}

DecodeEstimate EstimateDecode(const Model& model, const MemoryPlan& plan,
                              const MachineSpeeds& speeds) {
  constexpr double kCpuShareOfSpeed = 0.75;  // What its kernels make of the memory.
  constexpr double kHandOverSeconds = 25e-6;

  const ModelConfig& config = model.config();
  // What a GPU's layer waits for besides its weights, as measured on V2-Lite, V3 and V4-Flash.
  const double layer_seconds = 15e-9 * std::min(config.hidden_size, 4096);
  double choices = 0;
  double routed_bytes = 0;
  for (const LayerPlan& layer : model.plan().layers) {
    if (layer.drafter || layer.n_routed_experts == 0) continue;
    // A token's experts are taken to be spread evenly over the ranks.
    const double held =
        1.0 * config.moe.num_experts_per_tok * layer.held_experts / layer.n_routed_experts;
    choices += held;
    routed_bytes += held * static_cast<double>(layer.expert_bytes);
  }
  DecodeEstimate estimate = {.bytes_per_token = model.plan().step_weight_bytes +
                                                static_cast<int64_t>(routed_bytes)};
  const TierPlan& tiers = plan.tiers;
  const bool has_gpu = speeds.link > 0;
  double seconds = static_cast<double>(estimate.bytes_per_token) / speeds.device;
  seconds =
      has_gpu ? seconds + config.num_hidden_layers * layer_seconds : seconds / kCpuShareOfSpeed;
  if (plan.economy.stores_experts) {
    const auto all = static_cast<double>(tiers.ExpertBytes());
    estimate.disk_share = MissShare(
        1 - static_cast<double>(std::max<int64_t>(tiers.DiskBytes() - plan.lent_bytes, 0)) / all);
    seconds += estimate.disk_share * routed_bytes / speeds.disk;
    const double missed =
        MissShare(static_cast<double>(tiers.DeviceBytes() + plan.lent_bytes) / all);
    estimate.host_share = std::max(missed - estimate.disk_share, 0.0);
    if (has_gpu) {
      // The link draws on the same memory as the CPU.
      const double both = std::min(kCpuShareOfSpeed * speeds.host + speeds.link, 1.2 * speeds.host);
      const int ranks = model.options().sharding.tp_size;
      seconds += missed * routed_bytes * ranks / both +
                 std::min<double>(missed * choices, config.num_hidden_layers) * kHandOverSeconds;
    }
  }
  estimate.tokens_per_second = 1 / seconds;
  return estimate;
}

}  // namespace hadal
