// Where a table that is read row by row lies in a checkpoint.
#pragma once

#include <cstdint>
#include <filesystem>

#include "checkpoint/stored_matrix.h"

namespace hadal {

struct FilePlace {
  std::filesystem::path path;
  int64_t offset = 0;
};

enum class ScalePlace {
  kApart,     // At RowTableFiles::scales, if the format has any.
  kAfterRow,  // These two: among the values of kFp8SmallBlock.
  kBeforeBlock,
};

struct RowTableFiles {
  // Each row is a matrix of its own in this format, with E8M0 scales if it has any.
  WeightFormat format = WeightFormat::kFp8SmallBlock;
  FilePlace values;  // Without a path, the rows are made up.
  FilePlace scales;
  ScalePlace scale_place = ScalePlace::kApart;
};

}  // namespace hadal
