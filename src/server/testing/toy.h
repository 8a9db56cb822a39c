// The bundled toy model, and readers for what the server says about it.
#pragma once

#include <string_view>
#include <vector>

#include "server/request_json.h"
#include "server/served_model.h"

namespace hadal {

inline constexpr int kToyContext = 2048;

// On the CPU, with thinking off by default.
ServedModelOptions ToyOptions();
// Loaded once for all tests.
ServedModel& Toy();

Json ParseForTest(std::string_view text);
// The data of each server-sent event, with [DONE] as a string.
std::vector<Json> ParseEvents(std::string_view stream);

}  // namespace hadal
