#include "server/routes/tool_list.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "server/routes/content_fields.h"

namespace hadal {
namespace {

bool IsToolName(std::string_view name) {
  return !name.empty() && name.size() <= 128 && std::ranges::all_of(name, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
  });
}

}  // namespace

Tool ReadTool(const Field& field, const Json& definition) {
  const Field name = field["name"];
  Tool tool = {.name = Field(definition)["name"].IsString() ? definition.value("name", "") : "",
               .definition = Dump(definition),
               .strict = field["strict"].Bool().value_or(false)};
  if (!IsToolName(tool.name)) name.Expected("1 to 128 letters, digits, '_', '-' or '.'");
  if (tool.definition.size() > kMaxToolBytes) {
    name.Reject(fmt::format("this tool's definition is over {} bytes", kMaxToolBytes));
  }
  return tool;
}

Json ToolDefinition(const std::string& name, const std::string& description, const Json& schema) {
  Json definition = {{"name", name}};
  if (!description.empty()) definition["description"] = description;
  if (!schema.is_null()) definition["parameters"] = schema;
  return definition;
}

bool IsCalledDirectly(const Field& tool) {
  const std::vector<Field> callers = tool["allowed_callers"].Items();
  return callers.empty() ||
         std::ranges::any_of(callers, [](const Field& one) { return one.Keyword() == "direct"; });
}

std::string FlatToolName(const std::string& group, const std::string& name) {
  return group.empty() || group.ends_with("__") ? group + name : group + "__" + name;
}

std::string ReadToolReference(const Field& reference) {
  const std::string type = reference["type"].Keyword();
  if (type == "namespace") return FlatToolName(reference["name"].String(), "");
  const Field name = reference["function"]["name"]
                         .Or(reference["custom"]["name"])
                         .Or(reference["name"])
                         .Or(reference["tool_name"]);
  // A built-in tool is named by its type.
  return name ? FlatToolName(reference["namespace"].String(), name.String()) : type;
}

void ToolList::Declare(const Field& field, Tool tool) {
  std::vector<Tool>& tools = conversation_.tools;
  if (tools.size() == kMaxTools) field["name"].Reject(fmt::format("over {} tools", kMaxTools));
  if (!entries_.try_emplace(tool.name, Entry{tools.size(), !tool.deferred}).second) {
    field["name"].Reject("another tool has this name");
  }
  tools.push_back(std::move(tool));
}

void ToolList::Define(const Field& field, Tool tool, Message& message) {
  const std::string name = tool.name;
  const auto known = entries_.find(name);
  if (known != entries_.end() && ToolOf(known->second).definition != tool.definition) {
    ToolOf(known->second).callable = false;
    entries_.erase(known);
  }
  tool.deferred = true;
  if (!entries_.contains(name)) Declare(field, std::move(tool));
  Load(name, message);
}

// A definition is shown once, however often it is referred to.
void ToolList::Load(const std::string& name, Message& message) {
  const std::vector<Entry*> found = Find(name);
  const size_t num_before = message.found_tools.size();
  for (Entry* entry : found) {
    ToolOf(*entry).callable = true;
    if (!std::exchange(entry->shown, true)) message.found_tools.push_back(ToolOf(*entry));
  }
  if (message.found_tools.size() > num_before) return;
  AppendParagraph(fmt::format("The tool {} is {}available.", name, found.empty() ? "not " : ""),
                  message.content);
}

void ToolList::Remove(const std::string& name, Message& message) {
  for (const Entry* entry : Find(name)) ToolOf(*entry).callable = false;
  AppendParagraph(fmt::format("The tool {} is no longer available.", name), message.content);
}

void ToolList::RemoveAll(Message& message) {
  for (Tool& tool : conversation_.tools) tool.callable = false;
  AppendParagraph("The earlier tools are no longer available.", message.content);
}

std::vector<ToolList::Entry*> ToolList::Find(const std::string& name) {
  std::vector<Entry*> found;
  for (auto entry = entries_.lower_bound(name); entry != entries_.end(); ++entry) {
    if (name.ends_with("__") ? !entry->first.starts_with(name) : entry->first != name) break;
    found.push_back(&entry->second);
  }
  return found;
}

// A choice may leave out the tool's namespace.
std::vector<ToolList::Entry*> ToolList::FindChosen(const Field& choice) {
  const std::string name = ReadToolReference(choice);
  std::vector<Entry*> found = Find(name);
  if (!found.empty()) return found;
  const std::string suffix = "__" + name;
  for (auto& [flat_name, entry] : entries_) {
    if (flat_name.ends_with(suffix)) found.push_back(&entry);
  }
  return found;
}

void ToolList::ReadChoice(const Field& choice) {
  if (!choice.IsObject()) return ReadMode(choice);
  const std::string type = choice["type"].Keyword();
  if (type == "allowed_tools") return ReadAllowed(choice["allowed_tools"].Or(choice));
  if (type == "auto" || type == "none" || type == "any" || type == "required") {
    return ReadMode(choice["type"]);
  }
  const std::vector<Entry*> found = FindChosen(choice);
  if (found.size() != 1 || !ToolOf(*found.front()).callable) {
    const Field name = choice["function"]["name"].Or(choice["name"]).Or(choice["type"]);
    name.Expected("the name of one given tool that the client runs");
  }
  Tool& tool = ToolOf(*found.front());
  tool.deferred = tool.deferred && found.front()->shown;
  conversation_.tool_choice = ToolChoice::kNamed;
  conversation_.named_tool = tool.name;
}

// The prompt lists the other tools too: clients narrow the choice in order to keep it cached.
void ToolList::ReadAllowed(const Field& allowed) {
  const std::vector<Field> references = allowed["tools"].Required().Items();
  if (references.size() > kMaxTools) allowed["tools"].Reject(fmt::format("over {}", kMaxTools));
  std::set<const Entry*> chosen;
  for (const Field& reference : references) {
    for (const Entry* entry : FindChosen(reference)) chosen.insert(entry);
  }
  for (const auto& [name, entry] : entries_) {
    if (!chosen.contains(&entry)) ToolOf(entry).callable = false;
  }
  ReadMode(allowed["mode"]);
}

void ToolList::ReadMode(const Field& mode) {
  const std::string name = mode.Keyword();
  if (name == "required" || name == "any") {
    conversation_.tool_choice = ToolChoice::kRequired;
    if (std::ranges::none_of(conversation_.tools, &Tool::callable)) {
      mode.Reject("a call is required, but no tools are given");
    }
  } else if (name == "none") {
    conversation_.tool_choice = ToolChoice::kNone;
  } else if (mode && name != "auto") {
    mode.Expected("auto, none, required or a named tool");
  }
}

}  // namespace hadal
