// Finds the folder of a model, downloading it from the Hugging Face Hub into the cache that the
// Python libraries also use. Several processes may ask for the same model at once.
#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace hadal {

struct HubOptions {
  std::string endpoint = "https://huggingface.co";
  std::string revision = "main";  // A branch, tag or commit.
  std::string token;
  std::filesystem::path cache_folder;
  bool offline = false;
  std::string ca_file;  // Empty: the system's certificates.
  std::string ca_folder;
  std::chrono::milliseconds first_retry_delay{500};

  // From HF_ENDPOINT, HF_TOKEN, HF_HOME and the other variables in docs/checkpoints.md.
  static HubOptions FromEnvironment();
};

enum class ModelFiles {
  kWithoutWeights,  // Configs, tokenizer and prompt encoder: enough to refuse or plan a model.
  kAll,
};

// `model` is a folder, which is returned as it is, or a Hub id such as "deepseek-ai/DeepSeek-V3".
// Ask for kWithoutWeights first, so that an unsupported model is refused before a long download.
// That also takes a lone config file, and returns it.
// Logs its progress. If the Hub cannot be reached, it uses what the cache holds.
std::filesystem::path ResolveModel(const std::string& model, ModelFiles files,
                                   const HubOptions& options = HubOptions::FromEnvironment());

}  // namespace hadal
