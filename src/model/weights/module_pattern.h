// A pattern in a quantisation config that picks modules by name.
#pragma once

#include <functional>
#include <string>

namespace hadal {

using ModuleMatcher = std::function<bool(const std::string& module)>;

// "re:" starts a regular expression, which must match from the start of the name. A pattern with
// *, ? or [ is a glob over the whole name. Any other matches whole components: "mlp.gate" is in
// "layers.3.mlp.gate" but not in "layers.3.mlp.gate_proj". Throws kInvalidArgument.
ModuleMatcher CompileModulePattern(const std::string& pattern);

}  // namespace hadal
