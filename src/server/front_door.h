// What every request meets first, whether or not the model is ready: the root path, the table of
// routes, CORS, the key, and a record for the log. Only the socket thread uses it.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/api_keys.h"
#include "server/cors.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/request_record.h"
#include "server/route_table.h"

namespace hadal {

struct AccessOptions {
  ApiKeys api_keys;
  CorsPolicy cors;
  std::string root_path;      // Such as "/llm". Every route is served with it and without it.
  bool log_requests = false;  // With their bodies.
  LogLevel request_level = LogLevel::kInfo;
};

// A request that may go on to its route.
struct Visit {
  const Route& route;
  Caller caller;
  std::string body;
  std::shared_ptr<HttpReply> reply;
  std::shared_ptr<RequestRecord> record;

  // Both end the record.
  void Send(HttpResponse response) const;
  void Fail(const ApiError& error) const;
};

class FrontDoor : public HttpHandler {
 public:
  std::optional<HttpResponse> Screen(const HttpRequest& head) final;
  void Handle(HttpRequest request, std::shared_ptr<HttpReply> reply) final;
  HttpResponse Refusal(const HttpRequest& head, int status, std::string_view message) final;

 protected:
  // `headers` are lines, each ending in CRLF, for every reply.
  FrontDoor(AccessOptions options, std::string headers);

  const TrafficMetrics& traffic() const { return *traffic_; }

 private:
  struct Entry {
    RouteMatch match;
    std::optional<std::string> key_name;  // Nothing if the key is missing or wrong.
  };

  // Why a route cannot be served now, if so.
  virtual std::optional<ApiError> FindObstacle(const Route& /*route*/) const { return {}; }
  virtual void Serve(Visit visit) = 0;

  Entry Look(const HttpRequest& request) const;
  std::optional<ApiError> FindFault(const HttpRequest& request, const Entry& entry) const;
  std::shared_ptr<RequestRecord> OpenRecord(const HttpRequest& request, const Entry& entry) const;
  std::string HeadersFor(const HttpRequest& request, const RequestRecord& record) const;
  HttpResponse Refuse(const HttpRequest& request, const Entry& entry, const ApiError& error) const;

  const AccessOptions options_;
  const std::string headers_;
  const std::shared_ptr<TrafficMetrics> traffic_;  // Records may outlive the door.
};

}  // namespace hadal
