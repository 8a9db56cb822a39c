#include "bench/kernels/kernel_bench_data.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/numeric.h"

namespace hadal {
namespace {

constexpr int64_t kOverlapStride = 8;
constexpr int64_t kRandomValues = (kOverlapStride << 20) + (1 << 16);
constexpr size_t kSlabBytes = size_t{1} << 30;

// The sum of four uniform values is close enough to normal.
float NearlyNormal(uint64_t bits) {
  float sum = 0;
  for (int shift = 0; shift < 64; shift += 16) sum += static_cast<int16_t>(bits >> shift);
  return sum * std::sqrt(3.0F) * 0x1p-16F;
}

}  // namespace

BenchData::BenchData(Backend& backend)
    : backend_(backend),
      constants_(backend.Allocate(7 * kRandomValues + 4 * kRopeDim, MemoryKind::kDevice)),
      random_f32_(reinterpret_cast<float*>(constants_.get())),
      random_bf16_(reinterpret_cast<uint16_t*>(random_f32_ + kRandomValues)),
      frequencies_(reinterpret_cast<float*>(random_bf16_ + kRandomValues)),
      random_e4m3_(reinterpret_cast<uint8_t*>(frequencies_ + kRopeDim)) {
  std::vector<float> values(kRandomValues);
  std::ranges::generate(values, [&] { return NearlyNormal(RandomBits()); });
  backend.Copy(random_f32_, values.data(), values.size() * sizeof(float));
  std::vector<uint16_t> bits(kRandomValues);
  std::ranges::transform(values, bits.begin(), FloatToBf16);
  backend.Copy(random_bf16_, bits.data(), bits.size() * sizeof(uint16_t));
  std::vector<uint8_t> codes(kRandomValues);
  std::ranges::transform(values, codes.begin(),
                         [](float value) { return FloatToE4m3(128 * value); });
  backend.Copy(random_e4m3_, codes.data(), codes.size());
  std::array<float, kRopeDim / 2> frequencies;
  for (int i = 0; i < kRopeDim / 2; ++i) frequencies[i] = std::pow(1e4F, -2.0F * i / kRopeDim);
  backend.Copy(frequencies_, frequencies.data(), sizeof(frequencies));
}

void BenchData::Clear() {
  backend_.Synchronize();
  std::erase_if(slabs_, [](const Slab& slab) { return slab.capacity_bytes > kSlabBytes; });
  for (Slab& slab : slabs_) slab.used_bytes = 0;
  prompts_.clear();
  counter_ = 0;
}

void BenchData::Run(const std::function<void()>& ops) {
  backend_.ReserveScratch(backend_.MeasureScratch(ops));
  ops();
}

std::byte* BenchData::Take(size_t bytes) {
  bytes = RoundUp(bytes, kBufferAlignment);
  auto slab = std::ranges::find_if(
      slabs_, [&](const Slab& s) { return s.used_bytes + bytes <= s.capacity_bytes; });
  if (slab == slabs_.end()) {
    const size_t capacity = std::max(bytes, kSlabBytes);
    slab = slabs_.insert(slab, {backend_.Allocate(capacity, MemoryKind::kDevice), capacity});
  }
  slab->used_bytes += bytes;
  return slab->buffer.get() + slab->used_bytes - bytes;
}

void BenchData::Repeat(std::byte* data, size_t filled_bytes, size_t total_bytes) {
  for (; filled_bytes < total_bytes; filled_bytes *= 2) {
    backend_.Copy(data + filled_bytes, data, std::min(filled_bytes, total_bytes - filled_bytes));
  }
}

Tensor BenchData::Output(DType dtype, int64_t rows, int64_t cols) {
  return Tensor::Dense(Take(rows * cols * ElementBytes(dtype)), dtype, rows, cols);
}

Tensor BenchData::OverlappingRows(DType dtype, int64_t rows, int64_t cols) const {
  HADAL_CHECK(rows * kOverlapStride + cols <= kRandomValues);
  void* data = dtype == DType::kF32 ? static_cast<void*>(random_f32_) : random_bf16_;
  if (dtype == DType::kE4m3) data = random_e4m3_;
  return {data, dtype, rows, cols, kOverlapStride};
}

Tensor BenchData::Random(DType dtype, int64_t rows, int64_t cols) {
  const Tensor tensor = Output(dtype, rows, cols);
  const int64_t count = std::min(rows * cols, kRandomValues / 2);
  const Tensor source = OverlappingRows(dtype, 0, kRandomValues).Cols(RandomBits() % count, count);
  backend_.Copy(tensor.data, source.data, count * ElementBytes(dtype));
  Repeat(tensor.Row<std::byte>(0), count * ElementBytes(dtype), rows * cols * ElementBytes(dtype));
  return tensor;
}

Tensor BenchData::Activations(int64_t rows, int64_t cols) {
  return Random(backend_.info().activation_dtype, rows, cols);
}

Tensor BenchData::Floats(int64_t rows, int64_t cols) { return Random(DType::kF32, rows, cols); }

Tensor BenchData::Fp8Values(int64_t rows, int64_t cols) { return Random(DType::kE4m3, rows, cols); }

Tensor BenchData::Ints(int64_t cols, const std::vector<int32_t>& values) {
  const Tensor tensor = Output(DType::kI32, std::ssize(values) / cols, cols);
  backend_.Copy(tensor.data, values.data(), values.size() * sizeof(int32_t));
  return tensor;
}

Matrix BenchData::Weights(const MatrixShape& shape) {
  const Matrix matrix = {shape, Take(backend_.MatrixBytes(shape))};
  backend_.FillMatrix(matrix, RandomBits(), 1 / std::sqrt(static_cast<float>(shape.cols)));
  return matrix;
}

Batch BenchData::NewBatch(const BenchSequences& sequences) {
  const int rows = sequences.rows();
  const int first_position = sequences.length - sequences.new_tokens;
  std::vector<int32_t> columns(3 * rows);
  for (int row = 0; row < rows; ++row) {
    columns[row] = 1 + row / sequences.new_tokens;
    columns[rows + row] = first_position + row % sequences.new_tokens;
    columns[2 * rows + row] = row % sequences.new_tokens;
  }
  const Tensor fields = Ints(rows, columns);
  std::vector<int32_t> pages((1 + sequences.count) * sequences.pages_each());
  std::iota(pages.begin() + sequences.pages_each(), pages.end(), 0);
  Batch batch = {.num_tokens = rows,
                 .position_limit = sequences.length,
                 .slots = fields.Row<int32_t>(0),
                 .positions = fields.Row<int32_t>(1),
                 .offsets = fields.Row<int32_t>(2),
                 .page_table = Ints(sequences.pages_each(), pages)};
  if (sequences.new_tokens <= kMaxDecodeRows) {
    batch.num_decode_tokens = rows;
    batch.rows_per_decode = sequences.new_tokens;
    return batch;
  }
  std::vector<Segment>& prompts = prompts_.emplace_back();
  for (int i = 0; i < sequences.count; ++i) {
    prompts.push_back({1 + i, i * sequences.new_tokens, sequences.new_tokens, first_position});
  }
  batch.prefills = prompts;
  return batch;
}

Tensor BenchData::RandomSelection(const BenchSequences& sequences, const PagedCache& cache,
                                  int top_k) {
  std::vector<int32_t> entries;
  entries.reserve(sequences.rows() * top_k);
  for (int row = 0; row < sequences.rows(); ++row) {
    const int position = sequences.length - sequences.new_tokens + row % sequences.new_tokens;
    const int run = std::max(cache.VisibleEntries(position) / top_k, 1);
    for (int i = 0; i < top_k; ++i) entries.push_back(i * run + RandomBits() % run);
  }
  return Ints(top_k, entries);
}

PagedCache BenchData::NewCache(PagedCache cache, const BenchSequences& sequences, int filled_tokens,
                               const std::function<void(const Batch&, const PagedCache&)>& fill) {
  const size_t bytes = sequences.count * sequences.pages_each() * cache.page_bytes();
  std::byte* data = Take(bytes);
  cache.data = data;
  const int tokens = RoundUp(std::min(filled_tokens, sequences.length), kPageTokens);
  fill(NewBatch({.new_tokens = tokens, .length = tokens}), cache);
  Repeat(data, tokens / kPageTokens * cache.page_bytes(), bytes);
  return cache;
}

RingCache BenchData::NewRing(CacheFormat format, int width, int span, int num_sequences) {
  RingCache ring = {nullptr, format, width, span + kMaxDecodeRows};
  const size_t bytes = (1 + num_sequences) * ring.slot_bytes();
  ring.data = Take(bytes);
  backend_.Zero(ring.data, bytes);
  return ring;
}

void BenchData::CopyToAllSlots(const RingCache& ring, int num_sequences) {
  Repeat(static_cast<std::byte*>(ring.data) + ring.slot_bytes(), ring.slot_bytes(),
         num_sequences * ring.slot_bytes());
}

}  // namespace hadal
