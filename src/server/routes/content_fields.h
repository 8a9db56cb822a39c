// Readers for the contents of messages. Clients send their whole history with each request, so
// refusing one odd part would make every later turn fail too: these give it a text instead.
#pragma once

#include <string>
#include <string_view>

#include "server/request_json.h"
#include "text/conversation.h"

namespace hadal {

class ImageReader;

// A string, a part, or a list of parts, which are joined by blank lines. With `images`, a model
// that sees gets a mark for each image, and one that cannot be read is refused.
std::string ReadText(const Field& content, ImageReader* images = nullptr);

// A tool's result may also be whatever value the tool returned, which is then given as JSON.
std::string ReadResult(const Field& content, ImageReader& images);
bool IsContentPart(const Field& value);

// The JSON of a block or item that has no text form, without its ids and its encoded data.
std::string ReadAsJson(const Field& value);

Role ReadRole(const Field& role);

// JSON text, whether the client sent it as a string or as a value.
std::string ReadArguments(const Field& arguments);

// An empty object for a call that was cut off, or whose arguments are no object.
Json ParseCallArguments(const std::string& arguments);

// The arguments by which the model calls a tool that takes free text.
std::string FreeTextArguments(const std::string& input);

// After a blank line, unless either is empty.
void AppendParagraph(std::string_view paragraph, std::string& text);

}  // namespace hadal
