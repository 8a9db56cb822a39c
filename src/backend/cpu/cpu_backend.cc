#include "backend/cpu/cpu_backend.h"

#include <fmt/core.h>

#include "backend/cpu/ops.h"
#include "backend/host/host_backend.h"
#include "backend/host/host_store.h"
#include "base/machine.h"

namespace hadal {
namespace {

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(const cpu::Kernels& kernels, int num_threads)
      : HostBackend(
            {.name = "cpu",
             .description = fmt::format("{} thread{} with {}", num_threads,
                                        num_threads == 1 ? "" : "s", kernels.instruction_set),
             .plain_cache_format = CacheFormat::kBf16,
             .prefers_packed_cache = true},
            num_threads),
        kernels_(kernels) {}

  void LoadMatrix(const Matrix& matrix, int group, const StoredMatrix& stored) override {
    const HostMatrix host(matrix);
    pool().ParallelFor(CeilDiv(matrix.shape.rows, kPanelRows), [&](int64_t panel, int) {
      const int row = panel * kPanelRows;
      const bool applied_transposed = matrix.shape.use == MatrixUse::kLatentUp && row < kNopeDim;
      host.LoadPanel(group, row, stored,
                     applied_transposed ? PanelOrder::kByRow : PanelOrder::kByColumn);
    });
  }

  std::unique_ptr<ExpertStore> OpenExpertStore(const ExpertStoreSpec& spec) override {
    return std::make_unique<HostStore>(
        *this, spec, [](const Matrix& target, int first_row, const StoredMatrix& rows) {
          HostMatrix(target).LoadRows(first_row, rows, PanelOrder::kByColumn);
        });
  }

  void Embed(const EmbedArgs& args) override {
    if (!measuring()) cpu::Embed(args);
  }
  void Linear(const LinearArgs& args) override { cpu::Linear(NewContext(), args); }
  void FeedForward(const FeedForwardArgs& args) override { cpu::FeedForward(NewContext(), args); }
  void HyperConnect(const HyperConnectArgs& args) override {
    cpu::HyperConnect(NewContext(), args);
  }
  void GqaAttention(const Batch& batch, const GqaAttentionArgs& args) override {
    cpu::GqaAttention(NewContext(), batch, args);
  }
  void MlaAttention(const Batch& batch, const MlaAttentionArgs& args) override {
    cpu::MlaAttention(NewContext(), batch, args);
  }
  void SelectEntries(const Batch& batch, const SelectEntriesArgs& args) override {
    cpu::SelectEntries(NewContext(), batch, args);
  }
  void WindowAttention(const Batch& batch, const WindowAttentionArgs& args) override {
    cpu::WindowAttention(NewContext(), batch, args);
  }
  void PatchAttention(const PatchAttentionArgs& args) override {
    cpu::PatchAttention(NewContext(), args);
  }
  void Sample(const SampleArgs& args) override { cpu::Sample(NewContext(), args); }

 private:
  cpu::Context NewContext() { return {kernels_, pool(), NewScratch()}; }

  const cpu::Kernels& kernels_;
};

}  // namespace

std::unique_ptr<Backend> CreateCpuBackend(int num_threads) {
  return std::make_unique<CpuBackend>(*cpu::SupportedKernels().front(),
                                      num_threads > 0 ? num_threads : UsableCores());
}

}  // namespace hadal
