// A client of any server with OpenAI's API. Any thread may make requests, and each blocks.
#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace hadal {

bool IsHttpUrl(std::string_view text);

struct ListedModel {
  std::string id;
  std::optional<int> context_length;
};

struct StreamHandlers {
  // Gets the data of each event. False hangs up.
  std::function<bool(const nlohmann::json&)> on_event;
  // Optional: the server has begun to answer.
  std::function<void()> on_accepted;
  // Optional, and asked at least once a second. True hangs up.
  std::function<bool()> is_cancelled;
};

// A refusal with status 400 or 422 is kInvalidArgument, and every other failure kUnavailable.
class ApiClient {
 public:
  // `url` may end in /v1. An empty key is not sent.
  ApiClient(std::string url, std::string_view api_key);

  // The one with that name, or the first if `name` is empty.
  ListedModel FindModel(const std::string& name) const;
  // `path` is such as "/v1/completions".
  void Stream(std::string_view path, const nlohmann::json& body,
              const StreamHandlers& handlers) const;
  // A page beside the API, such as "/metrics". Nothing if the server does not give it.
  std::optional<std::string> GetPage(std::string_view path) const;

 private:
  struct Exchange;

  void Perform(std::string_view path, const std::string& body, Exchange& exchange) const;

  std::string url_;  // Without /v1.
  std::string api_key_;
};

}  // namespace hadal
