// cudaMallocHost faults its pages in on one thread, which takes minutes for a model. Here all cores
// fault in huge pages, and the driver only pins them.
#include "backend/gpu/offload/mapped_memory.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "backend/experts/numa.h"
#include "backend/gpu/core/stream.h"
#include "base/error.h"
#include "base/huge_pages.h"
#include "base/log.h"
#include "base/thread_pool.h"

namespace hadal::gpu {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kGib = size_t{1} << 30;

void Touch(std::byte* data, size_t bytes) {
  constexpr size_t kTaskBytes = 8 * kHugePageBytes;
  const size_t tasks = CeilDiv(bytes, kTaskBytes);
  ThreadPool pool(std::min<size_t>({tasks, std::thread::hardware_concurrency(), 64}));
  pool.ParallelFor(tasks, [&](int64_t task, int /*thread*/) {
    const size_t end = std::min(bytes, (task + 1) * kTaskBytes);
    for (size_t at = task * kTaskBytes; at < end; at += kPageBytes) data[at] = std::byte{0};
  });
}

// Of the whole process. Small pages make both the CPU and the link slower.
double HugePageBytes() {
  std::ifstream file("/proc/self/smaps_rollup");
  double kib = 0;
  for (std::string word; file >> word;) {
    if (word == "AnonHugePages:") file >> kib;
  }
  return kib * 1024;
}

}  // namespace

Buffer AllocateMapped(std::span<const int64_t> pieces, std::optional<int> node) {
  using Clock = std::chrono::steady_clock;
  std::vector<size_t> starts = {0};
  for (const int64_t piece : pieces) {
    starts.push_back(starts.back() + RoundUp(std::max<size_t>(piece, 1), kPageBytes));
  }
  const size_t bytes = starts.back();
  const std::shared_ptr<std::byte> pages = MapHugePages(bytes);
  Buffer buffer(pages.get(), [owner = pages, starts](std::byte* data) mutable {
    for (size_t i = 0; i + 1 < starts.size(); ++i) {
      if (cudaHostUnregister(data + starts[i]) != cudaSuccess) cudaGetLastError();
    }
    owner.reset();
  });
  experts::PlaceOnNodes({buffer.get(), bytes}, node);

  const LogLevel level = bytes >= kGib ? LogLevel::kInfo : LogLevel::kDebug;
  const Clock::time_point start = Clock::now();
  Touch(buffer.get(), bytes);
  const Clock::time_point touched = Clock::now();
  Log(level, "took {:.1f} GiB of host memory in {:.1f} s; {:.1f} GiB are in huge pages",
      static_cast<double>(bytes) / kGib, std::chrono::duration<double>(touched - start).count(),
      HugePageBytes() / kGib);
  for (size_t i = 0; i + 1 < starts.size(); ++i) {
    if (cudaHostRegister(buffer.get() + starts[i], starts[i + 1] - starts[i],
                         cudaHostRegisterMapped) == cudaSuccess)
      continue;
    Fail(ErrorCode::kOutOfMemory,
         "cannot pin {} MiB of host memory for the GPU: {}; lower --host-memory", bytes >> 20,
         cudaGetErrorString(cudaGetLastError()));
  }
  Log(level, "pinned it in {:.1f} s",
      std::chrono::duration<double>(Clock::now() - touched).count());

  void* on_device = nullptr;
  CheckCuda(cudaHostGetDevicePointer(&on_device, buffer.get(), 0));
  if (on_device != buffer.get()) {
    Fail(ErrorCode::kUnsupported,
         "this GPU cannot use the host's addresses, so experts cannot be in host memory");
  }
  return buffer;
}

}  // namespace hadal::gpu
