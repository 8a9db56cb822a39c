// Reads the items and tools of a request in OpenAI's Responses protocol.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "server/request_json.h"
#include "server/routes/image_reader.h"
#include "server/routes/tool_list.h"
#include "server/served_model.h"
#include "text/conversation.h"

namespace hadal {

// The model sees plain functions. This is what one of them was to the client.
struct ClientTool {
  std::string name;
  std::string group;                        // Its namespace, if any.
  std::string call_type = "function_call";  // Of the item that calls it.
  std::string member = "arguments";         // Where that item has the arguments.
  bool built_in = false;                    // Its type is its name.
};
using ClientTools = std::map<std::string, ClientTool>;

class ResponsesReader {
 public:
  // Reads all that precedes the items. It borrows `body`.
  ResponsesReader(const Field& body, const ServedModel& model);

  // A string is a user's message. References must have been resolved.
  void ReadItem(const Field& item);

  // Call it once, after the last item.
  Conversation Finish(const ServedModel& model);
  const ClientTools& client_tools() const { return client_tools_; }

 private:
  struct GivenTool;

  std::vector<GivenTool> ReadTools(const std::vector<Field>& fields, const std::string& group);
  void DefineTools(const std::vector<Field>& fields, Message& message);
  void ReadMessageItem(const Field& item);
  void ReadCall(const Field& item, const std::string& type);
  void ReadUpdate(const Field& item);
  Message& AssistantTurn();
  Message& Add(Role role, std::string text);

  Field body_;
  Conversation conversation_;
  ToolList tools_{conversation_};
  ImageReader images_;
  ClientTools client_tools_;
  ThinkingChoice thinking_;
};

}  // namespace hadal
