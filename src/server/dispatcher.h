// It finds the route, checks the key, and moves each request from the socket thread to a
// worker that parses and tokenises it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <memory>
#include <string>

#include "server/api_keys.h"
#include "server/cors.h"
#include "server/generation_runner.h"
#include "server/http.h"
#include "server/route_table.h"
#include "server/served_model.h"
#include "server/workers.h"

namespace hadal {

struct DispatcherOptions {
  ApiKeys api_keys;
  CorsPolicy cors;
  // Health fails once the engine has had work for this long without finishing a step.
  std::chrono::milliseconds longest_healthy_stall = std::chrono::seconds(60);
  // Of the bodies that wait in one lane to be parsed. More than this is answered with 429.
  size_t max_waiting_bytes = size_t{512} << 20;
};

class Dispatcher : public HttpHandler {
 public:
  Dispatcher(ServedModel& model, GenerationRunner& runner, DispatcherOptions options);

  void Handle(HttpRequest request, std::shared_ptr<HttpReply> reply) override;
  HttpResponse Refusal(int status, std::string_view message) override;

 private:
  struct Lane {
    std::atomic<size_t> waiting_bytes = 0;
    Workers workers{2};
  };

  HttpResponse Preflight(const HttpRequest& request, const Route& route);
  HttpResponse Health() const;
  HttpResponse Metrics() const;
  void Enqueue(const Route& route, const Caller& caller, std::string body,
               const std::shared_ptr<HttpReply>& reply);
  void Answer(const Route& route, const Caller& caller, std::string_view body,
              const std::shared_ptr<HttpReply>& reply);

  ServedModel& model_;
  GenerationRunner& runner_;
  DispatcherOptions options_;
  // Two lanes, so that an ordinary request never waits for a huge prompt to be tokenised.
  Lane small_bodies_;
  Lane large_bodies_;
};

}  // namespace hadal
