// A job is three parallel loops: prepare the tokens, gate and up, down. A task is two strips of one
// expert, so that even a single expert keeps every thread reading memory.
#include "backend/experts/cpu_experts.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <limits>

#include "base/numeric.h"

namespace hadal::experts {
namespace {

// Longer than a decode step, so that no thread has to be woken within one.
constexpr std::chrono::milliseconds kSpinTime{20};

constexpr int kPreparedCols = 1024;  // In one task; a multiple of every unit.
constexpr int kDownStrips = 2;       // In one task: a cache line of outputs.

using StripSums = std::array<float, kMaxStripTokens * kStripRows>;

int PaddedCols(const gpu::PackedMatrix& matrix) {
  return matrix.units_per_strip * gpu::UnitCols(matrix.element);
}

int64_t GroupBytes(const gpu::PackedMatrix& matrix) {
  return int64_t{matrix.group_strips} * matrix.units_per_strip * gpu::UnitBytes(matrix.element);
}

float SwiGlu(float gate, float up, float limit) {
  const float bound = limit > 0 ? limit : std::numeric_limits<float>::infinity();
  gate = std::min(gate, bound);
  return gate / (1 + std::exp(-gate)) * std::clamp(up, -bound, bound);
}

}  // namespace

int64_t PackedFfn::ExpertBytes() const {
  return GroupBytes(gate) + GroupBytes(up) + GroupBytes(down);
}

void CpuExperts::Inputs::Fit(const gpu::PackedMatrix& matrix, int rows) {
  // The odd line keeps rows out of each other's cache sets.
  const size_t lines = matrix.units_per_strip * InputUnitBytes(matrix.element) / sizeof(Line) + 1;
  row_lines_ = std::max(row_lines_, lines);
  lines_.resize(row_lines_ * rows);
}

CpuExperts::CpuExperts(std::span<const PackedFfn> layers, int max_tokens, int max_rows,
                       int num_threads, const Products& products)
    : products_(products), pool_(num_threads, kSpinTime) {
  for (const PackedFfn& ffn : layers) {
    tokens_.Fit(ffn.gate, max_tokens);
    hidden_.Fit(ffn.down, max_rows);
  }
}

void CpuExperts::Run(const ExpertJob& job) {
  if (job.tiles.empty()) return;
  PrepareTokens(job);
  const int strips = job.ffn->gate.strips();
  pool_.ParallelFor(std::ssize(job.tiles) * strips, [&](int64_t task, int /*thread*/) {
    GateAndUp(job, job.tiles[task / strips], static_cast<int>(task % strips));
  });
  const int runs = CeilDiv(job.ffn->down.strips(), kDownStrips);
  pool_.ParallelFor(std::ssize(job.tiles) * runs, [&](int64_t task, int /*thread*/) {
    Down(job, job.tiles[task / runs], static_cast<int>(task % runs) * kDownStrips);
  });
}

void CpuExperts::PrepareTokens(const ExpertJob& job) {
  const gpu::PackedMatrix& gate = job.ffn->gate;
  const int runs = CeilDiv(PaddedCols(gate), kPreparedCols);
  pool_.ParallelFor(int64_t{job.num_tokens} * runs, [&](int64_t task, int /*thread*/) {
    const int token = static_cast<int>(task / runs);
    const int first = static_cast<int>(task % runs) * kPreparedCols;
    std::array<float, kPreparedCols> values = {};
    const uint16_t* x = job.x + int64_t{token} * gate.cols + first;
    std::transform(x, x + std::min(kPreparedCols, gate.cols - first), values.begin(), Bf16ToFloat);
    PrepareInput(gate.element, values.data(), first,
                 std::min(kPreparedCols, PaddedCols(gate) - first), tokens_.Row(token));
  });
}

void CpuExperts::Multiply(const gpu::PackedMatrix& matrix, int strip, const std::byte* next,
                          std::span<const std::byte* const> inputs, float* sums) const {
  products_.multiply({.element = matrix.element,
                      .num_units = matrix.units_per_strip,
                      .units = matrix.Units(strip),
                      .block_scales = matrix.block_scales ? matrix.BlockScales(strip) : nullptr,
                      .next = next,
                      .inputs = inputs.data(),
                      .num_tokens = static_cast<int>(inputs.size()),
                      .sums = sums});
  if (matrix.row_scales == nullptr) return;
  for (size_t i = 0; i < inputs.size() * kStripRows; ++i) {
    sums[i] *= matrix.row_scales[int64_t{strip} * kStripRows + i % kStripRows];
  }
}

void CpuExperts::GateAndUp(const ExpertJob& job, const Tile& tile, int strip) {
  const auto& [gate, up, down] = *job.ffn;
  const int first_col = strip * kStripRows;
  const int width = std::min(kStripRows, gate.rows - first_col);
  // The last strip also writes the padding.
  const int count = strip + 1 < gate.strips() ? kStripRows : PaddedCols(down) - first_col;
  const int up_strip = up.Strip(tile.expert, strip);
  for (int done = 0; done < tile.rows; done += kMaxStripTokens) {
    const int first_row = tile.first_row + done;
    const size_t rows = std::min(kMaxStripTokens, tile.rows - done);
    std::array<const std::byte*, kMaxStripTokens> inputs;
    for (size_t i = 0; i < rows; ++i) inputs[i] = tokens_.Row(job.row_tokens[first_row + i]);
    StripSums gates;
    StripSums ups;
    Multiply(gate, gate.Strip(tile.expert, strip), up.Units(up_strip), {inputs.data(), rows},
             gates.data());
    Multiply(up, up_strip, nullptr, {inputs.data(), rows}, ups.data());
    std::array<float, gpu::UnitCols(Element::kE2m1)> hidden = {};
    for (size_t i = 0; i < rows; ++i) {
      for (int col = 0; col < width; ++col) {
        hidden[col] =
            SwiGlu(gates[i * kStripRows + col], ups[i * kStripRows + col], job.swiglu_limit);
      }
      PrepareInput(down.element, hidden.data(), first_col, count, hidden_.Row(first_row + i));
    }
  }
}

void CpuExperts::Down(const ExpertJob& job, const Tile& tile, int first_strip) {
  const gpu::PackedMatrix& down = job.ffn->down;
  const int end_strip = std::min(first_strip + kDownStrips, down.strips());
  for (int done = 0; done < tile.rows; done += kMaxStripTokens) {
    const int first_row = tile.first_row + done;
    const size_t rows = std::min(kMaxStripTokens, tile.rows - done);
    std::array<const std::byte*, kMaxStripTokens> inputs;
    for (size_t i = 0; i < rows; ++i) inputs[i] = hidden_.Row(first_row + i);
    for (int index = first_strip; index < end_strip; ++index) {
      const int strip = down.Strip(tile.expert, index);
      StripSums sums;
      Multiply(down, strip, index + 1 < end_strip ? down.Units(strip + 1) : nullptr,
               {inputs.data(), rows}, sums.data());
      const int width = std::min(kStripRows, down.rows - index * kStripRows);
      for (size_t i = 0; i < rows; ++i) {
        const float* row = &sums[i * kStripRows];
        std::transform(row, row + width, job.out + (first_row + i) * down.rows + index * kStripRows,
                       FloatToBf16);
      }
    }
  }
}

double MeasureReadBandwidth(std::span<const PackedFfn> layers, int num_threads) {
  constexpr int64_t kMaxBytes = int64_t{4} << 30;
  constexpr int64_t kChunkBytes = 2 << 20;
  constexpr int kPasses = 4;  // The first may share the cores with threads that still spin.
  std::vector<std::span<const std::byte>> chunks;
  int64_t total = 0;
  for (const PackedFfn& ffn : layers) {
    for (const gpu::PackedMatrix* matrix : {&ffn.gate, &ffn.up, &ffn.down}) {
      const int64_t bytes = matrix->groups * GroupBytes(*matrix);
      for (int64_t done = 0; done < bytes && total < kMaxBytes; done += kChunkBytes) {
        chunks.emplace_back(matrix->values + done, std::min(kChunkBytes, bytes - done));
        total += std::ssize(chunks.back());
      }
    }
  }
  const Products& products = *SupportedProducts().front();
  ThreadPool pool(num_threads);
  std::atomic<uint32_t> checksum = 0;
  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    pool.ParallelFor(std::ssize(chunks), [&](int64_t index, int /*thread*/) {
      checksum += products.checksum(chunks[index].data(), chunks[index].size());
    });
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(total) / time.count());
  }
  return best;
}

}  // namespace hadal::experts
