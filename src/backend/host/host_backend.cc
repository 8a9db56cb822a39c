#include "backend/host/host_backend.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "backend/host/host_matrix.h"
#include "backend/reference/attention.h"
#include "backend/reference/dense.h"
#include "backend/reference/engram.h"
#include "backend/reference/sampling.h"
#include "backend/reference/vision.h"
#include "base/error.h"
#include "base/machine.h"
#include "base/scoped_flag.h"

namespace hadal {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20;

// Smaller buffers would lose more to rounding than they gain in address translation.
constexpr size_t kMinBytesForHugePages = 32 * kMebibyte;

// Reads a mebibyte. One stream alone would leave too few cache lines in flight.
uint64_t TouchEveryLine(const std::byte* data) {
  constexpr size_t kNumStreams = 4;
  constexpr size_t kStreamBytes = kMebibyte / kNumStreams;
  uint64_t sum = 0;
  for (size_t line = 0; line < kStreamBytes; line += 64) {
    for (size_t stream = 0; stream < kNumStreams; ++stream) {
      const std::byte* next = data + stream * kStreamBytes + line;
      __builtin_prefetch(next + 1024);
      sum += std::to_integer<uint64_t>(*next);
    }
  }
  return sum;
}

class HostEvent final : public Event {
 public:
  void Record() override {}
  void Wait() override {}
};

class HostGraph final : public Graph {
 public:
  explicit HostGraph(std::function<void()> step) : step_(std::move(step)) {}
  void Launch() override { step_(); }

 private:
  std::function<void()> step_;
};

}  // namespace

size_t HostBackend::FreeBytes() const { return AvailableMemoryBytes(); }

Buffer HostBackend::Allocate(size_t bytes, MemoryKind /*kind*/) {
  bytes = std::max<size_t>(bytes, 1);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    rlimit limit = {};
    const bool limited = getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
    Fail(ErrorCode::kOutOfMemory, "cannot allocate {} MiB of host memory; {} MiB are available{}",
         bytes / kMebibyte, FreeBytes() / kMebibyte,
         limited ? fmt::format(", but ulimit -v holds this process to {} MiB of addresses",
                               limit.rlim_cur / kMebibyte)
                 : "");
  }
  if (bytes >= kMinBytesForHugePages) madvise(data, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(data), [bytes](std::byte* start) { munmap(start, bytes); }};
}

void HostBackend::Copy(void* destination, const void* source, size_t bytes) {
  if (!measuring_ && bytes > 0) std::memmove(destination, source, bytes);
}

void HostBackend::Zero(void* destination, size_t bytes) {
  if (!measuring_ && bytes > 0) std::memset(destination, 0, bytes);
}

double HostBackend::MeasureReadBandwidth() {
  // Larger than the last-level cache that goes with this many cores.
  const size_t wanted = std::clamp(32 * pool_.num_threads(), 256, 2048);
  const size_t num_chunks = std::clamp<size_t>(FreeBytes() / 2 / kMebibyte, 1, wanted);
  const Buffer buffer = Allocate(num_chunks * kMebibyte, MemoryKind::kDevice);
  pool_.ParallelFor(num_chunks, [&](int64_t chunk, int) {
    std::memset(buffer.get() + chunk * kMebibyte, 1, kMebibyte);
  });
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int attempt = 0; attempt < 5; ++attempt) {
    std::atomic<uint64_t> total = 0;  // Keeps the reads from being optimised away.
    const auto start = std::chrono::steady_clock::now();
    pool_.ParallelFor(num_chunks, [&](int64_t chunk, int) {
      total += TouchEveryLine(buffer.get() + chunk * kMebibyte);
    });
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return static_cast<double>(num_chunks * kMebibyte) / best.count();
}

size_t HostBackend::MatrixBytes(const MatrixShape& shape) const {
  return HostMatrix({.shape = shape}).total_bytes();
}

void HostBackend::FillMatrix(const Matrix& matrix, uint64_t seed, float deviation) {
  HostMatrix(matrix).Fill(seed, deviation, pool_);
}

size_t HostBackend::MeasureScratch(const std::function<void()>& step) {
  const ScopedFlag measuring(measuring_);
  measured_bytes_ = 0;
  step();
  return measured_bytes_;
}

void HostBackend::ReserveScratch(size_t bytes) {
  if (bytes <= scratch_bytes_) return;
  scratch_ = Allocate(bytes, MemoryKind::kDevice);
  scratch_bytes_ = bytes;
}

Scratch HostBackend::NewScratch() {
  return measuring_ ? Scratch(&measured_bytes_) : Scratch(scratch_.get(), scratch_bytes_);
}

std::unique_ptr<Event> HostBackend::CreateEvent() { return std::make_unique<HostEvent>(); }

std::unique_ptr<Graph> HostBackend::Capture(std::function<void()> step) {
  return std::make_unique<HostGraph>(std::move(step));
}

void HostBackend::RmsNorm(const RmsNormArgs& args) {
  if (!measuring_) reference::RmsNorm(args);
}

void HostBackend::CopyRows(const CopyRowsArgs& args) {
  if (!measuring_) reference::CopyRows(args);
}

void HostBackend::AddBlocks(const AddBlocksArgs& args) {
  if (!measuring_) reference::AddBlocks(args);
}

void HostBackend::StoreIndexKeys(const Batch& batch, const StoreIndexKeysArgs& args) {
  if (!measuring_) reference::StoreIndexKeys(batch, args);
}

void HostBackend::Compress(const Batch& batch, const CompressArgs& args) {
  if (!measuring_) reference::Compress(batch, args);
}

void HostBackend::LookUpNgrams(const Batch& batch, const LookUpNgramsArgs& args) {
  if (!measuring_) reference::LookUpNgrams(batch, args);
}

void HostBackend::AddMemory(const AddMemoryArgs& args) {
  if (measuring_) return;
  pool_.ParallelFor(args.streams.rows,
                    [&](int64_t row, int) { reference::AddMemoryToRow(args, row); });
}

void HostBackend::EmbedPatches(const EmbedPatchesArgs& args) {
  if (measuring_) return;
  pool_.ParallelFor(args.out.rows, [&](int64_t patch, int) { reference::EmbedPatch(args, patch); });
}

void HostBackend::GatherCells(const GatherCellsArgs& args) {
  if (measuring_) return;
  pool_.ParallelFor(args.out.rows, [&](int64_t cell, int) { reference::GatherCell(args, cell); });
}

void HostBackend::Gelu(const Tensor& x) {
  if (measuring_) return;
  pool_.ParallelFor(x.rows, [&](int64_t row, int) { reference::GeluOfRow(x, row); });
}

void HostBackend::ArgMax(const ArgMaxArgs& args) {
  if (!measuring_) reference::ArgMax(args);
}

void HostBackend::Logprobs(const LogprobsArgs& args) {
  if (measuring_) return;
  pool_.ParallelFor(args.logits.rows, [&](int64_t row, int) { reference::LogprobsRow(args, row); });
}

void HostBackend::BuildRows(const BuildRowsArgs& args) {
  if (!measuring_) reference::BuildRows(args);
}

void HostBackend::Accept(const AcceptArgs& args) {
  if (!measuring_) reference::Accept(args);
}

}  // namespace hadal
