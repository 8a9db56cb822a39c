// What `hadal bench kernels` times, with the peers' figures.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "backend/kernel_probe.h"
#include "bench/kernels/kernel_bench_ops.h"

namespace hadal {

struct KernelRow {
  Workload workload;
  double peer_us = 0;              // 0: no peer was measured at this shape.
  std::optional<Workload> vendor;  // The same on the GPU vendor's library.
};

struct KernelFamily {
  std::string_view name;
  std::optional<OpStage> stage;  // The kernels that do the peer's work. Without it, the whole op.
  std::string_view note;         // Names the peer, and says what else our op does.
  std::vector<KernelRow> rows;
};

inline constexpr std::string_view kPeerSetup =
    "DeepGEMM 54e2261 and FlashMLA 9241ae3, recorded on an NVIDIA H100 80GB HBM3 with CUDA 13.0";

std::vector<KernelFamily> KernelFamilies();

}  // namespace hadal
