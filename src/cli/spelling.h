// Suggestions for mistyped names.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hadal {

// "; did you mean X?" for the name that is nearest to `typed`, or "" if none is near. Among equals,
// the earlier wins.
std::string SuggestName(std::string_view typed, const std::vector<std::string>& names);

}  // namespace hadal
