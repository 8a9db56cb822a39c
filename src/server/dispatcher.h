// Serves the routes of a model that is ready. It moves each request from the socket thread to a
// worker that parses and tokenises it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "server/front_door.h"
#include "server/generation_runner.h"
#include "server/served_model.h"
#include "server/workers.h"

namespace hadal {

struct DispatcherOptions {
  ApiKeys api_keys;
  CorsPolicy cors;
  std::string root_path;      // Such as "/llm". Every route is served with it and without it.
  bool log_requests = false;  // With their bodies.
  LogLevel request_level = LogLevel::kInfo;
  // Health fails once the engine has had work for this long without finishing a step.
  std::chrono::milliseconds longest_healthy_stall = std::chrono::seconds(60);
  // Of the bodies that wait in one lane to be parsed. More than this is answered with 429.
  size_t max_waiting_bytes = size_t{512} << 20;

  AccessOptions Access() const { return {api_keys, cors, root_path, log_requests, request_level}; }
};

class Dispatcher : public FrontDoor {
 public:
  Dispatcher(ServedModel& model, GenerationRunner& runner, DispatcherOptions options);

 private:
  struct Lane {
    const size_t most_bytes;  // Of a body, and of the stored items that it refers to.
    std::atomic<size_t> waiting_bytes;
    Workers workers;
  };

  void Serve(Visit visit) override;
  HttpResponse Health() const;
  HttpResponse Metrics() const;
  Lane& LaneFor(size_t bytes);
  void Enqueue(Visit visit, Lane& lane, const std::shared_ptr<std::atomic<bool>>& client_left);
  void Answer(const Visit& visit, const std::atomic<bool>& client_left);

  ServedModel& model_;
  GenerationRunner& runner_;
  DispatcherOptions options_;
  // So that a request never waits for a much larger prompt to be tokenised. The largest take much
  // memory, so their lane never grows. A lane hands requests to larger ones, and so ends before
  // them.
  Lane large_bodies_{SIZE_MAX, 0, {/*num_threads=*/2, /*max_threads=*/2}};
  Lane medium_bodies_{4 << 20, 0, {/*num_threads=*/1, /*max_threads=*/8}};
  Lane small_bodies_{128 << 10, 0, {/*num_threads=*/2, /*max_threads=*/16}};
};

}  // namespace hadal
