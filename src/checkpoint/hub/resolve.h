// Finds the files of a model, downloading them from the Hugging Face Hub into the cache that the
// Python libraries also use. Several processes and machines may ask for the same model at once.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "checkpoint/hub/options.h"

namespace hadal {

enum class ModelFiles {
  kWithoutWeights,  // Configs, tokenizer and prompt encoder; of GGUF files, the headers.
  kAll,
};

// Gets a path that looks like the model's, and the bytes that are still to be downloaded. Its files
// have their headers and sizes, but their weights may be zeros. It lasts for the call.
using ModelPreview = std::function<void(const std::filesystem::path&, int64_t download_bytes)>;

// `model` is a folder, which is returned as it is, a GGUF model, whose first part is returned, or a
// Hub id such as "deepseek-ai/DeepSeek-V3" or "OWNER/NAME:TAG", whose files are returned only once
// they match their hashes. kWithoutWeights also takes a lone config file. If weights must be
// downloaded, `check` is called first, and may refuse by throwing. `check_config` is called still
// earlier, with a folder that has only the small files of safetensors.
// Logs its progress. If the Hub cannot be reached, it uses what the cache holds.
std::filesystem::path ResolveModel(
    const std::string& model, ModelFiles files, const HubOptions& options,
    const ModelPreview& check = {},
    const std::function<void(const std::filesystem::path&)>& check_config = {});

// Calls `use`, and neither downloads nor reads weights. If shards are missing and the Hub cannot be
// reached, the folder has none.
void PreviewModel(const std::string& model, const HubOptions& options, const ModelPreview& use);

}  // namespace hadal
