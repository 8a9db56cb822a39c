#include "cli/foreign_flags.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>

#include "base/ascii.h"
#include "base/error.h"
#include "server/request_json.h"

namespace hadal {
namespace {

enum class Takes { kNothing, kValue, kValues };

enum class Treatment {
  kAlias,    // `text` is our name for it.
  kIgnored,  // `text` says why it is not needed.
  kRefused,  // `text` says what Hadal lacks. The values in `harmless` are let through.
};

// Lists are separated by spaces, and a name that ends in '*' is a prefix.
struct ForeignFlags {
  std::string_view names;
  Takes takes;
  Treatment treatment;
  std::string_view text;
  std::string_view harmless;
};

using enum Takes;
using enum Treatment;

constexpr std::string_view kFromCheckpoint = "Hadal works this out from the checkpoint";
constexpr std::string_view kFromMachine = "Hadal chooses its kernels and memory layout itself";
constexpr std::string_view kAlwaysOn = "Hadal does this by default";
constexpr std::string_view kNoPython = "Hadal runs no Python";
constexpr std::string_view kOwnExchange = "Hadal chooses how its ranks exchange data";
constexpr std::string_view kOwnLog = "Hadal's log has only --log-level";
constexpr std::string_view kOwnDrafter = "Hadal drafts one chain, with the checkpoint's own head";

constexpr ForeignFlags kForeignFlags[] = {
    {"--model", kValue, kAlias, "--model-path"},
    {"--tp-size --tensor-parallel-size -tp", kValue, kAlias, "--tp"},
    {"--dp-size --data-parallel-size -dp", kValue, kAlias, "--dp"},
    {"--ep-size --expert-parallel-size", kValue, kAlias, "--ep"},
    {"--nccl-init-addr", kValue, kAlias, "--dist-init-addr"},
    {"--max-model-len", kValue, kAlias, "--context-length"},
    {"--gpu-memory-utilization", kValue, kAlias, "--mem-fraction-static"},
    {"--max-num-seqs", kValue, kAlias, "--max-running-requests"},
    {"--max-num-batched-tokens", kValue, kAlias, "--chunked-prefill-size"},
    {"--max-cudagraph-capture-size", kValue, kAlias, "--cuda-graph-max-bs"},
    {"--no-enable-prefix-caching", kNothing, kAlias, "--disable-radix-cache"},
    {"--enforce-eager", kNothing, kAlias, "--disable-cuda-graph"},

    {"--trust-remote-code --no-trust-remote-code", kNothing, kIgnored, kNoPython},
    {"--api-server-count --tokenizer-worker-num", kValue, kIgnored, kNoPython},
    {"--tool-call-parser --reasoning-parser --tokenizer-mode --quantization -q", kValue, kIgnored,
     kFromCheckpoint},
    {"--attention-backend --prefill-attention-backend --decode-attention-backend --nsa-* "
     "--moe-runner-backend --moe-backend --fp8-gemm-backend --sampling-backend --grammar-backend "
     "--speculative-attention-mode --speculative-moe-runner-backend --page-size --block-size "
     "--swa-full-tokens-ratio --max-prefill-tokens --schedule-conservativeness --swap-space "
     "--compilation-config -cc --attention-config* --torch-compile-max-bs --hicache-ratio "
     "--model-loader-extra-config --safetensors-load-strategy --stream-interval",
     kValue, kIgnored, kFromMachine},
    {"--cuda-graph-bs --cudagraph-capture-sizes", kValues, kIgnored, kFromMachine},
    {"--enable-torch-compile --disable-flashinfer-autotune --no-enable-flashinfer-autotune "
     "--enable-flashinfer-* --disable-overlap-schedule --disable-piecewise-cuda-graph "
     "--skip-server-warmup --no-disable-hybrid-kv-cache-manager",
     kNothing, kIgnored, kFromMachine},
    {"--enable-metrics --enable-cache-report --enable-prompt-tokens-details "
     "--enable-auto-tool-choice --enable-reasoning --enable-prefix-caching --enable-mixed-chunk "
     "--enable-chunked-prefill --enable-hierarchical-cache --async-scheduling",
     kNothing, kIgnored, kAlwaysOn},
    {"--enable-dp-lm-head --disable-custom-all-reduce --enable-p2p-check --enable-symm-mem",
     kNothing, kIgnored, kOwnExchange},
    {"--moe-a2a-backend --all2all-backend --deepep-mode --deepep-config "
     "--distributed-executor-backend --moe-dense-tp-size --load-balance-method",
     kValue, kIgnored, kOwnExchange},
    {"--disable-log-requests --disable-log-stats --enable-log-requests --log-requests "
     "--disable-uvicorn-access-log --show-time-cost",
     kNothing, kIgnored, kOwnLog},
    {"--uvicorn-log-level --log-level-http --decode-log-interval", kValue, kIgnored, kOwnLog},
    {"--speculative-num-draft-tokens", kValue, kIgnored, "--speculative-num-steps sets the depth"},
    {"--seed --random-seed", kValue, kIgnored, "each request can carry a seed"},

    {"--pp-size --pipeline-parallel-size -pp", kValue, kRefused,
     "ranks divide each layer; use --tp", "1"},
    {"--base-gpu-id", kValue, kRefused, "choose the GPUs with CUDA_VISIBLE_DEVICES", "0"},
    {"--dtype", kValue, kRefused, "weights keep their stored format", "auto bfloat16 bf16"},
    {"--speculative-algorithm --speculative-algo", kValue, kRefused, kOwnDrafter,
     "eagle nextn mtp dspark"},
    {"--speculative-eagle-topk", kValue, kRefused, kOwnDrafter, "1"},
    {"--speculative-draft-model-path --speculative-draft-model", kValue, kRefused, kOwnDrafter},
    {"--disaggregation-mode", kValue, kRefused, "one server does prefill and decode", "null"},
    {"--kv-transfer-config --kv-events-config --hicache-storage-backend", kValue, kRefused,
     "the cache stays inside the server; --hicache-size sets its share of host memory"},
    {"--cpu-offload-gb --n-cpu-moe --kt-*", kValue, kRefused,
     "experts that do not fit go to the host by themselves; see --host-expert-share", "0"},
    {"--cpu-moe", kNothing, kRefused, "use --host-expert-share 1"},
    {"--enable-lora --lora-*", kNothing, kRefused, "adapters are not supported"},
    {"--ssl-*", kNothing, kRefused, "Hadal speaks plain HTTP; put a proxy in front for TLS"},
    {"--tokenizer --tokenizer-path --hf-overrides --json-model-override-args", kValue, kRefused,
     "the model's folder is read as it is"},
    {"--enable-deterministic-inference", kNothing, kRefused,
     "use --max-running-requests 1 --disable-radix-cache --speculative-num-steps 0"},
};

bool IsListed(std::string_view list, std::string_view word) {
  while (!list.empty()) {
    const std::string_view item = list.substr(0, list.find(' '));
    if (item.ends_with('*') && word.starts_with(item.substr(0, item.size() - 1))) return true;
    if (item == word) return true;
    list.remove_prefix(std::min(item.size() + 1, list.size()));
  }
  return false;
}

// vLLM puts the drafter's settings in a JSON object.
void TranslateSpeculativeConfig(const std::string& text, std::vector<std::string>& arguments) {
  const Json config = {{"--speculative-config", ParseClientJson(text, "--speculative-config")}};
  const Field fields = Field(config)["--speculative-config"];
  const std::string method = fields["method"].Keyword();
  if (fields["model"]) fields["model"].Unsupported(kOwnDrafter);
  if (!method.empty() && !IsListed("mtp deepseek_mtp dspark", method)) {
    fields["method"].Unsupported(kOwnDrafter);
  }
  if (const std::optional<int> steps = fields["num_speculative_tokens"].Int(0)) {
    arguments.insert(arguments.end(), {"--speculative-num-steps", std::to_string(*steps)});
  }
}

class Translator {
 public:
  explicit Translator(const std::vector<std::string>& arguments) : input_(arguments) {}

  TranslatedLine Run() {
    while (next_ < input_.size()) Translate(input_[next_++]);
    for (const auto& [reason, names] : ignored_) {
      line_.notes.push_back(fmt::format("ignoring{}: {}", names, reason));
    }
    return line_;
  }

 private:
  void Translate(const std::string& argument) {
    if (!argument.starts_with('-')) return line_.arguments.push_back(argument);
    const size_t equals = std::min(argument.find('='), argument.size());
    std::string name = argument.substr(0, equals);
    std::ranges::replace(name, '_', '-');  // vLLM takes either.
    const std::string attached = argument.substr(equals);

    if (name == "--speculative-config") {
      return TranslateSpeculativeConfig(TakeValue(name, attached), line_.arguments);
    }
    const auto* flags = std::ranges::find_if(
        kForeignFlags, [&](const ForeignFlags& entry) { return IsListed(entry.names, name); });
    if (flags == std::end(kForeignFlags)) return line_.arguments.push_back(name + attached);
    if (flags->treatment == kAlias) {
      return line_.arguments.push_back(std::string(flags->text) + attached);
    }
    const std::string value = flags->takes == kNothing ? "" : TakeValue(name, attached);
    while (flags->takes == kValues && HasValue()) ++next_;
    if (flags->treatment == kRefused && !IsListed(flags->harmless, AsciiLower(value))) {
      Fail(ErrorCode::kUnsupported, "{}{}{} is not supported: {}", name, value.empty() ? "" : " ",
           value, flags->text);
    }
    ignored_[flags->text] += " " + name;
  }

  bool HasValue() const { return next_ < input_.size() && !input_[next_].starts_with('-'); }

  std::string TakeValue(const std::string& name, const std::string& attached) {
    if (!attached.empty()) return attached.substr(1);
    if (next_ == input_.size() || input_[next_].starts_with("--")) {
      Fail(ErrorCode::kInvalidArgument, "{} needs a value", name);
    }
    return input_[next_++];
  }

  const std::vector<std::string>& input_;
  size_t next_ = 0;
  TranslatedLine line_;
  std::map<std::string_view, std::string> ignored_;  // Names, by reason.
};

}  // namespace

TranslatedLine TranslateForeignFlags(const std::vector<std::string>& arguments) {
  return Translator(arguments).Run();
}

}  // namespace hadal
