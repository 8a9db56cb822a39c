// How to reach the Hugging Face Hub, and where its files are kept.
#pragma once

#include <chrono>
#include <filesystem>
#include <stop_token>
#include <string>

#include "checkpoint/hub/fetch_progress.h"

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
  std::stop_token stop;  // Ends a download, a wait or a check within about a second, with an Error.
  FetchObserver on_progress;

  void ThrowIfStopped() const;
  void Sleep(std::chrono::milliseconds duration) const;  // Or throws, once stopped.

  // From HF_ENDPOINT, HF_TOKEN, HF_HOME and the other variables in docs/checkpoints.md.
  static HubOptions FromEnvironment();
};

}  // namespace hadal
