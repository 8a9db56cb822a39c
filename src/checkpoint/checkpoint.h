// The tensors of a model folder, by name. One thread at a time looks tensors up; any thread may
// read and release what it got, for as long as the Checkpoint lives.
//
// Looking up reads no weights, so a loader can check every tensor before it reads the first.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "checkpoint/row_table_files.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/stored_matrix.h"

namespace hadal {

class Checkpoint {
 public:
  // Maps the shards that model.safetensors.index.json names, or else the folder's safetensors
  // files, and checks every header. Other containers are refused by name.
  explicit Checkpoint(const std::filesystem::path& folder);

  // These do not count as use.
  bool Contains(std::string_view name) const { return Find(name) != nullptr; }
  bool ContainsPrefix(std::string_view prefix) const;
  const StoredTensor* Find(std::string_view name) const;

  // Throws if the tensor is missing or has another shape.
  const StoredTensor& GetTensor(std::string_view name, const Shape& shape);
  // The same, and it must be F32, BF16 or F16.
  const StoredTensor& GetFloats(std::string_view name, const Shape& shape);

  // The [rows, cols] matrix in the tensor `name`, such as "layers.0.attn.wq_a.weight". Its own type
  // and the scales beside it decide the format; one that Hadal lacks is refused by name.
  StoredMatrix GetMatrix(std::string_view name, int64_t rows, int64_t cols);

  // Where the rows of a [rows, cols] table lie. They are floats, or E4M3 with an E8M0 scale for
  // every 32 values.
  RowTableFiles GetRowTable(std::string_view name, int64_t rows, int64_t cols);

  // Counts as used every tensor whose name starts with `prefix`.
  void Ignore(std::string_view prefix);
  // Throws if a tensor was neither asked for nor ignored.
  void CheckAllUsed() const;

  std::span<const SafetensorsFile> files() const { return files_; }

  // Gives back the memory that reading took. The data stays readable.
  void Release(const StoredMatrix& matrix) const;
  void Release(const StoredTensor& tensor) const;

 private:
  struct Entry {
    const StoredTensor* tensor;
    bool used = false;
  };

  const StoredTensor* Use(std::string_view name);
  const StoredTensor& Require(std::string_view name);
  const StoredTensor* UseScales(std::string_view module);
  FilePlace PlaceOf(const StoredTensor& tensor) const;
  void ReleaseBytes(std::span<const std::byte> bytes) const;

  std::vector<SafetensorsFile> files_;
  std::map<std::string_view, Entry> entries_;
};

}  // namespace hadal
