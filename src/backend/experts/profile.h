// The popularity of a model's experts, in a file, so that a restart is warm.
//
// The file is "HADALEXP", a 64-bit checksum of the rest, the 64-bit key of the layers' shapes, and
// a 32-bit float for each expert, all little-endian. It is only a cache: whatever does not match is
// passed over.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

namespace hadal::experts {

// Nothing if the file is missing, damaged or another model's.
std::optional<std::vector<float>> ReadProfile(const std::filesystem::path& path, uint64_t key,
                                              size_t num_experts);

// A failure is only logged.
void WriteProfile(const std::filesystem::path& path, uint64_t key, std::span<const float> chances);

}  // namespace hadal::experts
