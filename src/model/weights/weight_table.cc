#include "model/weights/weight_table.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/numeric.h"
#include "checkpoint/block_formats.h"
#include "checkpoint/row_table.h"

namespace hadal {
namespace {

void CheckSupported(const MatrixWeight& weight) {
  const MatrixShape& shape = weight.matrix.shape;
  const FormatTraits& traits = TraitsOf(shape.format);
  const std::string& module = weight.parts.front().module;
  if (shape.cols % traits.col_multiple != 0) {
    Fail(ErrorCode::kUnsupported, "{}: has {} columns, but {} needs a multiple of {}", module,
         shape.cols, traits.name, traits.col_multiple);
  }
  if (weight.role == MatrixRole::kLookup && traits.scale_rows != 0 &&
      !IsBlockFormat(shape.format)) {
    Fail(ErrorCode::kUnsupported,
         "{}: is {}, but an embedding must be F32, BF16, F16 or a GGUF type", module, traits.name);
  }
  for (const MatrixPart& part : weight.parts) {
    if (!CanCutAtRow(shape.format, part.first_row)) {
      Fail(ErrorCode::kUnsupported, "{}: its groups of {} rows cut the scale blocks of {}",
           part.module, shape.rows, traits.name);
    }
  }
}

}  // namespace

bool CanCutAtRow(WeightFormat format, int64_t row) {
  const int block = TraitsOf(format).scale_rows;
  return block == 0 || row % block == 0;
}

bool CanCutAtColumn(WeightFormat format, int64_t col) {
  const int block = TraitsOf(format).scale_cols;
  return block == 0 || col % block == 0;
}

Matrix WeightTable::Linear(const std::string& module, int rows, int cols, MatrixRole role) {
  return Stacked({{.module = module, .rows = rows, .cols = cols}}, rows, cols, role);
}

Matrix WeightTable::Sliced(MatrixPart whole, Slice slice, MatrixRole role) {
  const bool by_columns = role == MatrixRole::kBranchOutput;
  (by_columns ? whole.first_col : whole.first_row) = slice.first;
  const int rows = by_columns ? whole.rows : slice.count;
  const int cols = by_columns ? slice.count : whole.cols;
  return Stacked({std::move(whole)}, rows, cols, role);
}

Matrix WeightTable::Grouped(const std::string& module, int groups, Slice held, int rows, int cols,
                            MatrixUse use) {
  std::vector<MatrixPart> parts(held.count, {module, int64_t{groups} * rows, cols});
  for (int i = 0; i < held.count; ++i) parts[i].first_row = int64_t{held.first + i} * rows;
  return Stacked(std::move(parts), rows, cols, MatrixRole::kLinear, use);
}

Matrix WeightTable::Stacked(std::vector<MatrixPart> parts, int rows, int cols, MatrixRole role,
                            MatrixUse use) {
  return Place(Claim(std::move(parts), rows, cols, role, use), arena_);
}

Matrix WeightTable::LookupOnHost(MatrixPart whole) {
  const int rows = whole.rows;
  const int cols = whole.cols;
  return Place(Claim({std::move(whole)}, rows, cols, MatrixRole::kLookup), host_arena_);
}

RowTable* WeightTable::OnDisk(const MatrixPart& whole) {
  RowTable* table = on_disk_
                        .emplace_back(std::make_shared<RowTable>(source_.ClaimRowTable(whole),
                                                                 whole.rows, whole.cols))
                        .get();
  disk_bytes_ += table->bytes();
  entries_.push_back({all_bytes(), [table] { table->Open(); }});
  return table;
}

MatrixWeight WeightTable::Claim(std::vector<MatrixPart> parts, int rows, int cols, MatrixRole role,
                                MatrixUse use) {
  const MatrixShape shape = {.format = source_.FormatOf(parts.front(), role),
                             .groups = static_cast<int>(parts.size()),
                             .rows = rows,
                             .cols = cols,
                             .use = use};
  MatrixWeight weight = {.matrix = {shape}, .role = role, .parts = std::move(parts)};
  source_.Claim(weight);
  CheckSupported(weight);
  return weight;
}

Matrix WeightTable::Place(MatrixWeight weight, Arena& arena) {
  const int64_t start = all_bytes();
  weight.matrix.data = arena.Take(backend_.MatrixBytes(weight.matrix.shape));
  if (weight.role == MatrixRole::kLookup) lookup_bytes_ += all_bytes() - start;
  const Matrix matrix = weight.matrix;
  entries_.push_back(
      {all_bytes(), [this, weight = std::move(weight)] { source_.Load(weight, backend_); }});
  return matrix;
}

const float* WeightTable::Floats(FloatWeight weight,
                                 std::function<void(std::vector<float>&)> adjust) {
  source_.Claim(weight);
  const int64_t count = weight.num_elements();
  return Array<float>(count, [this, weight = std::move(weight), adjust = std::move(adjust)] {
    std::vector<float> values = source_.Read(weight);
    if (adjust) adjust(values);
    return values;
  });
}

Tensor WeightTable::Row(FloatWeight weight) {
  const DType dtype = backend_.info().activation_dtype;
  const int64_t count = weight.num_elements();
  if (dtype == DType::kF32) {
    return Tensor::Dense(const_cast<float*>(Floats(std::move(weight))), dtype, 1, count);
  }
  source_.Claim(weight);
  const uint16_t* data = Array<uint16_t>(count, [this, count, weight = std::move(weight)] {
    std::vector<uint16_t> bits(count);
    std::ranges::transform(source_.Read(weight), bits.begin(), FloatToBf16);
    return bits;
  });
  return Tensor::Dense(const_cast<uint16_t*>(data), dtype, 1, count);
}

const int32_t* WeightTable::Indices(IndexWeight weight) {
  source_.Claim(weight);
  const int64_t count = weight.rows * weight.cols;
  return Table(count, [this, weight = std::move(weight)] { return source_.Read(weight); });
}

const int32_t* WeightTable::Table(int64_t count, std::function<std::vector<int32_t>()> make) {
  const int64_t start = bytes();
  const int32_t* data = Array<int32_t>(count, std::move(make));
  lookup_bytes_ += bytes() - start;
  return data;
}

void WeightTable::Load(const LoadProgress& progress) const {
  for (const Entry& entry : entries_) {
    entry.load();
    if (progress) progress(entry.end_byte, all_bytes());
  }
  backend_.Synchronize();
}

std::optional<std::string> WeightTable::TakeReadFailure() {
  std::optional<std::string> any;
  for (const auto& table : on_disk_) {
    if (std::optional<std::string> failure = table->TakeFailure()) any = std::move(failure);
  }
  return any;
}

}  // namespace hadal
