// How Tiers begins: its slots, the first placement, and loading.
#include <algorithm>
#include <cstdlib>
#include <tuple>

#include "backend/experts/profile.h"
#include "backend/experts/tiers.h"
#include "base/error.h"

namespace hadal::experts {
namespace {

constexpr auto kPlaceBytes = static_cast<int64_t>(kBufferAlignment);
constexpr int kExpertsLoadedAtOnce = 64;
// With more than this share on the device, layers that route by token ids are better kept whole.
constexpr double kShareForWholeLayers = 0.25;

std::vector<int> SizesOfLayers(const ExpertStoreSpec& spec) {
  std::vector<int> sizes;
  sizes.reserve(spec.layers.size());
  for (const StoredLayer& layer : spec.layers) {
    const auto size =
        std::ranges::find(spec.tiers.sizes, layer.expert_bytes, &TierSlots::expert_bytes);
    sizes.push_back(static_cast<int>(size - spec.tiers.sizes.begin()));
  }
  return sizes;
}

// With one more entry, the number of all experts.
std::vector<int> NumberExperts(const ExpertStoreSpec& spec, const std::vector<int>& sizes) {
  std::vector<int> firsts(sizes.size() + 1);
  for (int size = 0; size < std::ssize(spec.tiers.sizes); ++size) {
    for (size_t layer = 0; layer < sizes.size(); ++layer) {
      if (sizes[layer] != size) continue;
      firsts[layer] = firsts.back();
      firsts.back() += spec.layers[layer].num_experts();
    }
  }
  return firsts;
}

Popularity EvenPopularity(const ExpertStoreSpec& spec, const std::vector<int>& firsts) {
  std::vector<Popularity::Layer> layers;
  for (const StoredLayer& layer : spec.layers) {
    const Router& router = layer.router;
    layers.push_back({.first = firsts[layers.size()],
                      .count = layer.num_experts(),
                      .chance = static_cast<float>(router.top_k) / router.gate.shape.rows,
                      .by_token_ids = router.hash_table != nullptr});
  }
  return {layers, firsts.back()};
}

}  // namespace

Tiers::Tiers(const ExpertStoreSpec& spec, TierMemory memory)
    : layers_(spec.layers),
      memory_(std::move(memory)),
      uses_disk_(spec.tiers.UsesDisk()),
      has_overflow_(spec.tiers.overflow_bytes > 0),
      size_of_layer_(SizesOfLayers(spec)),
      first_experts_(NumberExperts(spec, size_of_layer_)),
      popularity_(EvenPopularity(spec, first_experts_)),
      profile_(spec.profile),
      table_(first_experts_.back()),
      chances_(table_.size()),
      guessed_(layers_.size()) {
  for (const StoredLayer& layer : layers_) {
    for (const int64_t fact :
         {int64_t{layer.first_expert}, int64_t{layer.num_experts()}, layer.expert_bytes}) {
      profile_key_ = MixBits(profile_key_ + fact);
    }
  }
  if (const auto saved = ReadProfile(profile_, profile_key_, table_.size())) {
    popularity_.Restore(*saved);
    warm_ = true;
  }
  popularity_.Estimate(chances_);
  MakeDirectories(spec);
  // Its threads mostly wait for the disk.
  if (!spec.files.empty())
    reader_.emplace(spec.files, memory_.pack, std::clamp(2 * spec.num_threads, 4, 32));
  LoadAll(spec);
  if (!uses_disk_) reader_.reset();
}

// Loans go to the size that has the most bytes, if they lie near enough to be given places.
void Tiers::MakeDirectories(const ExpertStoreSpec& spec) {
  constexpr int64_t kReach = kPlaceBytes * (INT32_MAX / 2);
  std::vector<std::span<std::byte>> loans;
  device_base_ = memory_.device.data();
  for (std::span<std::byte> loan : spec.loans) {
    const auto start = reinterpret_cast<int64_t>(loan.data());
    loan = loan.subspan(std::min<size_t>(RoundUp(start, kPlaceBytes) - start, loan.size()));
    if (std::abs(start - reinterpret_cast<int64_t>(memory_.device.data())) > kReach / 2) continue;
    if (loan.empty()) continue;
    loans.push_back(loan);
    device_base_ = std::min(device_base_, loan.data(), std::less());
  }
  const auto main = std::ranges::max_element(spec.tiers.sizes, {}, [](const TierSlots& slots) {
    return slots.num_experts * slots.expert_bytes;
  });
  std::byte* next_device = memory_.device.data();
  HADAL_CHECK(std::ssize(memory_.host) < kPlaceBytes * INT32_MAX);
  int64_t host_left = std::ssize(memory_.host) - spec.tiers.overflow_bytes;
  int first = 0;
  for (const TierSlots& plan : spec.tiers.sizes) {
    std::vector<Directory::DeviceSlot> device;
    for (int i = 0; i < plan.device; ++i, next_device += plan.expert_bytes) {
      device.push_back({.place = DevicePlace(next_device)});
    }
    for (size_t i = 0; i < loans.size() && &plan == &*main; ++i) {
      // From the far end, which its owner needs last.
      for (int64_t end = std::ssize(loans[i]) / kPlaceBytes * kPlaceBytes; end >= plan.expert_bytes;
           end -= plan.expert_bytes) {
        device.push_back({.place = DevicePlace(&loans[i][end - plan.expert_bytes]), .lent = true});
      }
    }
    std::vector<Directory::HostSlot> host;
    for (int i = 0; i < plan.host; ++i, host_left -= plan.expert_bytes) {
      host.push_back({.place = static_cast<int32_t>(-host_left / kPlaceBytes)});
    }
    sizes_.push_back({Directory(plan, std::move(device), std::move(host), versions_,
                                std::span(table_).subspan(first, plan.num_experts),
                                std::span(chances_).subspan(first, plan.num_experts)),
                      first});
    first += plan.num_experts;
  }
}

// The likeliest first. From cold, all layers take turns.
std::vector<int> Tiers::StartingOrder(int size) const {
  const TierSlots& plan = sizes_[size].directory.plan();
  const bool keeps_whole = plan.device > kShareForWholeLayers * plan.num_experts;
  std::vector<std::tuple<bool, float, int, int>> keys;
  for (int index = 0; index < plan.num_experts; ++index) {
    const int expert = sizes_[size].first_expert + index;
    const auto [layer, group] = LayerAndGroup(expert);
    const bool ahead = !warm_ && keeps_whole && layers_[layer].router.hash_table != nullptr;
    keys.emplace_back(!ahead, -chances_[expert], group, index);
  }
  std::ranges::sort(keys);
  std::vector<int> order(keys.size());
  std::ranges::transform(keys, order.begin(), [](const auto& key) { return std::get<3>(key); });
  return order;
}

// The device's experts come first, since they pass through the host's slots.
void Tiers::LoadAll(const ExpertStoreSpec& spec) {
  int64_t loaded_bytes = 0;
  for (int size = 0; size < std::ssize(sizes_); ++size) {
    Directory& directory = sizes_[size].directory;
    const TierSlots& plan = directory.plan();
    const std::vector<int> order = StartingOrder(size);
    const int in_own_slots = plan.device - plan.reserve;
    // Rather than leave an expert on the disk, the host keeps no copy of one in a loan.
    const int only_in_loans =
        std::min<int>(std::ssize(directory.device_slots()) - plan.device, plan.on_disk());
    const int on_device = in_own_slots + only_in_loans;
    const int end = std::min(plan.num_experts, on_device + plan.host);
    const int num_listed = !memory_.lists_host ? 0
                           : plan.disk         ? plan.host - plan.loose - 2 * plan.reserve
                                               : plan.host;
    for (int first = 0, count = 0; first < end; first += count) {
      const bool to_device = first < on_device;
      count = std::min({kExpertsLoadedAtOnce, plan.host, (to_device ? on_device : end) - first});
      for (int i = first; i < first + count; ++i) {
        const int device = i < in_own_slots ? i : i + plan.reserve;
        directory.PutAtStart(order[i], to_device ? device : kNoSlot,
                             to_device ? kNoSlot : i - on_device,
                             !to_device && i - on_device < num_listed);
      }
      LoadAtStart(size, std::span(order).subspan(first, count), to_device,
                  to_device ? 0 : first - on_device);
      loaded_bytes += count * plan.expert_bytes;
      if (spec.on_progress) spec.on_progress(loaded_bytes);
    }
    FillLoans(directory, plan.device + only_in_loans,
              std::span(order).subspan(on_device, std::clamp(num_listed, 0, end - on_device)));
  }
}

// They keep their slots on the host.
void Tiers::FillLoans(Directory& directory, int slot, std::span<const int> on_host) {
  for (const int expert : on_host) {
    if (slot == std::ssize(directory.device_slots())) return;
    const int host = directory.experts()[expert].host;
    memory_.upload(AddressOf(directory.device_slots()[slot].place),
                   AddressOf(directory.host_slots()[host].place), directory.plan().expert_bytes);
    directory.PutAtStart(expert, slot++, host, false);
  }
}

void Tiers::LoadAtStart(int size, std::span<const int> experts, bool to_device, int first_host) {
  const auto& [directory, first_expert] = sizes_[size];
  const auto on_host = [&, &slots = directory](size_t i) {
    return AddressOf(slots.host_slots()[first_host + i].place);
  };
  const auto on_device = [&, first = first_expert](size_t i) {
    return AddressOf(table_[first + experts[i]]);
  };
  std::vector<size_t> read;
  int unread = 0;
  for (size_t i = 0; i < experts.size(); ++i) {
    const auto [index, group] = LayerAndGroup(first_expert + experts[i]);
    const StoredLayer& layer = layers_[index];
    if (layer.random_deviations) {
      const Ffn ffn = ExpertAt(index, to_device ? on_device(i) : on_host(i));
      for (size_t part = 0; part < kFfnMembers.size(); ++part) {
        const uint64_t seed = MixBits(index) + 3 * (layer.first_expert + group) + part;
        memory_.fill(ffn.*kFfnMembers[part], seed, (*layer.random_deviations)[part]);
      }
      continue;
    }
    read.push_back(i);
    const std::lock_guard lock(mutex_);
    ++unread;
    reader_->Read(layer.sources[group], ExpertAt(index, on_host(i)), true,
                  [&](const std::optional<std::string>& failure) {
                    const std::lock_guard inner(mutex_);
                    if (failure) read_failure_ = *failure;
                    --unread;
                    read_.notify_all();
                  });
  }
  std::unique_lock lock(mutex_);
  read_.wait(lock, [&] { return unread == 0; });
  if (!read_failure_.empty()) Fail(ErrorCode::kInvalidArgument, "{}", read_failure_);
  for (size_t i = 0; i < read.size() && to_device; ++i) {
    memory_.upload(on_device(read[i]), on_host(read[i]), directory.plan().expert_bytes);
  }
}

}  // namespace hadal::experts
