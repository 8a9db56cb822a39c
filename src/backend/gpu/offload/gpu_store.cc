#include "backend/gpu/offload/gpu_store.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "backend/experts/numa.h"
#include "backend/gpu/offload/mapped_memory.h"
#include "base/error.h"

namespace hadal::gpu {
namespace {

constexpr int32_t kNoGuess = -1;
constexpr int kMostCpuRowsOfAPrompt = 4096;
// A prompt of up to this many rows is not worth waiting for at each layer.
constexpr int kFewestStagedRows = 33;

experts::TierMemory MemoryOf(Backend& backend, const TierPlan& plan, std::byte* device,
                             std::byte* host) {
  return {.device = {device, static_cast<size_t>(plan.DeviceBytes() + plan.staging_bytes)},
          .host = {host, static_cast<size_t>(plan.HostBytes())},
          .matrix_bytes = PackedBytes,
          .pack = experts::PackRowsForGpu,
          .lists_host = true,
          .fill = [&backend](const Matrix& matrix, uint64_t seed,
                             float deviation) { backend.FillMatrix(matrix, seed, deviation); },
          .upload =
              [&backend](std::byte* target, const std::byte* source, size_t bytes) {
                backend.Copy(target, source, bytes);
                backend.Synchronize();
              }};
}

experts::MailboxShape MailboxShapeFor(const ExpertStoreSpec& spec) {
  experts::MailboxShape shape = {.max_tokens = std::min(spec.max_tokens, kMostCpuRowsOfAPrompt)};
  for (const StoredLayer& layer : spec.layers) {
    const int top_k = layer.router.top_k;
    shape.max_rows = std::max({shape.max_rows, std::min(spec.max_tokens, kMaxPostedRows) * top_k,
                               std::min(spec.max_tokens * top_k, kMostCpuRowsOfAPrompt), 2});
    shape.d = std::max(shape.d, layer.experts.gate.shape.cols);
  }
  return shape;
}

// Enough different ones that no cache holds them.
std::vector<int32_t> PlacesToTime(int64_t host_bytes, int64_t expert_bytes) {
  std::vector<int32_t> places(std::min<int64_t>(host_bytes / expert_bytes, 64));
  for (size_t i = 0; i < places.size(); ++i) {
    places[i] = -static_cast<int32_t>((i + 1) * expert_bytes / kBufferAlignment);
  }
  return places;
}

}  // namespace

GpuStore::GpuStore(Backend& backend, Stream& stream, const ExpertStoreSpec& spec,
                   std::optional<int> node)
    : stream_(stream),
      host_bytes_(spec.tiers.HostBytes()),
      device_(backend.Allocate(spec.tiers.DeviceBytes() + spec.tiers.staging_bytes,
                               MemoryKind::kDevice)),
      host_(AllocateMapped(spec.tiers.HostPieces(kMostBytesPinnedAtOnce), node)),
      tiers_(spec, MemoryOf(backend, spec.tiers, device_.get(), host_.get())),
      guesses_(backend.Allocate(spec.layers.size() * kGuessWords * sizeof(int32_t),
                                MemoryKind::kStaging)) {
  std::fill(GuessesOf(0), GuessesOf(tiers_.num_layers()), kNoGuess);
  const HostExpertWorkers workers = spec.placement.workers;
  HADAL_CHECK(workers != HostExpertWorkers::kDevice || !tiers_.uses_disk());
  const experts::MailboxShape shape = MailboxShapeFor(spec);
  if (workers != HostExpertWorkers::kDevice) {
    mailbox_memory_ = backend.Allocate(shape.bytes(), MemoryKind::kStaging);
    mailbox_ = shape.Place(mailbox_memory_.get());
    const experts::ThreadsOnNode near_gpu(node);
    num_threads_ = near_gpu.Limit(spec.num_threads);
    service_.emplace(tiers_, shape, mailbox_, num_threads_,
                     PlacesToTime(host_bytes_, tiers_.layer(0).expert_bytes));
    costs_ = service_->costs();
  }
  costs_.link = MeasureLinkSeconds(backend);
  mover_.emplace(backend, tiers_, spec.placement, costs_);
  staged_.emplace(backend, stream, tiers_, spec,
                  std::span(device_.get() + spec.tiers.DeviceBytes(), spec.tiers.staging_bytes),
                  StagedExperts::Cpu{.service = service_ ? &*service_ : nullptr,
                                     .mailbox = mailbox_,
                                     .max_rows = std::min(shape.max_rows, kMostCpuRowsOfAPrompt),
                                     .takes_all = workers == HostExpertWorkers::kCpu});
}

// Work that is queued may still need the service.
GpuStore::~GpuStore() { cudaStreamSynchronize(stream_.handle()); }

// Times the kernel that will read host experts, on the gates of a few. Their ups warm it up.
float GpuStore::MeasureLinkSeconds(Backend& backend) const {
  const int64_t expert_bytes = tiers_.layer(0).expert_bytes;
  const int count = static_cast<int>(std::min<int64_t>(host_bytes_ / expert_bytes, 8));
  const Ffn ffn = tiers_.ExpertAt(0, tiers_.host_end() - count * expert_bytes);
  const MatrixShape& shape = ffn.gate.shape;
  const Buffer x = backend.Allocate(shape.cols * sizeof(uint16_t), MemoryKind::kDevice);
  const Buffer out = backend.Allocate(count * shape.rows * sizeof(float), MemoryKind::kDevice);
  const auto multiply = [&](const Matrix& matrix) {
    Gemm gemm = {.weight = Packed(matrix),
                 .x = Tensor::Dense(x.get(), DType::kBf16, 1, shape.cols),
                 .out = Tensor::Dense(out.get(), DType::kF32, 1, count * shape.rows),
                 .out_group_stride = shape.rows};
    gemm.weight.groups = count;
    gemm.weight.group_bytes = expert_bytes;
    RunGemms(stream_, {&gemm, 1});
    backend.Synchronize();
  };
  multiply(ffn.up);
  const auto start = std::chrono::steady_clock::now();
  multiply(ffn.gate);
  return 3 * std::chrono::duration<float>(std::chrono::steady_clock::now() - start).count() / count;
}

int32_t* GpuStore::GuessesOf(int layer) const {
  return reinterpret_cast<int32_t*>(guesses_.get()) + layer * kGuessWords;
}

void GpuStore::FeedForward(const FeedForwardArgs& args) {
  const int layer = args.store_layer;
  if (args.x.rows > kMaxPostedRows || (args.may_wait && args.x.rows >= kFewestStagedRows)) {
    has_claims_ = !tiers_.uses_disk();
    return staged_->Run(args, mover_->Describe(layer, false));
  }
  HandOver hand_over = mover_->Describe(layer, true);
  hand_over.width = args.experts.gate.shape.rows;
  hand_over.swiglu_limit = args.swiglu_limit;
  hand_over.mailbox = mailbox_;
  Scratch scratch(stream_);
  Mixture mixture = RouteMixture(stream_, scratch, args, hand_over);
  const Router* next = tiers_.RouterToGuess(layer + 1);
  if (next != nullptr && args.x.rows <= kGuessedTokens) {
    ChooseExperts(stream_, *next, mixture.routed.gate_up.x, GuessesOf(layer + 1));
  }
  UseSlots(mixture.ffns.back(), tiers_, layer);
  RunFfns(stream_, mixture.ffns);
  Combine(stream_, mixture.combine);
}

void GpuStore::Poll() {
  for (int layer = 0; layer < tiers_.num_layers() && tiers_.uses_disk(); ++layer) {
    if (std::atomic_ref(*GuessesOf(layer)).load() == kNoGuess) continue;
    std::array<int32_t, kGuessWords> guesses;
    for (int i = 0; i < kGuessWords; ++i)
      guesses[i] = std::atomic_ref(GuessesOf(layer)[i]).exchange(kNoGuess);
    tiers_.Prefetch(layer, guesses);
  }
  if (has_claims_ && staged_->CopiesAreDone()) {
    tiers_.EndClaims();
    has_claims_ = false;
  }
  mover_->Poll();
}

// The owner gets zeros, as it did at first.
void GpuStore::Reclaim(MemoryRanges ranges) {
  if (!tiers_.HasLoan(ranges, false)) return;
  mover_->FinishCopies();
  const std::vector<std::span<std::byte>> slots = tiers_.SetReclaimed(ranges, true);
  mover_->SendTable();
  for (const std::span<std::byte> slot : slots) {
    CheckCuda(cudaMemsetAsync(slot.data(), 0, slot.size(), stream_.handle()));
  }
}

void GpuStore::Lend(MemoryRanges ranges) {
  if (!tiers_.HasLoan(ranges, true)) return;
  CheckCuda(cudaStreamSynchronize(stream_.handle()));
  tiers_.SetReclaimed(ranges, false);
}

ExpertStats GpuStore::Stats() const {
  ExpertStats stats = mover_->stats();
  stats += staged_->stats();
  stats += tiers_.DiskStats();
  if (service_) stats += service_->Stats();
  stats.host_hits = std::max<int64_t>(stats.host_hits - stats.disk_hits, 0);
  return stats;
}

double GpuStore::MeasureHostBandwidth(int num_threads) const {
  return experts::MeasureReadBandwidth({host_.get(), static_cast<size_t>(host_bytes_)},
                                       num_threads);
}

std::string GpuStore::Describe() const {
  std::string text = fmt::format("{}; one takes {:.0f} us over the link", tiers_.DescribeStart(),
                                 1e6 * costs_.link);
  if (!service_) return text;
  text += fmt::format(", or {:.0f} us and {:.0f} for each further token on {} threads with {}",
                      1e6 * costs_.Cpu(1, 1), 1e6 * costs_.cpu_row, num_threads_,
                      service_->instruction_set());
  if (costs_.matrix_unit_rows == experts::kNoMatrixUnit) return text;
  return fmt::format("{} (from {} tokens)", text, costs_.matrix_unit_rows);
}

}  // namespace hadal::gpu
