#include "text/prompt/call_writer.h"

#include "base/error.h"
#include "text/json_text.h"
#include "text/markers.h"
#include "text/scan.h"

namespace hadal {
namespace {

void OpenTag(CallSyntax syntax, std::string_view name, PromptText& out) {
  out.Markup("<").Markup(marker::kDsml).Markup(marker::DsmlGap(syntax)).Markup(name);
}

void CloseTag(CallSyntax syntax, std::string_view name, PromptText& out) {
  out.Markup("</").Markup(marker::kDsml).Markup(marker::DsmlGap(syntax)).Markup(name).Markup(">");
}

void OpenBlock(CallSyntax syntax, PromptText& out) {
  if (IsDsml(syntax)) {
    OpenTag(syntax, marker::DsmlBlockName(syntax), out.Markup("\n\n"));
    out.Markup(">\n");
  } else {
    out.Markup(marker::kCallsBegin);
  }
}

// Everything before the tool's name that does not depend on it.
void OpenJsonCall(CallSyntax syntax, PromptText& out) {
  out.Markup(marker::kCallBegin);
  if (syntax == CallSyntax::kFencedJson) out.Markup("function").Markup(marker::kCallSeparator);
}

void OpenCall(CallSyntax syntax, std::string_view name, PromptText& out) {
  if (IsDsml(syntax)) {
    OpenTag(syntax, "invoke name=\"", out);
    out.Text(name).Markup("\">\n");
  } else {
    OpenJsonCall(syntax, out);
    out.Text(name).Markup(syntax == CallSyntax::kFencedJson ? "\n```json\n"
                                                            : marker::kCallSeparator);
  }
}

std::vector<JsonMember> Parameters(const ToolCall& call) {
  if (TrimSpace(call.arguments).empty()) return {};
  if (auto members = SplitJsonObject(call.arguments)) return std::move(*members);
  return {{.key = "arguments", .value = call.arguments, .is_string = true}};
}

void WriteDsmlParameters(CallSyntax syntax, const ToolCall& call, PromptText& out) {
  std::string_view separator;
  for (const JsonMember& parameter : Parameters(call)) {
    OpenTag(syntax, "parameter name=\"", out.Markup(separator));
    out.Text(parameter.key)
        .Markup(parameter.is_string ? "\" string=\"true\">" : "\" string=\"false\">")
        .Text(parameter.value);
    CloseTag(syntax, "parameter", out);
    separator = "\n";
  }
}

void WriteCall(CallSyntax syntax, const ToolCall& call, PromptText& out) {
  OpenCall(syntax, call.name, out);
  if (IsDsml(syntax)) {
    WriteDsmlParameters(syntax, call, out);
    CloseTag(syntax, "invoke", out.Markup("\n"));
    return;
  }
  out.Text(call.arguments.empty() ? "{}" : call.arguments);
  if (syntax == CallSyntax::kFencedJson) out.Markup("\n```");
  out.Markup(marker::kCallEnd);
}

std::string DescribeInProse(const Tool& tool, const std::vector<JsonMember>& members) {
  std::string_view description;
  std::string_view parameters = "{}";
  for (const JsonMember& member : members) {
    if (member.key == "description" && member.is_string) description = member.value;
    if (member.key == "parameters" && member.value != "null") parameters = member.value;
  }
  return fmt::format("\n### {}\nDescription: {}\n\nParameters: {}\n", tool.name, description,
                     parameters);
}

}  // namespace

std::string ListTools(CallSyntax syntax, std::span<const Tool> tools) {
  std::string list;
  for (const Tool& tool : tools) {
    const auto members = SplitJsonObject(tool.definition);
    if (!members) {
      Fail(ErrorCode::kInvalidArgument, "the definition of the tool \"{}\" is not a JSON object",
           tool.name);
    }
    if (IsDsml(syntax)) {
      if (!list.empty()) list += '\n';
      list += *ToPromptJson(tool.definition);
    } else {
      list += DescribeInProse(tool, *members);
    }
  }
  return list;
}

void WriteCalls(CallSyntax syntax, std::span<const ToolCall> calls, PromptText& out) {
  if (calls.empty()) return;
  OpenBlock(syntax, out);
  for (const ToolCall& call : calls) {
    if (&call != calls.data() && syntax != CallSyntax::kBareJson) out.Markup("\n");
    WriteCall(syntax, call, out);
  }
  if (IsDsml(syntax)) {
    CloseTag(syntax, marker::DsmlBlockName(syntax), out.Markup("\n"));
  } else {
    out.Markup(marker::kCallsEnd);
  }
}

void WriteForcedCall(CallSyntax syntax, std::string_view name, PromptText& out) {
  OpenBlock(syntax, out);
  if (!name.empty()) {
    OpenCall(syntax, name, out);
  } else if (!IsDsml(syntax)) {
    OpenJsonCall(syntax, out);
  }
}

}  // namespace hadal
