// What an engine is started with. Fields carry the names of their flags. A value that is left out
// is worked out from the checkpoint and the machine.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "backend/expert_options.h"
#include "backend/options.h"
#include "model/options.h"

namespace hadal {

struct ParallelOptions {
  int tp_size = 1;  // Ranks on all machines together. The other sizes divide it.
  int dp_size = 1;  // Groups of ranks that attend for their own requests.
  int ep_size = 1;
  int nnodes = 1;
  int node_rank = 0;
  std::string dist_init_addr;  // HOST:PORT, where the first machine listens for the others.
  std::chrono::milliseconds dist_timeout = std::chrono::minutes(30);  // For all to arrive.
  // A rank that gives no sign of life for this long is taken to hang.
  std::chrono::milliseconds silence_limit = std::chrono::seconds(15);
  // For the first collective, and for a step. Ranks that are alive can still hang in one.
  std::chrono::milliseconds connect_limit = std::chrono::seconds(90);
  std::chrono::milliseconds step_limit = std::chrono::minutes(30);
  // This program's arguments, with which it starts a process for each further GPU.
  std::vector<std::string> command_line;
  std::filesystem::path program;  // The `hadal` to start, if this program is another.
  int local_rank = 0;             // Not 0 in such a process.

  int ranks_per_node() const { return tp_size / nnodes; }
};

enum class DisaggregationMode { kNone, kPrefill, kDecode };

constexpr const char* NameOf(DisaggregationMode mode) {
  if (mode == DisaggregationMode::kNone) return "null";
  return mode == DisaggregationMode::kPrefill ? "prefill" : "decode";
}

// Pages that leave the process.
struct TransferOptions {
  std::filesystem::path disk_cache;  // Empty: none.
  int64_t disk_cache_bytes = 50'000'000'000;

  DisaggregationMode mode = DisaggregationMode::kNone;
  std::string host;  // The only address on which it listens for the other side. Default: loopback.
  int bootstrap_port = 8998;  // Of a prefill server; 0: any that is free.
  std::string ib_devices;     // Separated by commas. Default: all.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);

  bool any() const { return !disk_cache.empty() || mode != DisaggregationMode::kNone; }
};

struct EngineOptions {
  std::filesystem::path model_path;  // A local folder.
  BackendOptions backend;
  ParallelOptions parallel;
  LoadFormat load_format = LoadFormat::kSafetensors;
  std::optional<int> num_layers;  // Run only the first layers, for measurements.

  std::optional<int> context_length;          // Default: the model's, or as much as fits.
  std::optional<double> mem_fraction_static;  // The share of free memory to use, in (0, 1].
  std::optional<int64_t> max_total_tokens;    // The size of the cache.
  std::optional<int> max_running_requests;
  std::optional<int> chunked_prefill_size;     // Prompt tokens in one step.
  std::optional<int> image_max_tokens;         // Of one image. Default: the model's.
  bool language_model_only = false;            // Leave the vision tower out.
  std::optional<int> approximate_prompt_tail;  // As ModelOptions::approximate_tail.
  double slow_step_seconds = 0.25;  // After a longer step with a prompt, readers get some alone.
  int max_queued_requests = 4096;   // Waiting beside those that run.
  KvCacheDtype kv_cache_dtype = KvCacheDtype::kAuto;

  // Of the routed experts. Default: those that do not fit the GPU, and the host's memory.
  std::optional<double> host_expert_share;
  std::optional<double> disk_expert_share;
  std::optional<int64_t> host_memory_bytes;  // For all ranks of a machine. Default: what is free.
  PlacementOptions placement;
  std::optional<std::filesystem::path> cache_folder;  // Default: CacheFolder().
  bool only_plans = false;  // Nothing will be loaded, so this machine's memory is no limit.

  // For measurements with random weights.
  std::vector<std::filesystem::path> routing_traces;
  std::optional<int64_t> dummy_table_bytes;   // As TablePlacement::stand_in_bytes.
  std::optional<double> simulate_acceptance;  // The mean number of tokens that a step keeps.

  // Drafts in each step; 0 turns speculation off. Default: follows acceptance and load.
  std::optional<int> speculative_num_steps;
  bool shared_experts_fusion = true;
  bool radix_cache = true;
  std::optional<int64_t> host_cache_bytes;  // For evicted prefixes; 0 turns spilling off.
  TransferOptions transfer;
  bool cuda_graph = true;
  std::optional<int> cuda_graph_max_bs;

  LoadProgress on_load_progress;  // Optional. Called often, by the thread that loads.
};

}  // namespace hadal
