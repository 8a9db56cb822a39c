// Works out a checkpoint's chat format from its files and the flags.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "text/chat_format.h"
#include "text/prompt_encoder.h"

namespace hadal {

struct FormatChoice {
  std::optional<ChatFormat> format;
  std::string default_system;  // What a ChatML template writes when given no system message.
};

FormatChoice ChooseChatFormat(const std::filesystem::path& folder, const ChatOptions& options);

}  // namespace hadal
