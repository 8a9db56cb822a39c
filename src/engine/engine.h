// A loaded model and the thread that generates with it. Any thread may call any method.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/expert_stats.h"
#include "engine/options.h"
#include "engine/request.h"

namespace hadal {

// Fixed once the engine has started.
struct EngineInfo {
  std::string model_type;  // As in config.json.
  std::string device;      // As --device spells it.
  int vocab_size = 0;
  int context_length = 0;  // Of prompt and output together.
  std::vector<int32_t> eos_token_ids;
  int max_running_requests = 0;
  int max_draft_tokens = 0;  // 0: no speculation.
  int page_tokens = 0;
  int64_t num_pages = 0;
  int64_t num_host_pages = 0;
  int tp_size = 1;
  int dp_size = 1;
  int64_t disk_cache_bytes = 0;  // Its limit; 0: there is none.
  DisaggregationMode disaggregation_mode = DisaggregationMode::kNone;
  std::string bootstrap_host;  // These two: where decode servers find a prefill server.
  int bootstrap_port = 0;
  std::optional<ImageGeometry> images;  // If the model sees them on this device.
  // What is made up, for every output to say: "random weights", "replayed routing" and the like.
  std::vector<std::string> simulations;
};

// Totals since the start, but for the first.
struct TransferStats {
  int64_t disk_bytes = 0;  // In the folder, when this server last wrote to it.
  int64_t disk_read_bytes = 0;
  int64_t disk_written_bytes = 0;
  int64_t disk_evictions = 0;
  int64_t disk_faults = 0;
  int64_t sent_bytes = 0;
  int64_t received_bytes = 0;
  int64_t failed_transfers = 0;
};

struct EngineStats {
  int num_running = 0;
  int num_waiting = 0;
  int64_t used_pages = 0;    // Held by running requests.
  int64_t cached_pages = 0;  // Held only by the prefix cache, and so available.
  int64_t host_pages = 0;    // Spilled to host memory.

  int64_t pending_prompt_tokens = 0;  // That running requests have yet to compute.
  int64_t num_exports = 0;   // Requests whose pages the disk or another server still wants.
  int64_t lent_buffers = 0;  // With pages that are on their way in or out.

  // Totals since the start.
  int64_t steps = 0;
  int64_t prompt_tokens = 0;  // Of the requests that have begun, cached tokens included.
  int64_t cached_tokens = 0;
  int64_t disk_tokens = 0;      // Prompt tokens that were loaded from the disk.
  int64_t received_tokens = 0;  // Those that came from a prefill server.
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
  int64_t drafts = 0;  // Times that one sequence had its draft tokens verified.
  int64_t draft_tokens = 0;
  int64_t accepted_tokens = 0;
  int64_t prefill_tokens = 0;  // Prompt tokens computed, counted step by step.
  double prefill_seconds = 0;  // In steps that had any.
  double decode_seconds = 0;   // In the other steps.
  ExpertStats experts;
  TransferStats transfers;
};

struct EngineHealth {
  bool failed = false;  // The device or a rank failed, and every request gets kUnavailable.
  // How long there has been work without a step finishing. Zero when idle.
  std::chrono::milliseconds stalled{0};
};

class Engine {
 public:
  // Plans memory, loads the weights and returns ready to generate. Throws Error.
  explicit Engine(const EngineOptions& options);
  // Finishes the requests that remain with kCancelled.
  ~Engine();

  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  const EngineInfo& info() const;

  // Throws kInvalidArgument, kContextOverflow, kOverloaded or kUnavailable, and then never calls
  // `on_event`. The first event may come before Submit returns. With a disk cache it looks the
  // prompt up there.
  RequestId Submit(Request request, EventCallback on_event);
  // Does nothing if the request has finished. Events may still come, up to the finishing one.
  void Cancel(RequestId id);
  // Forgets the cached prefixes that no running request uses, before any later request begins.
  void FlushCache();

  EngineStats Stats() const;
  EngineHealth Health() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace hadal
