// The long texts that a checkpoint was trained to see in its prompt. They belong to the
// checkpoint, so they are read from its Python encoder or its chat template, without running
// either.
#pragma once

#include <array>
#include <filesystem>
#include <string>
#include <string_view>

#include "text/chat_format.h"
#include "text/conversation.h"

namespace hadal {

class ModelMetadata;

inline constexpr std::string_view kToolsSlot = "{{TOOLS}}";
inline constexpr std::string_view kEffortSlot = "{budget}";
inline constexpr std::string_view kV32EncoderFile = "encoding/encoding_dsv32.py";

struct FixedTexts {
  std::string tool_instructions;      // Holds kToolsSlot. Empty if the format has no tools.
  std::array<std::string, 3> effort;  // For each Effort::NearestLevel(). It may hold kEffortSlot.
  std::string default_system;         // For a conversation that has no system message.
  std::string tool_source;            // Where each came from, in words.
  std::string effort_source;

  std::string EffortText(Effort wanted) const;
};

// Reads the checkpoint's encoding/encoding*.py, or else `jinja`, and uses Hadal's own wording for
// what is not there. `tool_instructions`, unless empty, names a file that replaces the tool text.
FixedTexts LoadFixedTexts(ChatFormat format, const ModelMetadata& metadata,
                          std::string_view jinja = {},
                          const std::filesystem::path& tool_instructions = {});

}  // namespace hadal
