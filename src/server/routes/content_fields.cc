#include "server/routes/content_fields.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/routes/image_reader.h"
#include "text/scan.h"

namespace hadal {
namespace {

// By a word in the part's type. The first is what DeepSeek's own service writes.
constexpr std::pair<std::string_view, std::string_view> kMediaNotes[] = {
    {"image", "[Unsupported Image]"},
    {"screenshot", "[Unsupported Image]"},
    {"audio", "[Unsupported Audio]"},
    {"video", "[Unsupported Video]"},
    {"file", "[Unsupported Document]"}};

constexpr std::array<std::string_view, 6> kOpaqueKeys = {
    "id", "call_id", "tool_use_id", "signature", "fingerprint", "cache_control"};

Json Readable(const Json& value) {
  constexpr size_t kLongestWord = 1024;
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    const bool encoded = text.size() > kLongestWord && text.find(' ') == std::string::npos;
    return encoded ? Json("[Unsupported Data]") : value;
  }
  if (value.is_array()) {
    Json::array_t items(value.size());
    std::transform(value.begin(), value.end(), items.begin(), Readable);
    return items;
  }
  if (!value.is_object()) return value;
  Json::object_t members;
  members.reserve(value.size());
  for (const auto& [key, member] : value.get_ref<const Json::object_t&>()) {
    const bool opaque = key.starts_with("encrypted_") || std::ranges::count(kOpaqueKeys, key) > 0;
    if (!opaque && !member.is_null()) members.emplace_back(key, Readable(member));
  }
  return members;
}

// Anthropic's documents and search results.
std::string ReadDocument(const Field& part, ImageReader* images) {
  const Field source = part["source"];
  std::string text = part["title"].String();
  AppendParagraph(part["context"].String(), text);
  if (source.IsString()) {
    AppendParagraph(source.String(), text);
    AppendParagraph(ReadText(part["content"], images), text);
  } else if (source["type"].Keyword() == "text") {
    AppendParagraph(source["data"].String(), text);
  } else {
    AppendParagraph(
        source["content"] ? ReadText(source["content"], images) : "[Unsupported Document]", text);
  }
  return text;
}

std::string ReadPart(const Field& part, ImageReader* images) {
  if (!part.IsObject()) return part.String();
  if (const Field text = part["text"].Or(part["refusal"])) return text.String();
  const std::string type = part["type"].Keyword();
  if (type.ends_with("text")) return "";
  if (type == "document" || type == "search_result") return ReadDocument(part, images);
  if (images != nullptr && (Contains(type, "image") || Contains(type, "screenshot"))) {
    if (std::optional<std::string> mark = images->Read(part)) return std::move(*mark);
  }
  for (const auto& [word, note] : kMediaNotes) {
    if (Contains(type, word)) return std::string(note);
  }
  return ReadAsJson(part);
}

}  // namespace

std::string ReadText(const Field& content, ImageReader* images) {
  if (!content.IsArray()) return ReadPart(content, images);
  std::string text;
  for (const Field& part : content.Items()) AppendParagraph(ReadPart(part, images), text);
  return text;
}

bool IsContentPart(const Field& value) {
  if (!value.IsObject()) return value.IsString();
  const Field text = value["text"];
  if (text && !text.IsString()) return false;
  return value["type"] ? value["type"].IsString() : text && value.json().size() == 1;
}

std::string ReadResult(const Field& content, ImageReader& images) {
  const bool has_parts = content.IsArray() ? std::ranges::all_of(content.Items(), IsContentPart)
                                           : IsContentPart(content);
  return has_parts ? ReadText(content, &images) : ReadAsJson(content);
}

std::string ReadAsJson(const Field& value) { return value ? Dump(Readable(value.json())) : ""; }

Role ReadRole(const Field& role) {
  const std::string name = role.Keyword();
  if (name == "system" || name == "developer") return Role::kSystem;
  if (name == "user") return Role::kUser;
  if (name == "assistant") return Role::kAssistant;
  if (name == "tool" || name == "function") return Role::kTool;
  if (name == "latest_reminder") return Role::kLatestReminder;
  role.Expected("system, developer, user, assistant or tool");
}

std::string ReadArguments(const Field& arguments) {
  if (arguments.IsBlank()) return "{}";
  return arguments.IsString() ? ReplaceLoneSurrogates(arguments.String()) : Dump(arguments.json());
}

Json ParseCallArguments(const std::string& arguments) {
  try {
    Json parsed = ParseClientJson(arguments, "the call");
    if (parsed.is_object()) return parsed;
    return Json::object();
  } catch (const Error&) {
    return Json::object();
  }
}

std::string FreeTextArguments(const std::string& input) { return Dump({{"input", input}}); }

void AppendParagraph(std::string_view paragraph, std::string& text) {
  if (!text.empty() && !paragraph.empty()) text += "\n\n";
  text += paragraph;
}

}  // namespace hadal
