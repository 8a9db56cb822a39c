// Engram hashes classes of tokens: those that differ only in case, accents or spacing are one.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace hadal {

// The class of each id below `vocab_size`, numbered by first appearance in a tokenizer.json. Throws
// kInvalidArgument unless there are `num_classes`, since every row would then be wrong.
std::vector<int32_t> ReadTokenClasses(const std::filesystem::path& tokenizer, int vocab_size,
                                      int num_classes);

}  // namespace hadal
