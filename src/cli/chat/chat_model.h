// What the terminal talks to: a model in this process, or a server. One thread uses it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "cli/command.h"
#include "server/generation.h"
#include "server/request_json.h"

namespace hadal {

struct ChatReader {
  std::function<void(PartKind kind, const std::string& text)> on_text;
  std::function<bool()> is_stopped;  // Asked at least once a second.
};

struct ChatEnding {
  std::optional<int64_t> num_tokens;
  bool is_cut_off = false;
};

class ChatModel {
 public:
  virtual ~ChatModel() = default;

  // `request` is a body for /v1/chat/completions, without `model`. Throws Error.
  virtual ChatEnding Reply(const Json& request, const ChatReader& reader) = 0;
};

// Loads the command's model, or attaches to its URL.
std::unique_ptr<ChatModel> OpenChatModel(const Command& command);

}  // namespace hadal
