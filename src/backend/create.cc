#include "backend/create.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/reference/reference_backend.h"
#include "base/error.h"
#include "base/log.h"

#ifdef HADAL_WITH_GPU
#include "backend/gpu/gpu_backend.h"
#endif

namespace hadal {
namespace {

std::unique_ptr<Backend> CreateGpuIfBuilt(const BackendOptions& options) {
#ifdef HADAL_WITH_GPU
  return CreateGpuBackend(options);
#else
  Fail(ErrorCode::kUnavailable, "this build of Hadal has no {} support",
       options.device == Device::kCuda  ? "CUDA"
       : options.device == Device::kHip ? "HIP"
                                        : "CUDA or HIP");
#endif
}

std::unique_ptr<Backend> CreateBestBackend(const BackendOptions& options) {
  try {
    std::unique_ptr<Backend> backend = CreateGpuIfBuilt(options);
    Log(LogLevel::kInfo, "using the GPU: {}", backend->info().description);
    return backend;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnavailable) throw;
    Log(LogLevel::kInfo, "using the CPU: {}", error.what());
    return CreateCpuBackend(options.num_threads);
  }
}

}  // namespace

std::unique_ptr<Backend> CreateBackend(const BackendOptions& options) {
  if (options.planned_gpu_bytes > 0) return CreateGpuIfBuilt(options);
  switch (options.device) {
    case Device::kCuda:
    case Device::kHip:
      return CreateGpuIfBuilt(options);
    case Device::kCpu:
      return CreateCpuBackend(options.num_threads);
    case Device::kReference:
      return CreateReferenceBackend();
    default:
      return CreateBestBackend(options);
  }
}

}  // namespace hadal
