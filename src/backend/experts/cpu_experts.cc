// A job is three phases: prepare the tokens, gate and up, down. A task is a few strips of one
// expert, so that even a single expert keeps every thread reading memory.
#include "backend/experts/cpu_experts.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "base/numeric.h"

namespace hadal::experts {
namespace {

// Longer than a decode step, so that no thread has to be woken within one.
constexpr std::chrono::milliseconds kSpinTime{20};

constexpr int kPreparedCols = 1024;        // In one task; a multiple of every unit.
constexpr int kDownStrips = 2;             // In one task: a cache line of outputs.
constexpr int kMaxMatrixUnitBlocks = 384;  // 72 MiB for V4-Flash.

// Of the gate, in one task. The block formats make and take hidden values 32 at a time.
int GateStrips(const PackedFfn& ffn) {
  const std::array elements = {ffn.gate.element, ffn.up.element, ffn.down.element};
  return std::ranges::count(elements, Element::kBlocks) > 0 ? 2 : 1;
}

bool SharesInput(const PackedFfn& ffn) { return ffn.gate.element == ffn.up.element; }

int PaddedCols(const PackedMatrix& matrix) {
  return RoundUp(matrix.cols, UnitCols(matrix.element));
}

// Fewer than a strip has, in a view of some columns.
int NumUnits(const PackedMatrix& matrix) { return CeilDiv(matrix.cols, UnitCols(matrix.element)); }

int64_t GroupBytes(const PackedMatrix& matrix) {
  return int64_t{matrix.strips()} * matrix.units_per_strip * matrix.unit_bytes;
}

// Null after an expert's last.
const std::byte* StripAfter(const PackedMatrix& matrix, int expert, int index) {
  return index + 1 < matrix.strips() ? matrix.Units(expert, index + 1) : nullptr;
}

float SwiGlu(float gate, float up, float limit) {
  const float bound = limit > 0 ? limit : std::numeric_limits<float>::infinity();
  gate = std::min(gate, bound);
  return gate / (1 + std::exp(-gate)) * std::clamp(up, -bound, bound);
}

}  // namespace

PackedFfn PackedFfn::OfSlots(const Ffn& at_zero, int64_t far_bytes) {
  PackedFfn ffn = {Packed(at_zero.gate), Packed(at_zero.up), Packed(at_zero.down)};
  for (PackedMatrix* matrix : {&ffn.gate, &ffn.up, &ffn.down}) {
    matrix->group_bytes = kBufferAlignment;
    matrix->far_bytes = far_bytes;
  }
  return ffn;
}

int64_t PackedFfn::ExpertBytes() const {
  return GroupBytes(gate) + GroupBytes(up) + GroupBytes(down);
}

PackedFfn PackedFfn::Channels(int first, int count) const {
  PackedFfn part = {gate.Rows(first, count), up.Rows(first, count), down};
  const int first_unit = first / UnitCols(down.element);
  part.down.values += first_unit * down.unit_bytes;
  if (down.block_scales != nullptr) part.down.block_scales += first_unit;
  part.down.cols = count;
  return part;
}

void CpuExperts::Inputs::Fit(const PackedMatrix& matrix, int rows) {
  // The odd line keeps rows out of each other's cache sets.
  const size_t lines = matrix.units_per_strip * InputUnitBytes(matrix.element) / sizeof(Line) + 1;
  row_lines_ = std::max(row_lines_, lines);
  lines_.resize(row_lines_ * rows);
}

CpuExperts::CpuExperts(std::span<const PackedFfn> layers, int max_tokens, int max_rows,
                       int num_threads, const Products& products)
    : products_(products), phases_(num_threads, kSpinTime) {
  for (const PackedFfn& ffn : layers) {
    tokens_.Fit(ffn.gate, max_tokens);
    if (!SharesInput(ffn)) up_tokens_.Fit(ffn.up, max_tokens);
    hidden_.Fit(ffn.down, max_rows);
    if (!TakesMatrixUnit(ffn)) continue;
    const size_t blocks = std::min(kMaxMatrixUnitBlocks, CeilDiv(max_rows, 2));
    num_tile_units_ =
        std::max(num_tile_units_, blocks * (ffn.gate.units_per_strip + ffn.down.units_per_strip));
  }
  tile_units_ = std::make_unique<TileUnit[]>(num_tile_units_);
  blocks_.reserve(max_rows);
}

bool CpuExperts::TakesMatrixUnit(const PackedFfn& ffn) const {
  return products_.multiply_tiles != nullptr && ffn.gate.element == Element::kE2m1 &&
         SharesInput(ffn) && ffn.down.element == Element::kE2m1;
}

void CpuExperts::Run(const ExpertJob& job) {
  if (job.tiles.empty()) return;
  job_ = job;
  CutIntoBlocks();
  phases_.Run(*this);
}

int CpuExperts::TasksPerItem(int phase) const {
  if (phase == kPrepare) return CeilDiv(job_.ffn->gate.cols, kPreparedCols);
  if (phase == kGateAndUp) return CeilDiv(job_.ffn->gate.strips(), GateStrips(*job_.ffn));
  return CeilDiv(job_.ffn->down.strips(), kDownStrips);
}

int CpuExperts::NumTasks(int phase) const {
  const int items = phase == kPrepare ? tokens_to_prepare_ + blocks_to_prepare_
                                      : static_cast<int>(blocks_.size());
  return items * TasksPerItem(phase);
}

void CpuExperts::RunTask(int phase, int task) {
  const auto [item, part] = std::div(task, TasksPerItem(phase));
  if (phase == kGateAndUp) return GateAndUp(blocks_[item], part * GateStrips(*job_.ffn));
  if (phase == kDown) return Down(blocks_[item], part * kDownStrips);
  if (item < tokens_to_prepare_) return PrepareToken(item, part * kPreparedCols);
  PrepareBlock(blocks_[item - tokens_to_prepare_], part * kPreparedCols);
}

std::span<const std::byte> CpuExperts::FirstBytes(int phase, int task) const {
  constexpr int64_t kMaxBytes = 128 << 10;  // More than a core reads while it waits.
  const auto [item, part] = std::div(task, TasksPerItem(phase));
  const PackedMatrix& matrix = phase == kDown ? job_.ffn->down : job_.ffn->gate;
  const int index = part * (phase == kDown ? kDownStrips : GateStrips(*job_.ffn));
  const int strips = NumUnits(matrix) == matrix.units_per_strip ? matrix.strips() - index : 1;
  const int64_t bytes = int64_t{strips} * NumUnits(matrix) * matrix.unit_bytes;
  return {matrix.Units(blocks_[item].expert, index),
          static_cast<size_t>(std::min(kMaxBytes, bytes))};
}

void CpuExperts::CutIntoBlocks() {
  const int token_units = job_.ffn->gate.units_per_strip;
  const int units = token_units + job_.ffn->down.units_per_strip;
  size_t units_taken = 0;
  bool takes_vectors = false;
  blocks_.clear();
  for (const Tile& tile : job_.tiles) {
    for (int done = 0; done < tile.rows; done += kMaxStripTokens) {
      Block block = {tile.place, tile.first_row + done,
                     std::min(kMaxStripTokens, tile.rows - done)};
      if (block.rows >= job_.matrix_unit_rows && TakesMatrixUnit(*job_.ffn) &&
          units_taken + units <= num_tile_units_) {
        block.tokens = &tile_units_[units_taken];
        block.hidden = block.tokens + token_units;
        units_taken += units;
      }
      takes_vectors |= block.tokens == nullptr;
      blocks_.push_back(block);
    }
  }
  tokens_to_prepare_ = takes_vectors ? job_.num_tokens : 0;
  blocks_to_prepare_ = units_taken > 0 ? static_cast<int>(blocks_.size()) : 0;
}

void CpuExperts::Prepare(Element element, const float* values, int first, int count,
                         std::byte* input) const {
  if (element != Element::kBlocks) return PrepareInput(element, values, first, count, input);
  products_.block_products->round(
      values, count / blocks::kSubBlockCols,
      reinterpret_cast<blocks::Input*>(input) + first / blocks::kSubBlockCols);
}

void CpuExperts::PrepareToken(int token, int first_col) {
  const PackedMatrix& gate = job_.ffn->gate;
  std::array<float, kPreparedCols> values = {};
  const uint16_t* x = job_.x + int64_t{token} * gate.cols + first_col;
  std::transform(x, x + std::min(kPreparedCols, gate.cols - first_col), values.begin(),
                 Bf16ToFloat);
  const auto prepare = [&](const PackedMatrix& matrix, Inputs& inputs) {
    Prepare(matrix.element, values.data(), first_col,
            std::min(kPreparedCols, PaddedCols(matrix) - first_col), inputs.Row(token));
  };
  prepare(gate, tokens_);
  if (!SharesInput(*job_.ffn)) prepare(job_.ffn->up, up_tokens_);
}

void CpuExperts::PrepareBlock(const Block& block, int first_col) {
  if (block.tokens == nullptr) return;
  const PackedMatrix& gate = job_.ffn->gate;
  std::array<uint16_t, kPreparedCols> values = {};
  for (int i = 0; i < block.rows; ++i) {
    const uint16_t* x = job_.x + int64_t{job_.row_tokens[block.first_row + i]} * gate.cols;
    std::copy_n(x + first_col, std::min(kPreparedCols, gate.cols - first_col), values.begin());
    PrepareTileInput(values.data(), first_col,
                     std::min(kPreparedCols, PaddedCols(gate) - first_col), i, block.tokens);
  }
}

// Of two strips.
struct CpuExperts::Sums {
  float* Row(int token, int strip) { return &values[token * token_stride + strip * strip_stride]; }
  float At(int token, int row) { return Row(token, row / kStripRows)[row % kStripRows]; }

  alignas(64) std::array<float, kMaxStripTokens * blocks::kProductRows> values;
  int token_stride;
  int strip_stride;
};

void CpuExperts::Multiply(const PackedMatrix& matrix, int first_strip, int num_strips,
                          const std::byte* next, const Block& block, const BlockInputs& inputs,
                          Sums& sums) const {
  const auto units = [&](int strip) { return matrix.Units(block.expert, first_strip + strip); };
  if (matrix.element == Element::kBlocks) {
    std::array<const blocks::Input*, kMaxStripTokens> rounded;
    for (int i = 0; i < block.rows; ++i)
      rounded[i] = reinterpret_cast<const blocks::Input*>(inputs[i]);
    sums.token_stride = blocks::kProductRows;
    sums.strip_stride = kStripRows;
    return products_.block_products->multiply({.format = matrix.format,
                                               .cols = matrix.cols,
                                               .units = units(0),
                                               .strip_bytes = units(1) - units(0),
                                               .next = next,
                                               .inputs = rounded.data(),
                                               .num_tokens = block.rows,
                                               .sums = sums.values.data()});
  }
  sums.token_stride = kStripRows;
  sums.strip_stride = kMaxStripTokens * kStripRows;
  const auto multiply = block.tokens != nullptr ? products_.multiply_tiles : products_.multiply;
  for (int index = 0; index < num_strips; ++index) {
    const int strip = first_strip + index;
    float* out = sums.Row(0, index);
    multiply(
        {.element = matrix.element,
         .num_units = NumUnits(matrix),
         .units = units(index),
         .block_scales = matrix.block_scales ? matrix.BlockScales(block.expert, strip) : nullptr,
         .next = index + 1 < num_strips ? units(index + 1) : next,
         .inputs = inputs.data(),
         .num_tokens = block.rows,
         .sums = out});
    for (int i = 0; i < block.rows * kStripRows && matrix.row_scales != nullptr; ++i) {
      out[i] *= matrix.RowScales(block.expert)[strip * kStripRows + i % kStripRows];
    }
  }
}

void CpuExperts::GateAndUp(const Block& block, int first_strip) {
  const auto& [gate, up, down] = *job_.ffn;
  const auto inputs = [&](Inputs& tokens) {
    BlockInputs rows = {reinterpret_cast<const std::byte*>(block.tokens)};
    for (int i = 0; i < block.rows && block.tokens == nullptr; ++i) {
      rows[i] = tokens.Row(job_.row_tokens[block.first_row + i]);
    }
    return rows;
  };
  const int strips = std::min(GateStrips(*job_.ffn), gate.strips() - first_strip);
  const std::byte* next = StripAfter(gate, block.expert, first_strip + strips - 1);
  Sums gates;
  Sums ups;
  Multiply(gate, first_strip, strips, up.Units(block.expert, first_strip), block, inputs(tokens_),
           gates);
  Multiply(up, first_strip, strips, next, block,
           inputs(SharesInput(*job_.ffn) ? tokens_ : up_tokens_), ups);

  const int first_col = first_strip * kStripRows;
  const int width = std::min(strips * kStripRows, gate.rows - first_col);
  // The last task also writes the padding.
  const int count = next != nullptr ? width : PaddedCols(down) - first_col;
  std::array<float, UnitCols(Element::kE2m1)> hidden = {};
  for (int i = 0; i < block.rows; ++i) {
    for (int col = 0; col < width; ++col) {
      hidden[col] = SwiGlu(gates.At(i, col), ups.At(i, col), job_.swiglu_limit);
    }
    if (block.hidden == nullptr) {
      Prepare(down.element, hidden.data(), first_col, count, hidden_.Row(block.first_row + i));
    } else {
      std::array<uint16_t, hidden.size()> rounded;
      std::transform(hidden.begin(), hidden.begin() + count, rounded.begin(), FloatToBf16);
      PrepareTileInput(rounded.data(), first_col, count, i, block.hidden);
    }
  }
}

void CpuExperts::Down(const Block& block, int first_strip) {
  const PackedMatrix& down = job_.ffn->down;
  BlockInputs inputs = {reinterpret_cast<const std::byte*>(block.hidden)};
  for (int i = 0; i < block.rows && block.hidden == nullptr; ++i) {
    inputs[i] = hidden_.Row(block.first_row + i);
  }
  const int strips = std::min(kDownStrips, down.strips() - first_strip);
  Sums sums;
  Multiply(down, first_strip, strips, StripAfter(down, block.expert, first_strip + strips - 1),
           block, inputs, sums);
  for (int index = 0; index < strips; ++index) {
    const int first_col = (first_strip + index) * kStripRows;
    const int width = std::min(kStripRows, down.rows - first_col);
    for (int i = 0; i < block.rows; ++i) {
      const float* row = sums.Row(i, index);
      std::transform(row, row + width,
                     job_.out + int64_t{block.first_row + i} * down.rows + first_col, FloatToBf16);
    }
  }
}

double MeasureReadBandwidth(std::span<const std::byte> memory, int num_threads) {
  constexpr int64_t kMaxBytes = int64_t{4} << 30;
  constexpr int64_t kChunkBytes = 2 << 20;
  constexpr int kPasses = 4;  // The first may share the cores with threads that still spin.
  std::vector<std::span<const std::byte>> chunks;
  const int64_t total = std::min<int64_t>(std::ssize(memory), kMaxBytes);
  for (int64_t done = 0; done < total; done += kChunkBytes) {
    chunks.push_back(memory.subspan(done, std::min(kChunkBytes, total - done)));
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
