#include "backend/gpu/gpu_backend.h"

#include <algorithm>
#include <fstream>
#include <utility>

#include "backend/communicator.h"
#include "backend/gpu/core/cublas.h"
#include "backend/gpu/core/event.h"
#include "backend/gpu/core/probe.h"
#include "backend/gpu/gemm/self_check.h"
#include "backend/gpu/gemm/weights.h"
#include "backend/gpu/offload/gpu_store.h"
#include "backend/gpu/offload/mapped_memory.h"
#include "backend/gpu/offload/row_service.h"
#include "backend/gpu/ops.h"
#include "backend/gpu/rows/vision.h"
#include "backend/packed_layout.h"
#include "backend/side_queue.h"
#include "base/ascii.h"
#include "base/error.h"
#include "base/machine.h"

namespace hadal {
namespace {

using gpu::CheckCuda;

const gpu::ChipKernels& ChooseKernels(const cudaDeviceProp& device, KernelSet wanted) {
  if (wanted == KernelSet::kPortable) return gpu::kPortableKernels;
  if (wanted == KernelSet::kFp8) return gpu::KernelsForChip(89);
  if (wanted == KernelSet::kAuto) return gpu::KernelsForChip(10 * device.major + device.minor);
  const gpu::ChipKernels& kernels = gpu::KernelsForChip(120);
  if ((device.major != 9 && device.major != 12) || kernels.mxfp4_tiles == nullptr)
    Fail(ErrorCode::kUnavailable, "--kernels sm120 needs an sm_120, sm_121 or Hopper GPU");
  return kernels;
}

// The NUMA node that the GPU hangs on, if the system says.
std::optional<int> NodeOf(const cudaDeviceProp& device) {
  int node = -1;
  std::ifstream(fmt::format("/sys/bus/pci/devices/{:04x}:{:02x}:{:02x}.0/numa_node",
                            device.pciDomainID, device.pciBusID, device.pciDeviceID)) >>
      node;
  return node >= 0 ? std::optional(node) : std::nullopt;
}

class GpuEvent : public Event {
 public:
  explicit GpuEvent(cudaStream_t stream) : stream_(stream) {}

  void Record() override { event_.Record(stream_); }
  void Wait() override { event_.Wait(); }
  bool Poll() override { return event_.Done(); }

 private:
  cudaStream_t stream_;
  gpu::CudaEvent event_;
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

class GpuBackend : public Backend, public KernelProbe, public SideQueue, public StreamOwner {
 public:
  GpuBackend(const cudaDeviceProp& device, KernelSet kernels)
      : stream_(device, ChooseKernels(device, kernels)),
        info_{.name = AsciiLower(gpu::kRuntimeName),
              .description = fmt::format("{}, {} kernels", device.name, stream_.chip().name),
              .activation_dtype = DType::kBf16,
              .plain_cache_format = CacheFormat::kBf16,
              .prefers_packed_cache = true,
              .asynchronous = true,
              .shares_host_memory = device.integrated != 0,
              .addresses_host_memory = gpu::AddressesHostMemory(device),
              .page_order = PageOrder::kSplitKeys},
        node_(NodeOf(device)) {}

  void Open() {
    stream_.Open();
    if (stream_.chip().checks_itself) gpu::CheckChipKernels(stream_);
    transit_ = AllocateOnDevice(gpu::kTransitBytes);
  }

  void* native_stream() const override { return stream_.handle(); }

  const BackendInfo& info() const override { return info_; }

  // Where the memory is the host's, the driver counts cached files as used.
  size_t FreeBytes() const override {
    if (info_.shares_host_memory) return AvailableMemoryBytes();
    size_t free = 0;
    size_t total = 0;
    CheckCuda(cudaMemGetInfo(&free, &total));
    return free;
  }

  Buffer Allocate(size_t bytes, MemoryKind kind) override {
    if (kind == MemoryKind::kDevice) return AllocateOnDevice(bytes);
    if (kind == MemoryKind::kMapped) return gpu::AllocateMapped({{static_cast<int64_t>(bytes)}});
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
    std::vector<uint8_t> storage;
    gpu::LoadMatrix(stream_, matrix, group, Packable(stored, storage), transit_.get());
  }
  void FillMatrix(const Matrix& matrix, uint64_t seed, float deviation) override {
    gpu::FillMatrix(stream_, matrix, seed, deviation);
  }
  // A rank that has the machine to itself uses every node's memory channels and cores.
  std::unique_ptr<ExpertStore> OpenExpertStore(const ExpertStoreSpec& spec) override {
    if (rows_) rows_->ShareCores();
    return std::make_unique<gpu::GpuStore>(*this, stream_, spec,
                                           spec.shares_machine ? node_ : std::nullopt);
  }

  size_t MeasureScratch(const std::function<void()>& step) override {
    return stream_.MeasureScratch(step);
  }
  void ReserveScratch(size_t bytes) override { stream_.ReserveScratch(bytes); }
  std::span<std::byte> ScratchBeyond(size_t bytes) override { return stream_.ScratchBeyond(bytes); }

  void Synchronize() override { CheckCuda(cudaStreamSynchronize(stream_.handle())); }
  std::unique_ptr<Event> CreateEvent() override {
    return std::make_unique<GpuEvent>(stream_.handle());
  }
  std::unique_ptr<Graph> Capture(std::function<void()> step) override {
    return std::make_unique<GpuGraph>(stream_.handle(), [&] { stream_.LaunchForGraph(step); });
  }

  void Fork(const std::function<void()>& ops) override { stream_.Fork(ops); }
  void Join() override { stream_.Join(); }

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
    if (!args.stored() || args.x.rows == 0 || stream_.measuring())
      return gpu::FeedForward(stream_, args);
    static_cast<gpu::GpuStore*>(args.store)->FeedForward(args);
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

  void ReserveNgramRows(int64_t rows, int width) override {
    Synchronize();
    rows_.emplace(*this, rows, width);
  }
  void RequestNgrams(const Batch& batch, const LookUpNgramsArgs& args) override {
    if (!stream_.measuring()) gpu::RequestNgrams(stream_, batch, args, rows_.value().mailbox());
  }
  void LookUpNgrams(const Batch& /*batch*/, const LookUpNgramsArgs& args) override {
    if (!stream_.measuring()) gpu::TakeNgramRows(stream_, rows_.value().mailbox(), args.out);
  }
  void AddMemory(const AddMemoryArgs& args) override { gpu::AddMemory(stream_, args); }

  VisionOps& vision() override { return vision_; }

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
  gpu::GpuVision vision_{stream_};
  BackendInfo info_;
  std::optional<int> node_;
  Buffer transit_;
  std::optional<gpu::RowService> rows_;
};

// An H100's or an H200's. Other sizes are taken for workstation cards.
bool HasHoppersSize(size_t bytes) {
  const size_t gib = bytes >> 30;
  return (gib >= 70 && gib <= 80) || gib >= 120;
}

// A GPU that is not there. It is never opened.
class PlannedGpuBackend final : public GpuBackend {
 public:
  explicit PlannedGpuBackend(const BackendOptions& options)
      : GpuBackend(gpu::PlannedDevice(),
                   HasHoppersSize(options.planned_gpu_bytes) || options.kernels != KernelSet::kAuto
                       ? options.kernels
                       : KernelSet::kFp8),
        free_bytes_(options.planned_gpu_bytes) {}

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
