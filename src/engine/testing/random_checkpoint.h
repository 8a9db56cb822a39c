// Real safetensors files of random weights. Unlike dummy weights, they are the same model however
// it is cut.
#pragma once

#include <filesystem>

namespace hadal {

// Adds model.safetensors to a folder with a config.json, in the formats that the config announces.
void WriteRandomCheckpoint(const std::filesystem::path& folder);

}  // namespace hadal
