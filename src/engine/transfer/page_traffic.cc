#include "engine/transfer/page_traffic.h"

#include <unistd.h>

#include <array>
#include <climits>

#include "base/log.h"
#include "base/machine.h"
#include "engine/run/start_up.h"
#include "engine/transfer/decode_side.h"
#include "engine/transfer/disk_cache.h"
#include "engine/transfer/prefill_side.h"

namespace hadal {
namespace {

// Enough for a small model. A large one serves without its stored pages until it is hashed.
constexpr std::chrono::milliseconds kPatienceForWeights{2000};

// For a server that listens on every address, its machine's name.
std::string NameForOthers(const std::string& host) {
  if (host != "0.0.0.0" && host != "::") return host;
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

}  // namespace

PageTraffic::PageTraffic(const EngineOptions& options, const Model& model, const MemoryPlan& plan,
                         std::chrono::system_clock::time_point opened)
    : options_(options.transfer) {
  if (options_.host.empty()) options_.host = "127.0.0.1";
  const PortableLayout layout = PortableLayoutOf(model.plan(), plan);
  if (options.load_format == LoadFormat::kDummy) beside_weights_ += "random weights\n";
  if (!options.routing_traces.empty()) beside_weights_ += "replayed routing\n";
  if (options.simulate_acceptance) beside_weights_ += "simulated acceptance\n";
  if (model.config().v41.rounds_attention_output) beside_weights_ += "rounded attention\n";
  if (options.approximate_prompt_tail) {
    beside_weights_ += fmt::format("approximate tail {}\n", *options.approximate_prompt_tail);
  }
  beside_weights_ += fmt::format("layers {}\ndrafter {}\n{}", model.config().num_hidden_layers,
                                 NameOf(model.plan().drafter.kind), layout.Describe());

  if (!options_.disk_cache.empty()) {
    try {
      disk_ = std::make_unique<DiskCache>(options_.disk_cache, options_.disk_cache_bytes, layout);
    } catch (const Error& error) {
      Fail(ErrorCode::kInvalidArgument, "--disk-cache: {}", error.what());
    }
  }
  weights_.emplace(model.Files(), opened,
                   disk_ != nullptr ? disk_->folder()
                                    : options.cache_folder.value_or(CacheFolder()) / "weights");

  if (options_.mode == DisaggregationMode::kNone) return;
  RequireUcx();
  const PeerTerms terms = {options_, layout, [this] { return Identity(); }};
  try {
    if (options_.mode == DisaggregationMode::kPrefill) {
      prefill_ = std::make_unique<PrefillSide>(terms);
    } else {
      decode_ = std::make_unique<DecodeSide>(terms);
    }
  } catch (const Error& error) {
    Fail(error.code(), "{}; see --disaggregation-host and --disaggregation-bootstrap-port",
         error.what());
  }
}

PageTraffic::~PageTraffic() = default;

std::optional<std::string> PageTraffic::Identity() const {
  const std::optional<Digest> digest = weights_->Get();
  if (!digest) return std::nullopt;
  return fmt::format("weights {}\n{}", ToHex(*digest), beside_weights_);
}

void PageTraffic::Announce(EngineInfo& info) {
  if (!weights_->Get(kPatienceForWeights)) {
    Log(LogLevel::kInfo, "pages are stored, loaded and sent only once the weights are hashed");
  }
  if (disk_ != nullptr) {
    info.disk_cache_bytes = options_.disk_cache_bytes;
    Log(LogLevel::kInfo, "disk cache: up to {:g} GB of conversations are kept in {}",
        options_.disk_cache_bytes / 1e9, options_.disk_cache.string());
  }
  info.disaggregation_mode = options_.mode;
  if (prefill_ != nullptr) {
    info.bootstrap_host = NameForOthers(options_.host);
    info.bootstrap_port = prefill_->port();
    Log(LogLevel::kInfo, "decode servers get their pages at {}",
        SocketAddress{info.bootstrap_host, info.bootstrap_port}.ToString());
  }
}

PageRoutes PageTraffic::RoutesFor(const Request& request) {
  PageRoutes routes;
  if (const std::optional<std::string> identity = Identity(); identity && disk_ != nullptr) {
    routes = disk_->RoutesFor(request, Hasher().Add(*identity).Finish());
  }
  if (!request.handoff) return routes;
  if (auto sink = prefill_ != nullptr ? prefill_->Offer(request) : nullptr) {
    routes.sinks.push_back(std::move(sink));
  }
  if (auto source = decode_ != nullptr ? decode_->SourceFor(request) : nullptr) {
    routes.source = std::move(source);
  }
  return routes;
}

void PageTraffic::ObservePrefill(int tokens, double seconds) {
  if (disk_ != nullptr) disk_->ObservePrefill(tokens, seconds);
}

TransferStats PageTraffic::Stats() const {
  TransferStats stats;
  if (disk_ != nullptr) disk_->AddStats(stats);
  if (prefill_ != nullptr) prefill_->AddStats(stats);
  if (decode_ != nullptr) decode_->AddStats(stats);
  return stats;
}

}  // namespace hadal
