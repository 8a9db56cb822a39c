#include "text/reply/call_reader.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "text/json_text.h"
#include "text/reply/marked_text.h"

namespace hadal {

std::unique_ptr<CallReader> CallReader::Create(CallSyntax syntax, std::span<const Tool> tools) {
  return IsDsml(syntax) ? CreateDsmlReader(syntax, tools) : CreateJsonCallReader(syntax, tools);
}

std::vector<std::string> CallReader::Openers(CallSyntax syntax) {
  if (syntax == CallSyntax::kNone) return {};
  if (!IsDsml(syntax)) return {std::string(mark::kCallsBegin), std::string(mark::kCallBegin)};
  // The blank line before a DSML block belongs to the block.
  std::vector<std::string> openers;
  for (const std::string_view space : {"\n\n", "\n", ""}) {
    openers.push_back(fmt::format("{}<", space).append(mark::kDsml));
    openers.push_back(fmt::format("{}</", space).append(mark::kDsml));
    openers.push_back(fmt::format("{}<tool_calls>", space));
    openers.push_back(fmt::format("{}<function_calls>", space));
  }
  return openers;
}

CallReader::Status CallReader::Read(std::string_view& text) {
  Step step = Step::kAdvanced;
  while (step == Step::kAdvanced && !text.empty()) step = ReadStep(text);
  return step == Step::kOutsideBlock ? Status::kOutsideBlock : Status::kNeedsMore;
}

void CallReader::NoteTag(bool is_block_opening) {
  if (!std::exchange(seen_tag_, true)) well_opened_ = is_block_opening;
}

void CallReader::BeginCall(std::string_view name) {
  name_ = Unmark(name);
  events_.push_back({CallEvent::Kind::kName, name_});
}

void CallReader::AddArguments(std::string json) {
  if (!json.empty()) events_.push_back({CallEvent::Kind::kArguments, std::move(json)});
}

void CallReader::EndCall() { events_.push_back({CallEvent::Kind::kEnd}); }

bool CallReader::MayUnwrap() const {
  const auto tool = std::ranges::find(tools_, name_, &Tool::name);
  if (tool == tools_.end()) return false;
  // The name may be declared behind $ref or anyOf, so any key of that name in the schema counts.
  const std::string schema = FindJsonMember(tool->definition, "parameters").value_or("");
  return schema.find(fmt::format("\"{}\": ", kWrapperName)) == std::string::npos;
}

}  // namespace hadal
