// The flags of SGLang, vLLM and llama.cpp, and what each means to Hadal. docs/migrating.md lists
// them for users.
#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace hadal {

enum class Takes {
  kNothing,
  kValue,
  kValues,  // One or more.
  kAnything,
};

enum class Treatment {
  kAlias,    // `text` is another flag, perhaps with "=value" or with ".field" of its JSON.
  kRead,     // The translation has code for it.
  kIgnored,  // It cannot change a result. `text` says why it is not needed.
  kRefused,  // `text` says what Hadal lacks.
};

// Stands among `special_values` for the name of the model that is served.
inline constexpr std::string_view kServedModelValue = "MODEL";

// Lists are separated by spaces, and a name that ends in '*' is a prefix.
struct ForeignFlags {
  std::string_view names;
  Takes takes;
  Treatment treatment;
  std::string_view text;
  // Values to which the treatment does not apply. "value" is ignored, and "value:--flag=other"
  // becomes that flag.
  std::string_view special_values;
};

// Where two rows match a name, the first counts.
std::span<const ForeignFlags> AllForeignFlags();
const ForeignFlags* FindForeignFlags(std::string_view name);  // Or null.

std::vector<std::string_view> WordsOf(std::string_view list);

}  // namespace hadal
