#include "backend/gpu/offload/staging.h"

#include <algorithm>
#include <initializer_list>

namespace hadal::gpu {

Staging::Staging(Backend& backend, Stream& stream, std::span<const SplitExperts> layers)
    : stream_(stream) {
  size_t gate_up_bytes = 0;
  size_t down_bytes = 0;
  for (const SplitExperts& layer : layers) {
    gate_up_bytes = std::max(gate_up_bytes, 2 * PackedBytes(layer.host_experts.gate.shape));
    down_bytes = std::max(down_bytes, PackedBytes(layer.host_experts.down.shape));
  }
  memory_ = backend.Allocate(gate_up_bytes + down_bytes, MemoryKind::kDevice);
  places_[kGateUp].data = memory_.get();
  places_[kDown].data = memory_.get() + gate_up_bytes;
  Release(kGateUp);  // The memory is still being zeroed.
  Release(kDown);
  CheckCuda(cudaStreamCreateWithFlags(&copies_, cudaStreamNonBlocking));
}

Staging::~Staging() {
  cudaStreamSynchronize(copies_);
  cudaStreamDestroy(copies_);
}

Ffn Staging::Fetch(const Ffn& host_experts) {
  Ffn staged = host_experts;
  const auto fill = [this](Place& place, std::initializer_list<Matrix*> matrices) {
    place.free.HoldUp(copies_);
    std::byte* target = place.data;
    for (Matrix* matrix : matrices) {
      const size_t bytes = PackedBytes(matrix->shape);
      CheckCuda(cudaMemcpyAsync(target, matrix->data, bytes, cudaMemcpyHostToDevice, copies_));
      matrix->data = target;
      target += bytes;
    }
    place.filled.Record(copies_);
  };
  fill(places_[kGateUp], {&staged.gate, &staged.up});
  fill(places_[kDown], {&staged.down});
  return staged;
}

void Staging::Swap(const Ffn& a, int a_group, const Ffn& b, int b_group) {
  for (Matrix Ffn::* const member : {&Ffn::gate, &Ffn::up, &Ffn::down}) {
    const PackedMatrix x = Packed(a.*member);
    const PackedMatrix y = Packed(b.*member);
    const int x_strip = x.Strip(a_group, 0);
    const int y_strip = y.Strip(b_group, 0);
    const size_t units = static_cast<size_t>(x.group_strips) * x.units_per_strip;
    SwapBytes(x.Units(x_strip), y.Units(y_strip), units * UnitBytes(x.element));
    if (x.block_scales != nullptr) {
      SwapBytes(x.BlockScales(x_strip), y.BlockScales(y_strip),
                units / kStripsPerScale * sizeof(float));
    }
    if (x.row_scales != nullptr) {
      SwapBytes(x.row_scales + x_strip * kStripRows, y.row_scales + y_strip * kStripRows,
                x.group_strips * kStripRows * sizeof(float));
    }
  }
  Release(kGateUp);
  Release(kDown);
}

// With `a` on the device, the bytes cross the link once in each direction.
void Staging::SwapBytes(void* a, void* b, size_t bytes) {
  const auto copy = [&](void* target, const void* source) {
    CheckCuda(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream_.handle()));
  };
  copy(memory_.get(), a);
  copy(a, b);
  copy(b, memory_.get());
}

}  // namespace hadal::gpu
