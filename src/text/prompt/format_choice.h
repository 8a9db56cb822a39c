// Works out a checkpoint's chat format from its files and the flags.
#pragma once

#include <optional>
#include <string>

#include "text/chat_format.h"
#include "text/prompt_encoder.h"

namespace hadal {

class ModelMetadata;

struct FormatChoice {
  std::optional<ChatFormat> format;
  std::string default_system;  // What a ChatML template writes when given no system message.
  std::string jinja;           // The template, if there is one.
};

FormatChoice ChooseChatFormat(const ModelMetadata& metadata, const ChatOptions& options);

}  // namespace hadal
