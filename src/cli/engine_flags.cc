#include "cli/engine_flags.h"

#include <cmath>
#include <ranges>

#include "base/image.h"
#include "base/socket.h"
#include "cli/flag_group.h"

namespace hadal {
namespace {

void AddWeightFlags(CLI::App& app, EngineOptions& engine) {
  FlagGroup flags(app, "Model");
  flags.OneOf("--load-format", "dummy: random weights, from a config or a GGUF header",
              engine.load_format,
              {{"auto", LoadFormat::kSafetensors},
               {"safetensors", LoadFormat::kSafetensors},
               {"gguf", LoadFormat::kSafetensors},
               {"dummy", LoadFormat::kDummy}});
  flags.Count("--num-layers", "Run only the first layers, for measurements", engine.num_layers);
  flags.Value("--routing-trace", "FILE,...", "With dummy weights: route as these recordings did",
              [&](const std::string& text) {
                engine.routing_traces.clear();
                for (const auto name : std::views::split(text, ',')) {
                  engine.routing_traces.emplace_back(name.begin(), name.end());
                }
              });
  flags.Value("--dummy-table-size", "GIB", "With dummy weights: to which Engram's tables are cut",
              [&](const std::string& text) {
                engine.dummy_table_bytes = std::llround(0x1p30 * ParseNumber(text, 0, 1e6));
              });
  flags.Value(
      "--simulate-acceptance", "TOKENS", "With dummy weights: what a step keeps, on average",
      [&](const std::string& text) { engine.simulate_acceptance = ParseNumber(text, 1, 8); });
}

void AddDeviceFlags(CLI::App& app, EngineOptions& engine) {
  AddBackendFlags(app, engine.backend);
  FlagGroup flags(app, "Device");
  flags.Switch("--disable-cuda-graph", "Launch each kernel by itself", engine.cuda_graph, false);
  flags.Count("--cuda-graph-max-bs", "The largest batch with a graph", engine.cuda_graph_max_bs);
  flags.Switch("--disable-shared-experts-fusion", "Run shared experts apart from routed ones",
               engine.shared_experts_fusion, false);
}

void AddMemoryFlags(CLI::App& app, EngineOptions& engine) {
  FlagGroup flags(app, "Memory and scheduling");
  flags.Count("--context-length", "Of prompt and output (default: the model's, or what fits)",
              engine.context_length);
  flags.Value(
      "--mem-fraction-static", "SHARE", "Of free memory, for weights, cache and scratch",
      [&](const std::string& text) { engine.mem_fraction_static = ParseNumber(text, 0, 1); });
  flags.Count("--max-total-tokens", "The size of the cache", engine.max_total_tokens);
  flags.Count("--max-running-requests", "Requests in one batch", engine.max_running_requests);
  flags.Count("--chunked-prefill-size", "Prompt tokens in one step", engine.chunked_prefill_size);
  flags.Value("--image-max-tokens", "N", "To which an image is shrunk (default: the model's)",
              [&](const std::string& text) {
                engine.image_max_tokens = ParseCount(text, kFewestImageTokens, kMostImageTokens);
              });
  flags.Count("--approximate-prompt-tail", "V4.1: prompt tokens that run the upper layers; inexact",
              engine.approximate_prompt_tail);
  flags.Switch("--language-model-only", "Load no vision tower", engine.language_model_only, true);
  flags.OneOf("--kv-cache-dtype", "auto: what the model was trained with", engine.kv_cache_dtype,
              {{"auto", KvCacheDtype::kAuto},
               {"bf16", KvCacheDtype::kBf16},
               {"bfloat16", KvCacheDtype::kBf16},
               {"fp8_e4m3", KvCacheDtype::kFp8E4m3},
               {"fp8", KvCacheDtype::kFp8E4m3},
               {"fp8_ds_mla", KvCacheDtype::kFp8E4m3}});
  flags.Switch("--disable-radix-cache", "Do not reuse prefixes", engine.radix_cache, false);
  flags.Value("--hicache-size", "GB", "Host memory for evicted prefixes; 0 for none",
              [&](const std::string& text) {
                engine.host_cache_bytes = static_cast<int64_t>(1e9 * ParseNumber(text, 0, 1e6));
              });
  flags.Text("--disk-cache", "FOLDER", "Keep prefixes there, and so users' conversations",
             engine.transfer.disk_cache);
  flags.Value(
      "--disk-cache-size", "GB", "Of that folder (default: 50)", [&](const std::string& text) {
        engine.transfer.disk_cache_bytes = std::llround(1e9 * ParseNumber(text, 0.001, 1e6));
      });
  flags.Count("--speculative-num-steps", "Drafts in each step; 0 for none (default: adaptive)",
              engine.speculative_num_steps, 0);
}

void AddHostExpertFlags(CLI::App& app, EngineOptions& engine) {
  FlagGroup flags(app, "Experts beyond the GPU");
  flags.Value("--host-memory", "GIB", "RAM that Hadal may use (default: what is free)",
              [&](const std::string& text) {
                engine.host_memory_bytes = std::llround(0x1p30 * ParseNumber(text, 0.01, 1e6));
              });
  flags.Value("--host-expert-share", "SHARE", "Of the routed experts (default: what does not fit)",
              [&](const std::string& text) { engine.host_expert_share = ParseNumber(text, 0, 1); });
  flags.Value("--disk-expert-share", "SHARE",
              "Of them, left on the disk (default: what fits no memory)",
              [&](const std::string& text) { engine.disk_expert_share = ParseNumber(text, 0, 1); });
  flags.OneOf("--host-expert-workers", "What computes the host's", engine.placement.workers,
              {{"both", HostExpertWorkers::kBoth},
               {"cpu", HostExpertWorkers::kCpu},
               {"gpu", HostExpertWorkers::kDevice}});
  flags.Count("--expert-swap-interval", "Steps between moves to the GPU; 0 for none (default: 1)",
              engine.placement.swap_interval, 0);
  FlagGroup(app, "").Switch("--expert-churn", "", engine.placement.churn, true);
}

void AddParallelFlags(CLI::App& app, EngineOptions& engine, ParallelSwitches& switches) {
  ParallelOptions& parallel = engine.parallel;
  FlagGroup flags(app, "Several GPUs and machines");
  flags.Count("--tp", "GPUs on all machines, which divide each layer", parallel.tp_size);
  flags.Count("--dp", "Groups of them that attend for their own requests", parallel.dp_size);
  flags.Switch("--enable-dp-attention", "Needed with --dp", switches.dp_attention, true);
  flags.Count("--ep", "Groups of them, each with its own part of the experts", parallel.ep_size);
  flags.Count("--nnodes", "Machines", parallel.nnodes);
  flags.Count("--node-rank", "This machine; 0 takes the requests", parallel.node_rank, 0);
  flags.Value("--dist-init-addr", "HOST:PORT", "Where machine 0 listens for the others",
              [&](const std::string& text) {
                parallel.dist_init_addr = SocketAddress::Parse(text).ToString();
              });
  flags.Seconds("--dist-timeout", "For all machines to arrive (default: 1800)",
                parallel.dist_timeout);

  FlagGroup hidden(app, "");
  hidden.Switch("--enable-ep-moe", "", switches.ep_moe, true);
  hidden.Switch("--enable-expert-parallel", "", switches.expert_parallel, true);
  hidden.Count("--local-rank", "", parallel.local_rank, 0);
  hidden.Text("--local-model-path", "", "", engine.model_path);
}

}  // namespace

void AddBackendFlags(CLI::App& app, BackendOptions& backend) {
  FlagGroup flags(app, "Device");
  flags.OneOf("--device", "auto: a GPU if there is one, else the CPU", backend.device,
              {{"auto", Device::kAuto},
               {"cuda", Device::kCuda},
               {"hip", Device::kHip},
               {"cpu", Device::kCpu},
               {"reference", Device::kReference}});
  flags.OneOf(
      "--kernels",
      "portable: none that are tuned for one chip; fp8: those of RTX 40; sm120: those of RTX 50",
      backend.kernels,
      {{"auto", KernelSet::kAuto},
       {"portable", KernelSet::kPortable},
       {"fp8", KernelSet::kFp8},
       {"sm120", KernelSet::kSm120}});
  flags.Count("--threads", "Of the CPU (default: one per core)", backend.num_threads);
}

void AddEngineFlags(CLI::App& app, EngineOptions& engine, ParallelSwitches& switches) {
  AddWeightFlags(app, engine);
  AddDeviceFlags(app, engine);
  AddMemoryFlags(app, engine);
  AddHostExpertFlags(app, engine);
  AddParallelFlags(app, engine, switches);
}

void AddInspectFlags(CLI::App& app, EngineOptions& engine, InspectOptions& inspect) {
  FlagGroup(app, "Device")
      .Value("--gpu-memory", "GIB",
             "Plan for GPUs with this much free memory, which need not be here",
             [&](const std::string& text) {
               engine.backend.planned_gpu_bytes = std::llround(0x1p30 * ParseNumber(text, 1, 1e5));
             });
  FlagGroup(app, "Output").Switch("--json", "Print one JSON object", inspect.json, true);
}

}  // namespace hadal
