#include "backend/gpu/offload/staged_experts.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "backend/gpu/ops.h"

namespace hadal::gpu {
namespace {

// A prompt says less about the next tokens than as many decoded ones would.
constexpr float kStepsOfAPrompt = 4;
// About what the link carries while a layer's attention works on one token.
constexpr int64_t kBytesAheadPerToken = 64 << 10;
// With fewer, an expert that is fetched ahead may well not be chosen.
constexpr int kLeastRowsToFetchAhead = 16;
constexpr int kLeastRowsToReadAhead = 64;  // The disk has those that are rarely chosen.

template <typename T>
T* As(const Buffer& buffer) {
  return reinterpret_cast<T*>(buffer.get());
}

}  // namespace

void UseSlots(FfnGemms& gemms, const experts::Tiers& tiers, int layer) {
  const auto far_bytes = reinterpret_cast<intptr_t>(tiers.host_end()) -
                         reinterpret_cast<intptr_t>(tiers.device_base());
  const auto slots =
      experts::PackedFfn::OfSlots(tiers.ExpertAt(layer, tiers.device_base()), far_bytes);
  gemms.gate_up.weight = slots.gate;
  gemms.gate_up.up = slots.up;
  gemms.down.weight = slots.down;
}

StagedExperts::StagedExperts(Backend& backend, Stream& stream, experts::Tiers& tiers,
                             const ExpertStoreSpec& spec, std::span<std::byte> ring, const Cpu& cpu)
    : stream_(stream),
      tiers_(tiers),
      cpu_(cpu),
      section_bytes_(ring.size() / kStagingSections / kBufferAlignment * kBufferAlignment) {
  for (size_t i = 0; i < sections_.size(); ++i) sections_[i].data = &ring[i * section_bytes_];
  const size_t max_pairs = size_t{kMaxExpertsPerToken} * spec.max_tokens;
  const size_t max_tiles = max_pairs / 8 + kMaxRoutedExperts + kMaxExpertsPerToken;
  const auto on_host = [&](size_t bytes) { return backend.Allocate(bytes, MemoryKind::kStaging); };
  step_ = on_host(sizeof(uint32_t));
  found_tiles_ = on_host(max_tiles * sizeof(ExpertTile));
  listed_tiles_ = on_host(max_tiles * sizeof(ExpertTile));
  row_tokens_ = on_host(max_pairs * sizeof(int32_t));
  cpu_tokens_ = on_host(cpu.max_rows * sizeof(int32_t));
  cpu_rows_ = on_host(cpu.max_rows * sizeof(int32_t));

  constexpr int kTimedCopies = 8;
  const int64_t bytes = spec.tiers.sizes.back().expert_bytes;
  backend.Synchronize();
  for (int pass = 0; pass < 2; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kTimedCopies; ++i)
      copies_.Copy(ring.data(), tiers.host_end() - bytes, bytes);
    copies_.Wait();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    measured_seconds_per_byte_ = seconds_per_byte_ = time.count() / kTimedCopies / bytes;
  }
}

void StagedExperts::Run(const FeedForwardArgs& args, const HandOver& counted) {
  const int layer = args.store_layer;
  Scratch scratch(stream_);
  Mixture mixture = RouteMixture(stream_, scratch, args, counted);
  const RoutingArgs& routing = mixture.routing;
  const auto download = [&](const Buffer& target, const void* source, size_t bytes) {
    CheckCuda(
        cudaMemcpyAsync(target.get(), source, bytes, cudaMemcpyDeviceToHost, stream_.handle()));
  };
  download(found_tiles_, routing.tiles, routing.num_tiles * sizeof(ExpertTile));
  download(row_tokens_, routing.row_tokens, args.x.rows * routing.slots * sizeof(int32_t));
  if (tiers_.uses_disk()) download(step_, &counted.counters->steps, sizeof(uint32_t));
  routed_.Record(stream_.handle());
  RunFfns(stream_, std::span(mixture.ffns).first(mixture.ffns.size() - 1));  // The shared experts.
  const Chosen chosen = AwaitRouting(args, routing.num_tiles);

  // What was fetched ahead comes first, which frees the ring, and then what is on the device.
  if (ahead_layer_ != layer) ahead_.clear();  // A prompt may leave out the upper layers.
  std::vector<Batch> batches = std::exchange(ahead_, {});
  std::vector<bool> is_ahead(chosen.need_of_group.size());
  for (const Batch& batch : batches) {
    for (const int group : batch.groups) is_ahead[group] = true;
  }
  std::vector<int> on_device, by_link;
  for (const Need& need : chosen.needs) {
    if (!is_ahead[need.group]) (need.place >= 0 ? on_device : by_link).push_back(need.group);
  }
  batches.push_back({.groups = std::move(on_device)});
  const size_t num_ready = batches.size();
  const std::vector<int> by_cpu = TakeForCpu(chosen, by_link);
  std::ranges::move(CutIntoBatches(layer, by_link), std::back_inserter(batches));
  int num_tiles = 0;
  for (Batch& batch : batches) num_tiles = ListTiles(layer, chosen, batch, num_tiles);

  // A kernel fetches the list, since a copy would wait behind the experts'.
  const auto words = [&](void* tiles) { return Tensor::Dense(tiles, DType::kI32, num_tiles, 4); };
  const experts::Request request = GatherForCpu(args, mixture.routed.gate_up.x, chosen, by_cpu);
  CopyRows(stream_,
           {.x = words(listed_tiles_.get()), .out = words(routing.tiles), .count = num_tiles});
  UseSlots(mixture.routed, tiers_, layer);
  bool waited_for_disk = false;
  const auto place_of = [&](int group) {
    const int index = chosen.need_of_group[group];
    const Need& need = chosen.needs[index];
    const int32_t* rows =
        As<int32_t>(row_tokens_) + chosen.tiles[chosen.first_tile[index]].first_row;
    tiers_.Await(layer, need, *As<uint32_t>(step_), {rows, static_cast<size_t>(need.rows)});
    waited_for_disk |= need.reading;
    return need.place;
  };
  for (size_t i = 0; i < batches.size(); ++i) {
    if (i >= num_ready) Fill(layer, batches[i], place_of);
    Multiply(mixture.routed, routing.tiles, batches[i]);
    if (by_cpu.empty() || i != std::min(num_ready, batches.size() - 1)) continue;
    gathered_.Wait();
    cpu_.service->Post(request);
  }

  if (!by_cpu.empty()) {
    cpu_.service->AwaitAnswer();
    if (!by_link.empty() && !waited_for_disk) {
      constexpr double kStep = 1.02;
      seconds_per_byte_ = std::clamp(
          seconds_per_byte_ * (batches.back().section->filled.Done() ? 1 / kStep : kStep),
          measured_seconds_per_byte_ / 4, measured_seconds_per_byte_ * 4);
    }
    const Tensor& out = mixture.routed.down.out;
    CopyRows(stream_, {.x = Tensor::Dense(cpu_.mailbox.out, DType::kBf16, num_cpu_rows_, out.cols),
                       .out = out,
                       .count = num_cpu_rows_,
                       .out_rows = As<int32_t>(cpu_rows_)});
  }
  Combine(stream_, mixture.combine);
  FetchAhead(layer + 1, static_cast<int>(args.x.rows));
}

bool StagedExperts::CopiesAreDone() {
  return std::ranges::all_of(sections_, [](Section& section) { return section.filled.Done(); });
}

StagedExperts::Chosen StagedExperts::AwaitRouting(const FeedForwardArgs& args, int num_tiles) {
  routed_.Wait();
  Chosen chosen = {.tiles = {As<ExpertTile>(found_tiles_), static_cast<size_t>(num_tiles)},
                   .need_of_group = std::vector(args.experts.gate.shape.groups, -1)};
  for (int i = 0; i < num_tiles; ++i) {
    const ExpertTile& tile = chosen.tiles[i];
    if (tile.rows == 0) continue;
    if (chosen.need_of_group[tile.expert] < 0) {
      chosen.need_of_group[tile.expert] = static_cast<int>(chosen.needs.size());
      chosen.needs.push_back({tile.expert});
      chosen.first_tile.push_back(i);
    }
    chosen.needs.back().rows += tile.rows;
  }
  tiers_.Claim(args.store_layer, chosen.needs, true);
  for (const Need& need : chosen.needs) {
    (need.place >= 0 ? stats_.device_hits : stats_.host_hits) += need.rows;
    tiers_.Use(tiers_.first_expert(args.store_layer) + need.group,
               kStepsOfAPrompt * static_cast<float>(need.rows) / static_cast<float>(args.x.rows));
  }
  return chosen;
}

// Leaves the others with those that the disk is still reading last.
std::vector<int> StagedExperts::TakeForCpu(const Chosen& chosen, std::vector<int>& by_link) const {
  const auto need_of = [&](int group) -> const Need& {
    return chosen.needs[chosen.need_of_group[group]];
  };
  std::ranges::stable_sort(by_link, {}, [&](int group) {
    return need_of(group).reading ? INT32_MAX : need_of(group).rows;
  });
  if (cpu_.service == nullptr) return {};
  const experts::TileCosts& costs = cpu_.service->costs();
  const double copy_seconds = seconds_per_byte_ * static_cast<double>(tiers_.layer(0).expert_bytes);
  double seconds = 0;
  int rows = 0;
  auto end = by_link.begin();
  for (; end != by_link.end() && !need_of(*end).reading; ++end) {
    seconds += costs.Cpu(1, costs.Weigh(need_of(*end).rows));
    rows += need_of(*end).rows;
    const bool ends_sooner = seconds < copy_seconds * static_cast<double>(by_link.end() - end);
    if (rows > cpu_.max_rows || !(ends_sooner || cpu_.takes_all)) break;
  }
  std::vector<int> by_cpu(by_link.begin(), end);
  by_link.erase(by_link.begin(), end);
  return by_cpu;
}

// The mailbox gets only the CPU's rows, and the tokens that those need.
experts::Request StagedExperts::GatherForCpu(const FeedForwardArgs& args, const Tensor& x,
                                             const Chosen& chosen, std::span<const int> groups) {
  experts::Request request = {.layer = args.store_layer, .swiglu_limit = args.swiglu_limit};
  if (groups.empty()) return request;
  std::vector<int32_t> index_of_token(x.rows, -1);
  num_cpu_rows_ = 0;
  for (const int group : groups) {
    const int index = chosen.need_of_group[group];
    const Need& need = chosen.needs[index];
    const int first_row = chosen.tiles[chosen.first_tile[index]].first_row;
    cpu_.mailbox.tiles[request.num_tiles++] = {need.place, num_cpu_rows_, need.rows, group};
    for (int row = first_row; row < first_row + need.rows; ++row, ++num_cpu_rows_) {
      const int32_t token = As<int32_t>(row_tokens_)[row];
      if (index_of_token[token] < 0) {
        As<int32_t>(cpu_tokens_)[request.num_tokens] = token;
        index_of_token[token] = request.num_tokens++;
      }
      cpu_.mailbox.row_tokens[num_cpu_rows_] = index_of_token[token];
      As<int32_t>(cpu_rows_)[num_cpu_rows_] = row;
    }
  }
  CopyRows(stream_, {.x = x,
                     .out = Tensor::Dense(cpu_.mailbox.x, DType::kBf16, request.num_tokens, x.cols),
                     .count = request.num_tokens,
                     .x_rows = As<int32_t>(cpu_tokens_)});
  gathered_.Record(stream_.handle());
  return request;
}

std::vector<StagedExperts::Batch> StagedExperts::CutIntoBatches(int layer,
                                                                std::span<const int> groups) {
  const size_t room = section_bytes_ / tiers_.layer(layer).expert_bytes;
  std::vector<Batch> batches;
  for (size_t first = 0; first < groups.size(); first += room) {
    const std::span some = groups.subspan(first, std::min(room, groups.size() - first));
    batches.push_back({.section = &sections_[next_section_++ % sections_.size()],
                       .groups = {some.begin(), some.end()}});
  }
  return batches;
}

// Returns the end of the batch's tiles in the list.
int StagedExperts::ListTiles(int layer, const Chosen& chosen, Batch& batch, int first_tile) {
  int end = batch.first_tile = first_tile;
  for (size_t i = 0; i < batch.groups.size(); ++i) {
    const int index = chosen.need_of_group[batch.groups[i]];
    if (index < 0) continue;
    const int32_t place =
        batch.section == nullptr
            ? chosen.needs[index].place
            : tiers_.DevicePlace(batch.section->data + i * tiers_.layer(layer).expert_bytes);
    for (int tile = chosen.first_tile[index], rows = 0; rows < chosen.needs[index].rows; ++tile) {
      As<ExpertTile>(listed_tiles_)[end++] = {place, chosen.tiles[tile].first_row,
                                              chosen.tiles[tile].rows};
      rows += chosen.tiles[tile].rows;
    }
  }
  batch.num_tiles = end - first_tile;
  return end;
}

void StagedExperts::Fill(int layer, const Batch& batch,
                         const std::function<int32_t(int)>& place_of) {
  const int64_t bytes = tiers_.layer(layer).expert_bytes;
  batch.section->free.HoldUp(copies_.handle());
  for (size_t i = 0; i < batch.groups.size(); ++i) {
    copies_.Copy(batch.section->data + i * bytes, tiers_.AddressOf(place_of(batch.groups[i])),
                 bytes);
    stats_.bytes_to_device += bytes;
  }
  batch.section->filled.Record(copies_.handle());
}

void StagedExperts::Multiply(FfnGemms gemms, const ExpertTile* tiles, const Batch& batch) {
  if (batch.num_tiles == 0) return;
  for (Gemm* gemm : {&gemms.gate_up, &gemms.down}) {
    gemm->routing.tiles = tiles + batch.first_tile;
    gemm->routing.others = gemm->routing.count - batch.num_tiles;
    gemm->routing.count = batch.num_tiles;
    gemm->weight.groups = tiers_.layer(0).num_experts();  // By which tiles are planned.
  }
  if (batch.section != nullptr) batch.section->filled.HoldUp(stream_.handle());
  RunFfns(stream_, {&gemms, 1});
  if (batch.section != nullptr) batch.section->free.Record(stream_.handle());
}

// In a long prompt nearly every expert is chosen, so link and disk need not rest during attention.
void StagedExperts::FetchAhead(int layer, int num_tokens) {
  if (layer == tiers_.num_layers() || tiers_.layer(layer).drafter || cpu_.takes_all) return;
  const StoredLayer& next = tiers_.layer(layer);
  const int rows_per_expert = num_tokens * next.router.top_k / next.router.gate.shape.rows;
  if (rows_per_expert < kLeastRowsToFetchAhead) return;
  const int64_t count = std::min(CeilDiv(num_tokens * kBytesAheadPerToken, next.expert_bytes),
                                 section_bytes_ / next.expert_bytes * kStagingSections);
  std::vector<int32_t> places(next.num_experts());
  std::vector<int> groups;
  for (const auto& [group, place] : tiers_.LikelyOnHost(layer, static_cast<int>(count))) {
    groups.push_back(group);
    places[group] = place;
  }
  ahead_layer_ = layer;
  ahead_ = CutIntoBatches(layer, groups);
  for (const Batch& batch : ahead_) Fill(layer, batch, [&](int group) { return places[group]; });
  if (tiers_.uses_disk() && rows_per_expert >= kLeastRowsToReadAhead) tiers_.ReadAhead(layer);
}

}  // namespace hadal::gpu
