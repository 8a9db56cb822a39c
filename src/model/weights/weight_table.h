// The weights that a model's layers declare. A declaration is checked against the source and gets
// its place in memory at once; Load fills all the places later.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "model/arena.h"
#include "model/model.h"
#include "model/weights/weight_source.h"

namespace hadal {

class WeightTable {
 public:
  // Borrows the back end and the source.
  WeightTable(Backend& backend, WeightSource& source, Arena arena, Arena host_arena)
      : backend_(backend), source_(source), arena_(arena), host_arena_(host_arena) {}

  // `module`.weight, [rows, cols].
  Matrix Linear(const std::string& module, int rows, int cols,
                MatrixRole role = MatrixRole::kLinear);
  // Some rows of a stored matrix, or some columns if it is kBranchOutput.
  Matrix Sliced(MatrixPart whole, Slice slice, MatrixRole role);
  // The `held` groups of `module`.weight, [groups * rows, cols], cut by rows.
  Matrix Grouped(const std::string& module, int groups, Slice held, int rows, int cols,
                 MatrixUse use);
  // One group of [rows, cols] from each part. They must be stored in one format.
  Matrix Stacked(std::vector<MatrixPart> parts, int rows, int cols, MatrixRole role,
                 MatrixUse use = MatrixUse::kPlain);
  // Checks the same, and gives it no memory.
  MatrixWeight Claim(std::vector<MatrixPart> parts, int rows, int cols, MatrixRole role,
                     MatrixUse use = MatrixUse::kPlain);
  Matrix LookupOnHost(MatrixPart whole);
  // A table that stays in the checkpoint's files. It lives as long as this one.
  RowTable* OnDisk(const MatrixPart& whole);

  // The FormatTraits::cut_granule of a stored matrix.
  int Granule(const MatrixPart& whole, MatrixRole role = MatrixRole::kLinear) const {
    return TraitsOf(source_.FormatOf(whole, role)).cut_granule;
  }

  // `adjust` may change the values when they have been read.
  const float* Floats(FloatWeight weight, std::function<void(std::vector<float>&)> adjust = {});
  // As one row of activations.
  Tensor Row(FloatWeight weight);
  const int32_t* Indices(IndexWeight weight);

  // Values that `make` gives when they are loaded, of which a token reads a few.
  const int32_t* Table(int64_t count, std::function<std::vector<int32_t>()> make);

  // Values that follow from the config.
  template <typename T>
  const T* Constant(std::vector<T> values) {
    const auto count = static_cast<int64_t>(values.size());
    return Array<T>(count, [values = std::move(values)] { return values; });
  }

  void Load(const LoadProgress& progress) const;
  // As in Model.
  std::optional<std::string> TakeReadFailure();

  const std::vector<std::shared_ptr<RowTable>>& tables() const { return on_disk_; }
  WeightSource& source() const { return source_; }
  int64_t bytes() const { return arena_.used_bytes(); }
  int64_t host_bytes() const { return host_arena_.used_bytes(); }
  int64_t disk_bytes() const { return disk_bytes_; }
  // Without the tables that a token reads only one row of.
  int64_t streamed_bytes() const { return all_bytes() - lookup_bytes_; }

 private:
  struct Entry {
    int64_t end_byte = 0;
    std::function<void()> load;
  };

  int64_t all_bytes() const { return bytes() + host_bytes(); }
  Matrix Place(MatrixWeight weight, Arena& arena);

  template <typename T>
  const T* Array(int64_t count, std::function<std::vector<T>()> read) {
    void* data = arena_.Take(count * sizeof(T));
    entries_.push_back({all_bytes(), [this, data, count, read = std::move(read)] {
                          backend_.Copy(data, read().data(), count * sizeof(T));
                        }});
    return static_cast<const T*>(data);
  }

  Backend& backend_;
  WeightSource& source_;
  Arena arena_;
  Arena host_arena_;
  int64_t lookup_bytes_ = 0;
  int64_t disk_bytes_ = 0;
  std::vector<Entry> entries_;
  std::vector<std::shared_ptr<RowTable>> on_disk_;
};

// Whether a matrix in this format can be cut before this row, or before this column.
bool CanCutAtRow(WeightFormat format, int64_t row);
bool CanCutAtColumn(WeightFormat format, int64_t col);

}  // namespace hadal
