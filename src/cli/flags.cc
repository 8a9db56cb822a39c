// Hadal's own flags. The only source file that includes CLI11.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>
#include <utility>

#include "base/ascii.h"
#include "base/socket.h"
#include "cli/command.h"
#include "cli/foreign_flags.h"
#include "cli/parallel_flags.h"
#include "server/routes/request_fields.h"

namespace hadal {
namespace {

constexpr double kMaxCount = 2e9;
constexpr double kMaxSeconds = 1e7;
// A rank whose GPU hangs still answers its peers, and shows only as a step that never ends.
constexpr std::chrono::seconds kWatchdogTimeoutOfRanks{20};

double ParseNumber(const std::string& text, double min, double max) {
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  if (text.empty() || *end != '\0' || !(value >= min && value <= max)) {
    Fail(ErrorCode::kInvalidArgument, "expected a number from {} to {}, found '{}'", min, max,
         text);
  }
  return value;
}

// As in vLLM, 32k is 32,000 and 32K is 32,768.
int ParseCount(const std::string& text, int min, double max = kMaxCount) {
  const std::map<std::string, double> units = {
      {"", 1}, {"k", 1e3}, {"K", 0x1p10}, {"m", 1e6}, {"M", 0x1p20}};
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  const double value = units.contains(end) && end != text.c_str() ? number * units.at(end) : NAN;
  if (!(value >= min && value <= max) || value != std::floor(value)) {
    Fail(ErrorCode::kInvalidArgument, "expected an integer from {} to {}, found '{}'", min, max,
         text);
  }
  return static_cast<int>(value);
}

// Declares flags under one heading of a subcommand's help.
class FlagGroup {
 public:
  using Setter = std::function<void(const std::string&)>;

  FlagGroup(CLI::App& app, const char* heading) : app_(app), heading_(heading) {}

  // A later value replaces an earlier one.
  CLI::Option* Value(const std::string& name, const std::string& kind, const char* help,
                     const Setter& set) {
    const Setter checked = [name, set](const std::string& text) {
      try {
        set(text);
      } catch (const Error& error) {
        Fail(error.code(), "{}: {}", name, error.what());
      }
    };
    CLI::Option* option = app_.add_option_function<std::string>(name, checked, help);
    return option->type_name(kind)->take_last()->group(heading_);
  }

  template <typename Target>
  CLI::Option* Text(const char* name, const char* kind, const char* help, Target& target) {
    return Value(name, kind, help, [&target](const std::string& text) { target = text; });
  }

  template <typename Target>
  void Count(const char* name, const char* help, Target& target, int min = 1) {
    Value(name, "N", help, [&target, min](const std::string& text) {
      // The other servers spell "no fixed value" in these two ways.
      if (text != "-1" && text != "auto") target = ParseCount(text, min);
    });
  }

  void Counts(const char* name, const char* help, std::vector<int>& target) {
    Value(name, "N,...", help, [&target](const std::string& text) {
      target.clear();
      std::istringstream items(text + ",");
      for (std::string item; std::getline(items, item, ',');) target.push_back(ParseCount(item, 1));
    });
  }

  void Seconds(const char* name, const char* help, std::chrono::milliseconds& target) {
    Value(name, "SECONDS", help, [&target](const std::string& text) {
      target = std::chrono::milliseconds(std::lround(1000 * ParseNumber(text, 0.01, kMaxSeconds)));
    });
  }

  // Where several names have one value, help shows the first.
  template <typename Enum>
  void OneOf(const char* name, const char* help, Enum& target,
             const std::vector<std::pair<std::string, Enum>>& choices) {
    std::string names;
    for (size_t i = 0; i < choices.size(); ++i) {
      if (i == 0) names = choices[i].first;
      if (i > 0 && choices[i].second != choices[i - 1].second) names += "|" + choices[i].first;
    }
    Value(name, names, help, [&target, choices, names](const std::string& text) {
      for (const auto& [choice, value] : choices) {
        if (choice != AsciiLower(text)) continue;
        target = value;
        return;
      }
      Fail(ErrorCode::kUnsupported, "expected {}, found '{}'", names, text);
    });
  }

  void Switch(const char* name, const char* help, bool& target, bool value) {
    app_.add_flag_callback(name, [&target, value] { target = value; }, help)->group(heading_);
  }

 private:
  CLI::App& app_;
  const char* heading_;
};

void AddModelFlags(CLI::App& app, Command& command) {
  EngineOptions& engine = command.model.engine;
  FlagGroup flags(app, "Model");
  flags.Text("MODEL", "", "A checkpoint's folder, or a Hugging Face Hub id", command.source.name)
      ->group("Positionals")
      ->multi_option_policy(CLI::MultiOptionPolicy::Throw)
      ->excludes(flags.Text("--model-path", "MODEL", "The same, as a flag", command.source.name));
  flags.Text("--revision", "NAME", "A branch, tag or commit on the Hub", command.source.revision);
  flags.Text("--download-dir", "FOLDER", "In place of the Hugging Face cache",
             command.source.download_dir);
  flags.OneOf("--load-format", "dummy: random weights, from config.json alone", engine.load_format,
              {{"auto", LoadFormat::kSafetensors},
               {"safetensors", LoadFormat::kSafetensors},
               {"dummy", LoadFormat::kDummy}});
  flags.Count("--num-layers", "Run only the first layers, for measurements", engine.num_layers);
  flags.OneOf("--log-level", "The least level that is logged", command.log_level,
              {{"debug", LogLevel::kDebug},
               {"info", LogLevel::kInfo},
               {"warning", LogLevel::kWarning},
               {"error", LogLevel::kError}});
}

void AddBackendFlags(CLI::App& app, BackendOptions& backend) {
  FlagGroup flags(app, "Device");
  flags.OneOf("--device", "auto: a GPU if there is one, else the CPU", backend.device,
              {{"auto", Device::kAuto},
               {"cuda", Device::kCuda},
               {"hip", Device::kHip},
               {"cpu", Device::kCpu},
               {"reference", Device::kReference}});
  flags.OneOf("--kernels", "portable: none that are tuned for one chip", backend.kernels,
              {{"auto", KernelSet::kAuto}, {"portable", KernelSet::kPortable}});
  flags.Count("--threads", "Of the CPU (default: one per core)", backend.num_threads);
}

void AddDeviceFlags(CLI::App& app, EngineOptions& engine) {
  AddBackendFlags(app, engine.backend);
  FlagGroup flags(app, "Device");
  flags.Switch("--disable-cuda-graph", "Launch each kernel by itself", engine.cuda_graph, false);
  flags.Count("--cuda-graph-max-bs", "The largest batch with a graph", engine.cuda_graph_max_bs);
  flags.Switch("--disable-shared-experts-fusion", "Run shared experts apart from routed ones",
               engine.shared_experts_fusion, false);
}

void AddEngineFlags(CLI::App& app, EngineOptions& engine) {
  FlagGroup flags(app, "Memory and scheduling");
  flags.Count("--context-length", "Of prompt and output (default: the model's, or what fits)",
              engine.context_length);
  flags.Value(
      "--mem-fraction-static", "SHARE", "Of free memory, for weights, cache and scratch",
      [&](const std::string& text) { engine.mem_fraction_static = ParseNumber(text, 0, 1); });
  flags.Count("--max-total-tokens", "The size of the cache", engine.max_total_tokens);
  flags.Count("--max-running-requests", "Requests in one batch", engine.max_running_requests);
  flags.Count("--chunked-prefill-size", "Prompt tokens in one step", engine.chunked_prefill_size);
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
  flags.Count("--speculative-num-steps", "Drafts in each step; 0 for none (default: adaptive)",
              engine.speculative_num_steps, 0);
}

void AddHostExpertFlags(CLI::App& app, EngineOptions& engine) {
  FlagGroup flags(app, "Experts in host memory");
  flags.Value("--host-expert-share", "SHARE", "Of the routed experts (default: what does not fit)",
              [&](const std::string& text) { engine.host_expert_share = ParseNumber(text, 0, 1); });
  flags.OneOf("--host-expert-workers", "What computes them in decode", engine.placement.workers,
              {{"both", HostExpertWorkers::kBoth},
               {"cpu", HostExpertWorkers::kCpu},
               {"gpu", HostExpertWorkers::kDevice}});
  flags.Count("--expert-swap-interval", "Steps between exchanges with the GPU's; 0 for none",
              engine.placement.swap_interval, 0);
}

void AddParallelFlags(CLI::App& app, EngineOptions& engine, ParallelSwitches& switches) {
  ParallelOptions& parallel = engine.parallel;
  FlagGroup flags(app, "Several GPUs and machines");
  flags.Count("--tp", "GPUs on all machines, which divide each layer", parallel.tp_size);
  flags.Count("--dp", "Groups of them that attend for their own requests", parallel.dp_size);
  flags.Switch("--enable-dp-attention", "Needed with --dp", switches.dp_attention, true);
  flags.Count("--ep", "Ways in which whole experts are dealt out", parallel.ep_size);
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

void AddInspectFlags(CLI::App& app, BackendOptions& backend) {
  FlagGroup(app, "Device")
      .Value("--gpu-memory", "GIB",
             "Plan for GPUs with this much free memory, which need not be here",
             [&](const std::string& text) {
               backend.planned_gpu_bytes = std::llround(0x1p30 * ParseNumber(text, 1, 1e5));
             });
}

void AddPromptFlags(CLI::App& app, ServedModelOptions& model) {
  FlagGroup flags(app, "Prompts");
  flags.Value("--chat-format", "NAME", "In place of the one recognised from the checkpoint",
              [&](const std::string& text) {
                model.chat.chat_format = TraitsOf(ParseChatFormat(text)).name;
              });
  flags.Text("--chat-template", "FILE", "A Jinja template, which is recognised and not run",
             model.chat.chat_template);
  flags.Text("--tool-instructions", "FILE", "The text that presents tools, with a {{TOOLS}} slot",
             model.chat.tool_instructions);
  flags.Value("--default-chat-template-kwargs", "JSON", "Default thinking and reasoning_effort",
              [&](const std::string& text) {
                const Json body = {{"chat_template_kwargs", ParseClientJson(text, "the value")}};
                model.default_thinking = ReadThinking(Field(body));
              });
  flags.Value("--reasoning-effort", "none|low|high|max", "The default; none turns thinking off",
              [&](const std::string& text) {
                model.default_thinking = ReadThinking(Field(Json{{"reasoning_effort", text}}));
              });
}

void AddServeFlags(CLI::App& app, Command& command) {
  ServeOptions& serve = command.serve;
  FlagGroup flags(app, "Server");
  flags.Text("--host", "ADDRESS", "To listen on (default: 127.0.0.1)", serve.host);
  flags.Value("--port", "N", "To listen on; 0 for any that is free (default: 30000)",
              [&](const std::string& text) { serve.port = ParseCount(text, 0, 65535); });
  flags.Text("--served-model-name", "NAME", "In the API (default: MODEL)", command.model.name);
  const auto set_key = [&](const std::string& text) {
    // Most likely an unset shell variable, which must not leave the server open.
    if (text.empty()) Fail(ErrorCode::kInvalidArgument, "the key is empty");
    serve.server.dispatcher.api_key = text;
  };
  flags.Value("--api-key", "KEY", "That clients must send", set_key)->envname("HADAL_API_KEY");
  flags.Value("--allowed-origins", "ORIGIN,...", "Web pages that may call it, or * (default: none)",
              [&](const std::string& text) { serve.server.dispatcher.cors = CorsPolicy(text); });
  flags.Count("--max-queued-requests", "Beyond which the answer is 429 (default: 4096)",
              command.model.engine.max_queued_requests);
  flags.Count("--max-body-bytes", "Of one request (default: 32M)", serve.limits.max_body_bytes);
  flags.Seconds("--watchdog-timeout", "Exit if a step takes longer (default: 300; 20 with --tp)",
                serve.server.watchdog_timeout);
  flags.Seconds("--drain-timeout", "For open requests after SIGTERM (default: 25)",
                serve.server.drain_timeout);
}

void AddTerminalFlags(CLI::App& app, TerminalOptions& terminal) {
  FlagGroup flags(app, "Conversation");
  flags.Text("--system", "TEXT", "The system message", terminal.system);
  flags.Value("--temperature", "T", "0 for the likeliest token (default: the checkpoint's, or 1)",
              [&](const std::string& text) { terminal.temperature = ParseNumber(text, 0, 100); });
  flags.Count("--max-tokens", "Of one reply", terminal.max_tokens);
}

void AddBenchFlags(CLI::App& app, BenchOptions& bench) {
  FlagGroup flags(app, "Measurement");
  flags.OneOf("--mode", "What to measure", bench.mode,
              {{"throughput", BenchMode::kThroughput},
               {"speculation", BenchMode::kSpeculation},
               {"prefix", BenchMode::kPrefix}});
  flags.Counts("--batch-size", "Requests at once (default: 1)", bench.batch_sizes);
  flags.Counts("--input-len", "Prompt tokens (default: 1024)", bench.input_lengths);
  flags.Count("--output-len", "Generated tokens (default: 128)", bench.output_length);
  flags.Counts("--draft-tokens", "For --mode speculation (default: 1,3,5)", bench.draft_tokens);
  flags.Switch("--json", "Print JSON in place of a table", bench.json, true);
}

void AddKernelBenchFlags(CLI::App& app, KernelBenchOptions& bench) {
  AddBackendFlags(app, bench.backend);
  FlagGroup flags(app, "Measurement");
  flags.Text("--filter", "TEXT,...", "Only the rows whose name contains one", bench.filter);
  flags.Switch("--json", "Print JSON in place of a table", bench.json, true);
}

void AddSubcommands(CLI::App& app, Command& command, ParallelSwitches& switches) {
  const auto add = [&](CLI::App& parent, Subcommand which, const char* name, const char* help) {
    return parent.add_subcommand(name, help)->preparse_callback([&command, which](size_t) {
      command.subcommand = which;
    });
  };
  CLI::App* serve = add(app, Subcommand::kServe, "serve", "Serve a model over HTTP");
  CLI::App* chat = add(app, Subcommand::kChat, "chat", "Talk to a model in the terminal");
  CLI::App* bench = add(app, Subcommand::kBench, "bench", "Measure prefill and decode");
  CLI::App* inspect =
      add(app, Subcommand::kInspect, "inspect", "Describe a model and its memory plan");
  for (CLI::App* subcommand : {serve, chat, bench, inspect}) {
    AddModelFlags(*subcommand, command);
    AddDeviceFlags(*subcommand, command.model.engine);
    AddEngineFlags(*subcommand, command.model.engine);
    AddHostExpertFlags(*subcommand, command.model.engine);
    AddParallelFlags(*subcommand, command.model.engine, switches);
    if (subcommand != bench) AddPromptFlags(*subcommand, command.model);
  }
  AddServeFlags(*serve, command);
  AddInspectFlags(*inspect, command.model.engine.backend);
  AddTerminalFlags(*chat, command.terminal);
  AddBenchFlags(*bench, command.bench);
  AddKernelBenchFlags(
      *add(*bench, Subcommand::kKernelBench, "kernels", "Check and time single ops, with no model"),
      command.kernel_bench);
  CLI::App* selftest =
      add(app, Subcommand::kSelftest, "selftest", "Check every op against the reference");
  AddBackendFlags(*selftest, command.model.engine.backend);
  FlagGroup(*selftest, "Checks")
      .Switch("--real-shapes", "Also at the published models' sizes, which takes minutes",
              command.selftest_real_shapes, true);
}

}  // namespace

std::optional<Command> ParseCommandLine(const std::vector<std::string>& arguments) {
  TranslatedLine line = TranslateForeignFlags(arguments);
  Command command = {.notes = std::move(line.notes)};
  CLI::App app("Hadal, an inference server for DeepSeek models", "hadal");
  app.set_version_flag("--version", "hadal " HADAL_VERSION);
  app.require_subcommand(0, 1);
  ParallelSwitches switches;
  AddSubcommands(app, command, switches);
  if (line.arguments.empty()) line.arguments = {"--help"};
  std::ranges::reverse(line.arguments);  // CLI11 takes them from the back.
  try {
    app.parse(line.arguments);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    Fail(ErrorCode::kInvalidArgument, "{}; see hadal {}--help", error.what(),
         app.get_subcommands().empty() ? "" : app.get_subcommands().front()->get_name() + " ");
  }
  const bool takes_model =
      command.subcommand != Subcommand::kKernelBench && command.subcommand != Subcommand::kSelftest;
  if (takes_model && command.source.name.empty()) {
    Fail(ErrorCode::kInvalidArgument, "no model is given; name a folder or a Hugging Face Hub id");
  }
  ParallelOptions& parallel = command.model.engine.parallel;
  SettleParallelOptions(switches, parallel);
  if (parallel.tp_size == 1) return command;
  if (command.subcommand == Subcommand::kBench) {
    Fail(ErrorCode::kUnsupported,
         "hadal bench measures one device; with --tp, measure hadal serve from a client");
  }
  parallel.command_line = arguments;
  if (app.get_subcommand("serve")->count("--watchdog-timeout") == 0) {
    command.serve.server.watchdog_timeout = kWatchdogTimeoutOfRanks;
  }
  return command;
}

}  // namespace hadal
