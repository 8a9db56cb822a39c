// What a server says of its own work, beside OpenAI's API. Servers that say nothing give zeros.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hadal {

inline constexpr std::array<std::string_view, 3> kExpertTiers = {"device", "host", "disk"};

struct ServerCounters {
  std::array<double, kExpertTiers.size()> expert_hits{};
  double drafts = 0;
  double accepted_tokens = 0;

  // From the text of /metrics, with Hadal's and vLLM's names.
  static ServerCounters Parse(std::string_view metrics);

  ServerCounters Since(const ServerCounters& earlier) const;
  // In the order of kExpertTiers. Empty if no hit was counted.
  std::vector<double> SharesOfHits() const;
  // Of one sequence, in the steps that verified drafts.
  std::optional<double> TokensPerStep() const;
};

// What the text of /server_info says is made up, such as "random weights".
std::vector<std::string> ParseSimulations(std::string_view server_info);

}  // namespace hadal
