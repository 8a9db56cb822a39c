#include "backend/gpu/offload/host_experts.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>

#include "base/error.h"
#include "base/log.h"

namespace hadal::gpu {
namespace {

// Beyond these, nearly every expert is needed, and copying them all beats the CPU's arithmetic.
constexpr int kMaxCpuTokens = 1024;
constexpr int kMaxCpuRowsPerExpert = 32;

constexpr int kMaxTokensToCutExperts = 4;

// About 10 ms of copies for V4-Flash.
constexpr int kMaxSwapsAtOnce = 16;

int MaxCpuTokens(const SplitExperts& layer) {
  return std::min(kMaxCpuTokens, kMaxCpuRowsPerExpert * layer.n_routed_experts / layer.top_k);
}

experts::LayerGroups GroupsOf(const SplitExperts& layer) {
  const int on_host = layer.host_experts.gate.shape.groups;
  return {.n_routed_experts = layer.n_routed_experts,
          .top_k = layer.top_k,
          .num_fused = layer.experts.gate.shape.groups + on_host - layer.n_routed_experts,
          .num_host_experts = on_host};
}

experts::PackedFfn PackedFfnOf(const Ffn& ffn) {
  return {Packed(ffn.gate), Packed(ffn.up), Packed(ffn.down)};
}

experts::PackedFfn HostFfnOf(const SplitExperts& layer) { return PackedFfnOf(layer.host_experts); }

template <typename T>
std::vector<T> Each(std::span<const SplitExperts> layers, T (*of)(const SplitExperts&)) {
  std::vector<T> results(layers.size());
  std::ranges::transform(layers, results.begin(), of);
  return results;
}

experts::MailboxShape MailboxShapeFor(std::span<const SplitExperts> layers) {
  experts::MailboxShape shape;
  for (const SplitExperts& layer : layers) {
    const int tokens = MaxCpuTokens(layer);
    shape = {std::max(shape.max_tokens, tokens),
             std::max(shape.max_rows, tokens * (layer.top_k + GroupsOf(layer).num_fused)),
             std::max(shape.d, layer.host_experts.gate.shape.cols)};
  }
  return shape;
}

// Takes the op's scratch, and fills in what does not depend on the placement.
HandOverArgs PlanHandOver(Scratch& scratch, const FeedForwardArgs& args, const Mixture& mixture) {
  const RoutingArgs& routing = mixture.routing;
  return {.split = {.tiles = routing.tiles,
                    .num_tiles = routing.num_tiles,
                    .first_host_group = args.experts.gate.shape.groups,
                    .link_tiles = scratch.Take<ExpertTile>(routing.num_tiles),
                    .num_link_tiles = routing.num_tiles},
          .host_tiles = scratch.Take<ExpertTile>(routing.num_tiles),
          .swiglu_limit = args.swiglu_limit,
          .x = mixture.routed.gate_up.x,
          .row_tokens = routing.row_tokens,
          .out = mixture.routed.down.out};
}

// The routed products, for the link's tiles and with these weights.
FfnGemms LinkGemms(FfnGemms gemms, const TileSplit& split, const experts::PackedFfn& weights) {
  gemms.gate_up.weight = weights.gate;
  gemms.gate_up.up = weights.up;
  gemms.down.weight = weights.down;
  for (Gemm* gemm : {&gemms.gate_up, &gemms.down}) {
    gemm->routing.tiles = split.link_tiles;
    gemm->routing.count = split.num_link_tiles;
  }
  return gemms;
}

bool IsCapturing(const Stream& stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  CheckCuda(cudaStreamIsCapturing(stream.handle(), &status));
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

HostExperts::HostExperts(Backend& backend, Stream& stream, std::span<const SplitExperts> layers,
                         const PlacementOptions& options)
    : stream_(stream),
      options_(options),
      layers_(layers.begin(), layers.end()),
      staging_(backend, stream, layers),
      policy_(Each(layers, GroupsOf)),
      table_bytes_(policy_.groups().size_bytes()),
      groups_(backend.Allocate(table_bytes_, MemoryKind::kDevice)),
      groups_staging_(backend.Allocate(table_bytes_, MemoryKind::kStaging)),
      counts_(backend.Allocate(table_bytes_, MemoryKind::kDevice)),
      counts_staging_(backend.Allocate(table_bytes_, MemoryKind::kStaging)),
      counted_(backend.CreateEvent()),
      mailbox_shape_(MailboxShapeFor(layers)) {
  UploadGroups();
  const float link_seconds = MeasureLinkSeconds(backend);
  if (options.workers != HostExpertWorkers::kDevice) {
    mailbox_ = backend.Allocate(mailbox_shape_.bytes(), MemoryKind::kStaging);
    hand_over_state_ = backend.Allocate(sizeof(HandOverState), MemoryKind::kDevice);
    service_.emplace(Each(layers, HostFfnOf), mailbox_shape_, mailbox_shape_.Place(mailbox_.get()),
                     options.num_threads);
    costs_ = service_->costs();
  }
  costs_.link = link_seconds;
  backend.Synchronize();
}

// Work that is queued may still need the service.
HostExperts::~HostExperts() { cudaStreamSynchronize(stream_.handle()); }

// Times the kernel that will read host experts, on the gates of a few. Their ups warm it up.
float HostExperts::MeasureLinkSeconds(Backend& backend) {
  constexpr int kMaxExperts = 8;
  const experts::PackedFfn ffn = HostFfnOf(layers_.front());
  const int count = std::min(ffn.gate.groups, kMaxExperts);
  const Buffer x = backend.Allocate(ffn.gate.cols * sizeof(uint16_t), MemoryKind::kDevice);
  const Buffer out = backend.Allocate(count * ffn.gate.rows * sizeof(float), MemoryKind::kDevice);
  const auto multiply = [&](const PackedMatrix& matrix) {
    const Gemm gemm = {.weight = matrix.Groups(0, count),
                       .x = Tensor::Dense(x.get(), DType::kBf16, 1, matrix.cols),
                       .out = Tensor::Dense(out.get(), DType::kF32, 1, count * matrix.rows),
                       .out_group_stride = matrix.rows};
    RunGemms(stream_, {&gemm, 1});
  };
  backend.ReserveScratch(backend.MeasureScratch([&] { multiply(ffn.gate); }));
  multiply(ffn.up);
  backend.Synchronize();
  const auto start = std::chrono::steady_clock::now();
  multiply(ffn.gate);
  backend.Synchronize();
  return 3 * std::chrono::duration<float>(std::chrono::steady_clock::now() - start).count() / count;
}

void HostExperts::UploadGroups() {
  std::memcpy(groups_staging_.get(), policy_.groups().data(), table_bytes_);
  CheckCuda(cudaMemcpyAsync(groups_.get(), groups_staging_.get(), table_bytes_,
                            cudaMemcpyHostToDevice, stream_.handle()));
}

// Each round acts on the counts that the one before asked for, which have long since arrived.
void HostExperts::Rebalance() {
  if (options_.swap_interval == 0 || ++num_steps_ % options_.swap_interval != 0) return;
  counted_->Wait();
  const std::vector<experts::Swap> swaps = policy_.Update(
      {reinterpret_cast<const int32_t*>(counts_staging_.get()), policy_.groups().size()},
      kMaxSwapsAtOnce);
  for (const auto [layer, device_group, host_group] : swaps) {
    staging_.Swap(layers_[layer].experts, device_group, layers_[layer].host_experts, host_group);
  }
  if (!swaps.empty()) UploadGroups();
  CheckCuda(cudaMemcpyAsync(counts_staging_.get(), counts_.get(), table_bytes_,
                            cudaMemcpyDeviceToHost, stream_.handle()));
  CheckCuda(cudaMemsetAsync(counts_.get(), 0, table_bytes_, stream_.handle()));
  counted_->Record();

  const uint64_t before = num_swaps_;
  num_swaps_ += std::ssize(swaps);
  if (std::bit_width<uint64_t>(num_swaps_) > std::bit_width(before)) {
    Log(LogLevel::kInfo, "{} experts have changed places with the host's so far", num_swaps_);
  }
}

HostExpertStats HostExperts::Stats() const {
  HostExpertStats stats = service_ ? service_->Stats() : HostExpertStats();
  stats.swaps = num_swaps_;
  return stats;
}

double HostExperts::MeasureHostBandwidth(int num_threads) const {
  return experts::MeasureReadBandwidth(Each(layers_, HostFfnOf), num_threads);
}

std::string HostExperts::Describe() const {
  std::string text = fmt::format("one takes {:.0f} us over the link", 1e6 * costs_.link);
  if (!service_) return text;
  text += fmt::format(", or {:.0f} us and {:.0f} for each further token on {} threads with {}",
                      1e6 * costs_.Cpu(1, 1), 1e6 * costs_.cpu_row, options_.num_threads,
                      service_->instruction_set());
  if (costs_.matrix_unit_rows == experts::kNoMatrixUnit) return text;
  return fmt::format("{} (from {} tokens)", text, costs_.matrix_unit_rows);
}

void HostExperts::Measure(Stream& stream, const FeedForwardArgs& args) {
  Scratch scratch(stream);
  Mixture mixture = RouteMixture(stream, scratch, args);
  const TileSplit split = PlanHandOver(scratch, args, mixture).split;
  mixture.ffns.push_back(LinkGemms(mixture.routed, split, PackedFfnOf(args.host_experts)));
  RunFfns(stream, mixture.ffns);
}

void HostExperts::FeedForward(const FeedForwardArgs& args) {
  const auto layer = std::ranges::find(layers_, args.host_experts.gate.data, [](const auto& entry) {
    return entry.host_experts.gate.data;
  });
  HADAL_CHECK(layer != layers_.end() && args.expert_groups == nullptr);
  const int index = static_cast<int>(layer - layers_.begin());
  const auto row_of = [&](const Buffer& table) {
    return reinterpret_cast<int32_t*>(table.get()) + index * policy_.stride();
  };
  FeedForwardArgs placed = args;
  placed.expert_groups = row_of(groups_);
  Scratch scratch(stream_);
  Mixture mixture = RouteMixture(stream_, scratch, placed,
                                 options_.swap_interval > 0 ? row_of(counts_) : nullptr);
  HandOverArgs hand_over = PlanHandOver(scratch, args, mixture);
  hand_over.layer = index;

  const bool few_tokens = args.x.rows <= MaxCpuTokens(*layer);
  if (few_tokens && service_) {
    ShareWithCpu(mixture, hand_over, args.host_experts);
  } else if (few_tokens || IsCapturing(stream_)) {
    SplitTiles(stream_, hand_over.split);
    mixture.ffns.push_back(
        LinkGemms(mixture.routed, hand_over.split, PackedFfnOf(args.host_experts)));
    RunFfns(stream_, mixture.ffns);
  } else {
    RunStaged(mixture, hand_over.split, args.host_experts);
  }
  Combine(stream_, mixture.combine);
}

void HostExperts::ShareWithCpu(Mixture& mixture, HandOverArgs args, const Ffn& host_experts) {
  const experts::PackedFfn whole = PackedFfnOf(host_experts);
  const bool uses_link = options_.workers == HostExpertWorkers::kBoth;
  if (uses_link && args.x.rows <= kMaxTokensToCutExperts) {
    args.link_width = experts::LinkWidth(whole.gate.rows, costs_);
  }
  if (args.link_width == 0) {
    const int capacity = std::min<int>(mixture.routing.tile_capacity, args.x.rows);
    args.split.num_link_tiles =
        uses_link ? experts::MaxLinkTiles(args.split.num_tiles, capacity, costs_) : 0;
  }
  args.costs = costs_;
  args.mailbox = mailbox_shape_.Place(mailbox_.get());
  args.state = reinterpret_cast<HandOverState*>(hand_over_state_.get());
  if (args.split.num_link_tiles > 0) {
    const experts::PackedFfn part =
        args.link_width > 0 ? whole.Channels(0, args.link_width) : whole;
    mixture.ffns.push_back(LinkGemms(mixture.routed, args.split, part));
  }
  HandOver(stream_, args);
  RunFfns(stream_, mixture.ffns);
  Collect(stream_, args);
}

// The device's experts go first, which gives the copies time.
void HostExperts::RunStaged(const Mixture& mixture, const TileSplit& split,
                            const Ffn& host_experts) {
  const FfnGemms staged =
      LinkGemms(mixture.routed, split, PackedFfnOf(staging_.Fetch(host_experts)));
  SplitTiles(stream_, split);
  for (const auto& [part, stage] : {std::pair(Staging::kGateUp, &FfnGemms::gate_up),
                                    std::pair(Staging::kDown, &FfnGemms::down)}) {
    RunGemms(stream_, StageOf(mixture.ffns, stage));
    staging_.Acquire(part);
    RunGemms(stream_, {&(staged.*stage), 1});
    staging_.Release(part);
  }
}

}  // namespace hadal::gpu
