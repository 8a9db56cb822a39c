// The flags of the server and of its prompts.
#include <nlohmann/json.hpp>

#include "cli/flag_group.h"
#include "cli/serve.h"
#include "server/routes/request_fields.h"

namespace hadal {
namespace {

// With a slash in front, and none behind.
std::string ReadRootPath(std::string text) {
  if (text.find_first_of("?#: ") != std::string::npos) {
    Fail(ErrorCode::kInvalidArgument, "expected a path such as /llm, found '{}'", text);
  }
  while (text.ends_with('/')) text.pop_back();
  return text.empty() || text.starts_with('/') ? text : "/" + text;
}

}  // namespace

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
  flags.Value("--allowed-local-media-path", "FOLDER",
              "From which images may be read, as file: URLs",
              [&](const std::string& text) { model.image_sources.AllowFolder(text); });
  flags.Values("--allowed-media-domains", "HOST", "One or more, from which images may be fetched",
               [&](const std::string& text) { model.image_sources.AllowDomain(text); });
  flags.Text("--generation-config", "auto|vllm|FOLDER",
             "Default sampling: the model's, none, or that folder's generation_config.json",
             model.defaults.generation_config);
  const auto checked_into = [](std::string& target) {
    return [&target](const std::string& text) {
      RequestDefaults unused;
      OverrideDefaults(text, unused);
      target = text;
    };
  };
  flags.Value("--override-generation-config", "JSON",
              "Default sampling; its max_new_tokens also limits every reply",
              checked_into(model.defaults.override_generation_config));
  flags.Value("--preferred-sampling-params", "JSON", "The same, but the length is only a default",
              checked_into(model.defaults.preferred_sampling_params));
}

void AddServeFlags(CLI::App& app, ServeOptions& serve, ServedModelOptions& model) {
  FlagGroup flags(app, "Server");
  flags.Text("--host", "ADDRESS", "To listen on (default: 127.0.0.1)", serve.host);
  flags.Value("--port", "N", "To listen on; 0 for any that is free (default: 30000)",
              [&](const std::string& text) { serve.port = ParseCount(text, 0, 65535); });
  flags.Text("--uds", "FILE", "A Unix socket to listen on, in place of those two", serve.uds);
  flags.Value(
      "--root-path", "PREFIX", "Under which a proxy offers the routes, such as /llm",
      [&](const std::string& text) { serve.server.dispatcher.root_path = ReadRootPath(text); });
  flags.Text("--served-model-name", "NAME",
             "In the API (default: the Hub id, or the folder's name)", model.name);
  ApiKeys& keys = serve.server.dispatcher.api_keys;
  flags.Values(
      "--api-key", "KEY", "One or more, of which clients must send one",
      [&keys](const std::string& text) { keys.Add(text); }, "HADAL_API_KEY");
  flags.Value("--api-key-file", "FILE", "With a key on each line, as KEY or KEY # NAME",
              [&keys](const std::string& text) { keys.AddFile(text); });
  flags.Value("--allowed-origins", "ORIGIN,...", "Web pages that may call it, or * (default: none)",
              [&](const std::string& text) { serve.server.dispatcher.cors = CorsPolicy(text); });
  flags.Count("--max-queued-requests", "Beyond which the answer is 429 (default: 4096)",
              model.engine.max_queued_requests);
  flags.Count("--max-body-bytes", "Of one request (default: 32M)", serve.limits.max_body_bytes);
  flags.Seconds("--watchdog-timeout", "Exit if a step takes longer (default: 300; 20 with --tp)",
                serve.server.watchdog_timeout);
  flags.Seconds("--drain-timeout", "For open requests after SIGTERM (default: 25)",
                serve.server.drain_timeout);
  flags.Switch("--log-requests", "Also log what each request says, prompts included",
               serve.server.dispatcher.log_requests, true);
  flags.Switch("--disable-log-stats", "Log no throughput, and no progress in long prompts",
               serve.server.log_status, false);

  TransferOptions& transfer = model.engine.transfer;
  FlagGroup split(app, "Separate prefill and decode");
  split.OneOf("--disaggregation-mode", "This server's part, behind a router", transfer.mode,
              {{"null", DisaggregationMode::kNone},
               {"prefill", DisaggregationMode::kPrefill},
               {"decode", DisaggregationMode::kDecode}});
  split.Text("--disaggregation-host", "ADDRESS",
             "To listen on for the other part (default: --host)", transfer.host);
  split.Value(
      "--disaggregation-bootstrap-port", "N",
      "Of a prefill server; 0 for any that is free (default: 8998)",
      [&](const std::string& text) { transfer.bootstrap_port = ParseCount(text, 0, 65535); });
  split.Text("--disaggregation-ib-device", "NAME,...", "RDMA devices for the pages (default: all)",
             transfer.ib_devices);
  split.Seconds("--disaggregation-timeout",
                "For a silent server, or pages that nobody takes (default: 30)", transfer.timeout);
}

}  // namespace hadal
