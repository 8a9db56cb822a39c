// Keeps a conversation's tools while a request is read. Some are declared at the top; others are
// found, added or removed on the way, and each such change is written where it happened, so that
// the prompt before it stays cached.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "server/request_json.h"
#include "text/conversation.h"

namespace hadal {

inline constexpr size_t kMaxTools = 1024;
inline constexpr size_t kMaxToolBytes = size_t{1} << 20;

// `field` is the tool as the client sent it, and `definition` is what the prompt shows.
Tool ReadTool(const Field& field, const Json& definition);
// The definition of a tool that did not come in OpenAI's chat form. `schema` may be null.
Json ToolDefinition(const std::string& name, const std::string& description, const Json& schema);
// False if only code that runs on a provider's servers may call it.
bool IsCalledDirectly(const Field& tool);

// The model sees plain functions, so a namespace becomes a part of the name.
std::string FlatToolName(const std::string& group, const std::string& name);

class ToolList {
 public:
  explicit ToolList(Conversation& conversation) : conversation_(conversation) {}

  // At the top of the request. Errors name `field`.
  void Declare(const Field& field, Tool tool);
  // In `message`. It replaces a tool of the same name.
  void Define(const Field& field, Tool tool, Message& message);

  // These two take a declared tool's name, or the prefix of a namespace, which ends in "__".
  void Load(const std::string& name, Message& message);
  void Remove(const std::string& name, Message& message);
  void RemoveAll(Message& message);

  // Any protocol's tool_choice, once all messages have been read.
  void ReadChoice(const Field& choice);

 private:
  struct Entry {
    size_t index = 0;  // In Conversation::tools.
    bool shown = false;
  };

  Tool& ToolOf(const Entry& entry) { return conversation_.tools[entry.index]; }
  std::vector<Entry*> Find(const std::string& name);
  std::vector<Entry*> FindChosen(const Field& choice);
  void ReadAllowed(const Field& allowed);
  void ReadMode(const Field& mode);

  Conversation& conversation_;
  std::map<std::string, Entry> entries_;
};

// The name in a reference to a tool or to a namespace, as ToolList takes it.
std::string ReadToolReference(const Field& reference);

}  // namespace hadal
