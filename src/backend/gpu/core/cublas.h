// cuBLASLt, which only benchmarks use. It is loaded on first use.
#pragma once

#include <functional>

#include "backend/gpu/core/stream.h"
#include "backend/kernel_probe.h"

namespace hadal::gpu {

// As KernelProbe::PlanVendorGemm. The result must not outlive `stream`.
std::function<void()> PlanCublasGemm(Stream& stream, const VendorGemmArgs& args);

}  // namespace hadal::gpu
