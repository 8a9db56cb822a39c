// Seeded random load for a scheduler, and what came of each request.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <vector>

#include "engine/driver.h"
#include "engine/request.h"
#include "engine/schedule/scheduler.h"

namespace hadal {

std::vector<int32_t> RandomTokens(std::mt19937_64& random, int count, int vocab_size);
std::vector<int32_t> Concatenate(std::vector<int32_t> first, const std::vector<int32_t>& second);

// Drives a scheduler, audits it after each step, and gathers each request's events into one.
class Harness {
 public:
  // `engine` is a Scheduler or a Driver.
  template <typename Scheduling>
  Harness(Scheduling& engine, std::function<void()> advance)
      : add_([&engine](RequestId id, const Request& request) { engine.Add(id, request); }),
        cancel_([&engine](RequestId id) { engine.Cancel(id); }),
        advance_(std::move(advance)),
        idle_([&engine] { return engine.idle(); }),
        take_events_([&engine] {
          engine.Audit();
          return engine.TakeEvents();
        }) {}
  explicit Harness(Driver& driver) : Harness(driver, [&driver] { driver.Advance(); }) {}

  // Returns the request's index. It must have a seed and max_tokens.
  int Add(const Request& request);
  void Cancel(int index);
  void Advance();
  void Drain();
  // Adds the request and drains.
  RequestEvent Run(const Request& request);

  const std::vector<Request>& requests() const { return requests_; }
  const RequestEvent& outcome(int index) const { return outcomes_.at(index); }

 private:
  void Gather();

  std::function<void(RequestId, const Request&)> add_;
  std::function<void(RequestId)> cancel_;
  std::function<void()> advance_;
  std::function<bool()> idle_;
  std::function<std::vector<AddressedEvent>()> take_events_;
  std::vector<Request> requests_;
  std::vector<RequestEvent> outcomes_;
};

struct WorkloadOptions {
  uint64_t seed = 0;
  int num_requests = 0;
  int vocab_size = 0;
  int context_length = 0;
  int max_new_prompt_tokens = 0;
  int max_output_tokens = 0;
  int max_steps_apart = 0;
};

// Requests arrive while others run. Most repeat, extend or edit an earlier conversation, often at a
// page edge; some score their prompt, and some are cancelled.
void RunRandomWorkload(Harness& harness, const WorkloadOptions& options);

}  // namespace hadal
