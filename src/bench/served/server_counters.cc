#include "bench/served/server_counters.h"

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <numeric>
#include <sstream>

#include "base/error.h"
#include "base/json.h"

namespace hadal {

ServerCounters ServerCounters::Parse(std::string_view metrics) {
  ServerCounters counters;
  std::istringstream lines{std::string(metrics)};
  for (std::string line; std::getline(lines, line);) {
    const size_t name_end = line.find_first_of("{ ");
    if (name_end == std::string::npos) continue;
    const std::string_view name = std::string_view(line).substr(0, name_end);
    const size_t value_start = line[name_end] == '{' ? line.rfind('}') + 1 : name_end;
    const double value = std::strtod(line.c_str() + value_start, nullptr);
    if (name == "vllm:spec_decode_num_drafts_total") counters.drafts += value;
    if (name == "vllm:spec_decode_num_accepted_tokens_total") counters.accepted_tokens += value;
    if (!name.ends_with("expert_hits_total")) continue;
    for (size_t i = 0; i < kExpertTiers.size(); ++i) {
      const std::string label = fmt::format("tier=\"{}\"", kExpertTiers[i]);
      if (line.find(label) != std::string::npos) counters.expert_hits[i] += value;
    }
  }
  return counters;
}

ServerCounters ServerCounters::Since(const ServerCounters& earlier) const {
  ServerCounters change = *this;
  for (size_t i = 0; i < expert_hits.size(); ++i) change.expert_hits[i] -= earlier.expert_hits[i];
  change.drafts -= earlier.drafts;
  change.accepted_tokens -= earlier.accepted_tokens;
  return change;
}

std::vector<double> ServerCounters::SharesOfHits() const {
  const double all = std::accumulate(expert_hits.begin(), expert_hits.end(), 0.0);
  if (all <= 0) return {};
  std::vector<double> shares(expert_hits.begin(), expert_hits.end());
  for (double& share : shares) share /= all;
  return shares;
}

std::optional<double> ServerCounters::TokensPerStep() const {
  if (drafts <= 0) return std::nullopt;
  return 1 + accepted_tokens / drafts;
}

std::vector<std::string> ParseSimulations(std::string_view server_info) {
  try {
    return ParseJson(server_info, "/server_info").at("simulations");
  } catch (const std::exception&) {
    return {};  // Another server's page of that name.
  }
}

}  // namespace hadal
