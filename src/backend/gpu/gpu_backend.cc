#include "backend/gpu/gpu_backend.h"

#include <algorithm>
#include <utility>

#include "backend/communicator.h"
#include "backend/gpu/core/cublas.h"
#include "backend/gpu/core/probe.h"
#include "backend/gpu/gemm/weights.h"
#include "backend/gpu/offload/host_experts.h"
#include "backend/gpu/offload/mapped_memory.h"
#include "backend/gpu/ops.h"
#include "backend/packed_layout.h"
#include "base/ascii.h"
#include "base/error.h"

namespace hadal {
namespace {

using gpu::CheckCuda;

const gpu::ChipKernels& ChooseKernels(const cudaDeviceProp& device, KernelSet wanted) {
  if (wanted == KernelSet::kPortable) return gpu::kPortableKernels;
  return gpu::KernelsForChip(10 * device.major + device.minor);
}

class GpuEvent : public Event {
 public:
  explicit GpuEvent(cudaStream_t stream) : stream_(stream) {
    CheckCuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
  }
  ~GpuEvent() override { cudaEventDestroy(event_); }

  void Record() override { CheckCuda(cudaEventRecord(event_, stream_)); }
  void Wait() override { CheckCuda(cudaEventSynchronize(event_)); }

 private:
  cudaStream_t stream_;
  cudaEvent_t event_ = nullptr;
};

class GpuGraph : public Graph {
 public:
  GpuGraph(cudaStream_t stream, const std::function<void()>& step) : stream_(stream) {
    cudaGraph_t recorded = nullptr;
    CheckCuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    try {
      step();
    } catch (...) {
      if (cudaStreamEndCapture(stream, &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
      throw;
    }
    CheckCuda(cudaStreamEndCapture(stream, &recorded));
    const cudaError_t status = cudaGraphInstantiate(&graph_, recorded);
    cudaGraphDestroy(recorded);
    CheckCuda(status);
  }
  ~GpuGraph() override { cudaGraphExecDestroy(graph_); }

  void Launch() override { CheckCuda(cudaGraphLaunch(graph_, stream_)); }

 private:
  cudaStream_t stream_;
  cudaGraphExec_t graph_ = nullptr;
};

class GpuBackend : public Backend, public KernelProbe, public StreamOwner {
 public:
  GpuBackend(const cudaDeviceProp& device, KernelSet kernels)
      : stream_(device, ChooseKernels(device, kernels)),
        info_{.name = AsciiLower(gpu::kRuntimeName),
              .description = fmt::format("{}, {} kernels", device.name, stream_.chip().name),
              .activation_dtype = DType::kBf16,
              .plain_cache_format = CacheFormat::kBf16,
              .prefers_packed_cache = true,
              .asynchronous = true,
              .takes_host_experts = true} {}

  void Open() {
    stream_.Open();
    transit_ = AllocateOnDevice(gpu::kTransitBytes);
  }

  void* native_stream() const override { return stream_.handle(); }

  const BackendInfo& info() const override { return info_; }

  size_t FreeBytes() const override {
    size_t free = 0;
    size_t total = 0;
    CheckCuda(cudaMemGetInfo(&free, &total));
    return free;
  }

  Buffer Allocate(size_t bytes, MemoryKind kind) override {
    if (kind == MemoryKind::kDevice) return AllocateOnDevice(bytes);
    if (kind == MemoryKind::kMapped) return gpu::AllocateMapped(bytes);
    void* memory = nullptr;
    CheckCuda(cudaMallocHost(&memory, std::max<size_t>(bytes, 1)));
    std::fill_n(static_cast<std::byte*>(memory), bytes, std::byte{0});
    return {static_cast<std::byte*>(memory), [](std::byte* data) { cudaFreeHost(data); }};
  }

  void Copy(void* destination, const void* source, size_t bytes) override {
    if (stream_.measuring() || bytes == 0) return;
    CheckCuda(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream_.handle()));
  }

  void Zero(void* destination, size_t bytes) override {
    if (stream_.measuring() || bytes == 0) return;
    CheckCuda(cudaMemsetAsync(destination, 0, bytes, stream_.handle()));
  }

  double MeasureReadBandwidth() override {
    const size_t bytes = std::min(size_t{4} << 30, FreeBytes() / 2);
    return gpu::MeasureReadBandwidth(stream_, AllocateOnDevice(bytes).get(), bytes);
  }

  size_t MatrixBytes(const MatrixShape& shape) const override { return PackedBytes(shape); }
  void LoadMatrix(const Matrix& matrix, int group, const StoredMatrix& stored) override {
    gpu::LoadMatrix(stream_, matrix, group, stored, transit_.get());
  }
  void FillMatrix(const Matrix& matrix, uint64_t seed, float deviation) override {
    gpu::FillMatrix(stream_, matrix, seed, deviation);
  }
  std::shared_ptr<ExpertPlacement> PlaceExperts(std::span<const SplitExperts> layers,
                                                const PlacementOptions& options) override {
    HADAL_CHECK(host_experts_.expired(), "another model's experts are still placed");
    auto placement = std::make_shared<gpu::HostExperts>(*this, stream_, layers, options);
    host_experts_ = placement;
    return placement;
  }

  size_t MeasureScratch(const std::function<void()>& step) override {
    return stream_.MeasureScratch(step);
  }
  void ReserveScratch(size_t bytes) override { stream_.ReserveScratch(bytes); }

  void Synchronize() override { CheckCuda(cudaStreamSynchronize(stream_.handle())); }
  std::unique_ptr<Event> CreateEvent() override {
    return std::make_unique<GpuEvent>(stream_.handle());
  }
  std::unique_ptr<Graph> Capture(std::function<void()> step) override {
    return std::make_unique<GpuGraph>(stream_.handle(), step);
  }

  void RunStage(OpStage stage, const std::function<void()>& ops) override {
    stream_.set_only_stage(stage);
    ops();
    stream_.set_only_stage(std::nullopt);
  }
  std::function<void()> PlanVendorGemm(const VendorGemmArgs& args) override {
    return gpu::PlanCublasGemm(stream_, args);
  }

  void Embed(const EmbedArgs& args) override { gpu::Embed(stream_, args); }
  void RmsNorm(const RmsNormArgs& args) override { gpu::RmsNorm(stream_, args); }
  void CopyRows(const CopyRowsArgs& args) override { gpu::CopyRows(stream_, args); }
  void AddBlocks(const AddBlocksArgs& args) override { gpu::AddBlocks(stream_, args); }
  void Linear(const LinearArgs& args) override { gpu::Linear(stream_, args); }
  void FeedForward(const FeedForwardArgs& args) override {
    if (args.host_experts.absent() || args.x.rows == 0) return gpu::FeedForward(stream_, args);
    if (stream_.measuring()) return gpu::HostExperts::Measure(stream_, args);
    const std::shared_ptr<gpu::HostExperts> placement = host_experts_.lock();
    HADAL_CHECK(placement != nullptr, "host experts need PlaceExperts");
    placement->FeedForward(args);
  }
  void HyperConnect(const HyperConnectArgs& args) override { gpu::HyperConnect(stream_, args); }

  void GqaAttention(const Batch& batch, const GqaAttentionArgs& args) override {
    gpu::GqaAttention(stream_, batch, args);
  }
  void MlaAttention(const Batch& batch, const MlaAttentionArgs& args) override {
    gpu::MlaAttention(stream_, batch, args);
  }
  void StoreIndexKeys(const Batch& batch, const StoreIndexKeysArgs& args) override {
    gpu::StoreIndexKeys(stream_, batch, args);
  }
  void Compress(const Batch& batch, const CompressArgs& args) override {
    gpu::Compress(stream_, batch, args);
  }
  void SelectEntries(const Batch& batch, const SelectEntriesArgs& args) override {
    gpu::SelectEntries(stream_, batch, args);
  }
  void WindowAttention(const Batch& batch, const WindowAttentionArgs& args) override {
    gpu::WindowAttention(stream_, batch, args);
  }

  void Sample(const SampleArgs& args) override { gpu::Sample(stream_, args); }
  void ArgMax(const ArgMaxArgs& args) override { gpu::ArgMax(stream_, args); }
  void Logprobs(const LogprobsArgs& args) override { gpu::Logprobs(stream_, args); }
  void BuildRows(const BuildRowsArgs& args) override { gpu::BuildRows(stream_, args); }
  void Accept(const AcceptArgs& args) override { gpu::Accept(stream_, args); }

 private:
  Buffer AllocateOnDevice(size_t bytes) {
    void* memory = nullptr;
    if (cudaMalloc(&memory, bytes + kBufferAlignment) != cudaSuccess) {
      const cudaError_t status = cudaGetLastError();
      Fail(ErrorCode::kOutOfMemory, "cannot allocate {} MiB on the GPU: {}", bytes >> 20,
           cudaGetErrorString(status));
    }
    const auto address = reinterpret_cast<uintptr_t>(memory);
    Buffer buffer(static_cast<std::byte*>(memory) + (RoundUp(address, kBufferAlignment) - address),
                  [memory](std::byte*) { cudaFree(memory); });
    CheckCuda(cudaMemsetAsync(buffer.get(), 0, bytes, stream_.handle()));
    return buffer;
  }

  gpu::Stream stream_;
  BackendInfo info_;
  Buffer transit_;
  std::weak_ptr<gpu::HostExperts> host_experts_;
};

// A GPU that is not there. It is never opened.
class PlannedGpuBackend final : public GpuBackend {
 public:
  explicit PlannedGpuBackend(const BackendOptions& options)
      : GpuBackend(gpu::PlannedDevice(), options.kernels), free_bytes_(options.planned_gpu_bytes) {}

  size_t FreeBytes() const override { return free_bytes_; }

 private:
  size_t free_bytes_;
};

void RequireUsable(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  Fail(ErrorCode::kUnavailable, "{}", gpu::ExplainMissingGpu(status));
}

}  // namespace

std::unique_ptr<Backend> CreateGpuBackend(const BackendOptions& options) {
  if (options.planned_gpu_bytes > 0) return std::make_unique<PlannedGpuBackend>(options);
  if (options.device == (gpu::kIsNvidia ? Device::kHip : Device::kCuda)) {
    Fail(ErrorCode::kUnavailable, "this build of Hadal has no {} support; it was built for {}",
         gpu::kIsNvidia ? "HIP" : "CUDA", gpu::kRuntimeName);
  }
  int num_gpus = 0;
  RequireUsable(cudaGetDeviceCount(&num_gpus));
  if (options.gpu_index >= num_gpus) {
    Fail(ErrorCode::kUnavailable, "{} GPUs are needed on this machine, but {} can be seen",
         options.gpu_index + 1, num_gpus);
  }
  cudaDeviceProp device{};
  RequireUsable(cudaGetDeviceProperties(&device, options.gpu_index));
  RequireUsable(cudaSetDevice(options.gpu_index));
  gpu::RequireBuiltKernels(device);
  auto backend = std::make_unique<GpuBackend>(device, options.kernels);
  backend->Open();
  return backend;
}

}  // namespace hadal
