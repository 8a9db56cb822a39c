#include "server/testing/toy.h"

#include <nlohmann/json.hpp>
#include <sstream>

#include "base/log.h"

namespace hadal {

ServedModelOptions ToyOptions() {
  SetLogLevel(LogLevel::kWarning);
  return {.engine = {.model_path = "examples/toy-v4",
                     .backend = {.device = Device::kCpu, .num_threads = 1},
                     .context_length = kToyContext,
                     .max_total_tokens = 4 * kToyContext,
                     .max_running_requests = 4},
          .name = "toy",
          .default_thinking = {.enabled = false}};
}

ServedModel& Toy() {
  static ServedModel model(ToyOptions());
  return model;
}

Json ParseForTest(std::string_view text) { return ParseClientJson(text, text); }

std::vector<Json> ParseEvents(std::string_view stream) {
  constexpr std::string_view kData = "data: ";
  std::vector<Json> events;
  std::istringstream lines{std::string(stream)};
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with(kData)) continue;
    line.erase(0, kData.size());
    events.push_back(line == "[DONE]" ? Json(line) : ParseForTest(line));
  }
  return events;
}

}  // namespace hadal
