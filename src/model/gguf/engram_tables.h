// Engram's tables and constants, in the three ways that GGUF files of V4.1 keep them.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/model.h"
#include "checkpoint/row_table_files.h"
#include "model/config.h"

namespace hadal {

bool IsEngramTableOrConstant(std::string_view tensor_name);

// Where the rows of one of `engram`'s tables lie. Throws unless they are all there.
RowTableFiles LocateEngramTable(const GgufSet& set, const EngramConfig& engram, int layer);

// Throws unless the constants of the hash that the file has are those that follow from the config.
// With `reads_tensors` that goes for those in tensors too, and not only for those in keys.
void CheckEngramHash(const GgufSet& set, const EngramConfig& engram, bool reads_tensors);

// The class of each token.
std::vector<int32_t> ReadEngramClasses(const GgufSet& set, const EngramConfig& engram,
                                       int vocab_size);

}  // namespace hadal
