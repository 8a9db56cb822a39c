#include "cli/foreign_flags.h"

#include <algorithm>

namespace hadal {
namespace {

using enum Takes;
using enum Treatment;

constexpr std::string_view kFromCheckpoint = "Hadal works this out from the checkpoint";
constexpr std::string_view kFromMachine = "Hadal chooses its kernels and memory layout itself";
constexpr std::string_view kOwnPlacement =
    "experts that do not fit the GPU go to the host by themselves; see --host-expert-share";
constexpr std::string_view kOwnSchedule =
    "Hadal has one scheduler, which serves a lower priority value first";
constexpr std::string_view kAlwaysOn = "Hadal does this by default";
constexpr std::string_view kNoPython = "Hadal runs no Python";
constexpr std::string_view kOwnExchange = "Hadal chooses how its ranks exchange data";
constexpr std::string_view kOwnLog = "Hadal logs to standard error, in one form";
constexpr std::string_view kOwnServer = "Hadal's server has no such setting";
constexpr std::string_view kOwnDepth = "--speculative-num-steps sets the depth of drafts";
constexpr std::string_view kOwnDrafter = "Hadal drafts one chain, with the checkpoint's own head";
constexpr std::string_view kFolderAsItIs = "the model's folder is read as it is";
constexpr std::string_view kNoSampler = "Hadal has no such sampler";
constexpr std::string_view kNoTruncation = "a prompt that is too long is refused, and never cut";
constexpr std::string_view kChooseGpus = "choose the GPUs with CUDA_VISIBLE_DEVICES and --tp";
constexpr std::string_view kOnlyGeneration = "Hadal only generates text";

constexpr ForeignFlags kForeignFlags[] = {
    {"--model -m --hf-repo -hf -hfr", kValue, kAlias, "--model-path"},
    {"--alias -a", kValue, kAlias, "--served-model-name"},
    {"--fastapi-root-path --api-prefix", kValue, kAlias, "--root-path"},
    {"--cors-origins", kValue, kAlias, "--allowed-origins"},
    {"--enable-log-requests", kNothing, kAlias, "--log-requests"},
    {"--verbose --log-verbose -v", kNothing, kAlias, "--log-level=debug"},
    {"--tp-size --tensor-parallel-size --tensor-parallel -tp", kValue, kAlias, "--tp"},
    {"--dp-size --data-parallel-size -dp", kValue, kAlias, "--dp"},
    {"--ep-size --expert-parallel-size", kValue, kAlias, "--ep"},
    {"-ep", kNothing, kAlias, "--enable-expert-parallel"},
    {"--nccl-init-addr --nccl-init", kValue, kAlias, "--dist-init-addr"},
    {"--max-model-len --context-len", kValue, kAlias, "--context-length"},
    {"--ctx-size -c", kValue, kAlias, "--context-length", "0"},
    {"--gpu-memory-utilization --mem-fraction --mem-frac", kValue, kAlias, "--mem-fraction-static"},
    {"--max-num-seqs --parallel -np", kValue, kAlias, "--max-running-requests"},
    {"--max-num-batched-tokens --ubatch-size -ub", kValue, kAlias, "--chunked-prefill-size"},
    {"--max-cudagraph-capture-size --cuda-graph-max-bs-decode", kValue, kAlias,
     "--cuda-graph-max-bs"},
    {"--no-enable-prefix-caching --no-cache-prompt --disable-radix", kNothing, kAlias,
     "--disable-radix-cache"},
    {"--kv-offloading-size", kValue, kAlias, "--hicache-size"},
    {"--enforce-eager", kNothing, kAlias, "--disable-cuda-graph"},
    {"-t --kt-cpuinfer", kValue, kAlias, "--threads"},
    {"--speculative-dspark-block-size --spec-tokens --spec-draft-n-max --draft-max --draft", kValue,
     kAlias, "--speculative-num-steps"},
    {"-sc", kValue, kAlias, "--speculative-config"},
    {"--chat-template-file", kValue, kAlias, "--chat-template"},
    {"--chat-template-kwargs", kValue, kAlias, "--default-chat-template-kwargs"},
    {"--system-prompt -sys", kValue, kAlias, "--system"},
    {"--temp", kValue, kAlias, "--temperature"},
    {"--n-predict --predict -n", kValue, kAlias, "--max-tokens", "-1 -2"},
    {"--temperature", kValue, kAlias, "--override-generation-config.temperature"},
    {"--max-tokens", kValue, kAlias, "--override-generation-config.max_new_tokens"},
    {"--top-p", kValue, kAlias, "--override-generation-config.top_p"},
    {"--top-k", kValue, kAlias, "--override-generation-config.top_k"},
    {"--min-p", kValue, kAlias, "--override-generation-config.min_p"},
    {"--repeat-penalty", kValue, kAlias, "--override-generation-config.repetition_penalty"},
    {"--presence-penalty", kValue, kAlias, "--override-generation-config.presence_penalty"},
    {"--frequency-penalty", kValue, kAlias, "--override-generation-config.frequency_penalty"},

    {"--speculative-config", kValue, kRead, kOwnDrafter},
    {"--reasoning-config", kValue, kRead, kFromCheckpoint},
    {"--master-addr --master-port", kValue, kRead},
    {"--cache-ram -cram", kValue, kRead, kFromMachine, "-1"},

    {"--pp-size --pipeline-parallel-size -pp --prefill-context-parallel-size -pcp", kValue,
     kRefused, "ranks divide each layer; use --tp", "1"},
    {"--data-parallel-size-local --data-parallel-start-rank --data-parallel-rank "
     "--data-parallel-address --data-parallel-rpc-port --data-parallel-hybrid-lb "
     "--data-parallel-external-lb --rpc",
     kAnything, kRefused, "machines join with --nnodes, --node-rank and --dist-init-addr"},
    {"--base-gpu-id --main-gpu -mg", kValue, kRefused, kChooseGpus, "0"},
    {"--gpu-id-step --tensor-split -ts", kValue, kRefused, kChooseGpus, "1"},
    {"-dev", kValue, kRefused, kChooseGpus, "cuda0 none:--device=cpu"},
    {"--dtype", kValue, kRefused, "weights keep their stored format", "auto bfloat16 bf16"},
    {"--kt-method", kValue, kRefused, "weights keep their stored format",
     "mxfp4 fp8 fp8_perchannel bf16"},
    {"--cache-type-k -ctk --cache-type-v -ctv", kValue, kRefused, "the cache is in BF16 or FP8",
     "f16:--kv-cache-dtype=bf16 bf16:--kv-cache-dtype=bf16 q8_0:--kv-cache-dtype=fp8_e4m3"},
    {"--speculative-algorithm --speculative-algo --spec-method --spec-type", kValue, kRefused,
     kOwnDrafter,
     "eagle nextn mtp deepseek_mtp dspark draft-mtp draft-dspark none:--speculative-num-steps=0"},
    {"--speculative-eagle-topk", kValue, kRefused, kOwnDrafter, "1"},
    {"--speculative-accept-threshold-single --speculative-accept-threshold-acc", kValue, kRefused,
     "drafts never change what is sampled", "1"},
    {"--speculative-draft-model-path --speculative-draft-model --speculative-draft "
     "--spec-model --model-draft -md",
     kValue, kRefused, kOwnDrafter, kServedModelValue},
    {"--disaggregation-transfer-backend", kValue, kRefused, "pages move over UCX",
     "ucx nixl mooncake"},
    {"--kv-transfer-config --kv-events-config --hicache-storage-backend --enable-lmcache "
     "--slot-save-path",
     kAnything, kRefused,
     "use --hicache-size for host memory, --disk-cache for a folder, or --disaggregation-mode"},
    {"--enable-lora --lora* --control-vector*", kNothing, kRefused, "adapters are not supported"},
    {"--ssl-*", kNothing, kRefused, "Hadal speaks plain HTTP; put a proxy in front for TLS"},
    {"--hf-token -hft", kNothing, kRefused, "set HF_TOKEN, which the process list does not show"},
    {"--hf-file -hff --model-url -mu", kNothing, kRefused,
     "MODEL is a folder, a GGUF file or a Hub id, which may name a file as OWNER/NAME:FILE"},
    {"--tokenizer --tokenizer-path --hf-config-path --kt-weight-path", kValue, kRefused,
     kFolderAsItIs, kServedModelValue},
    {"--hf-overrides --json-model-override-args --override-kv --tokenizer-revision --rope-* "
     "--yarn-* --model-impl",
     kValue, kRefused, kFolderAsItIs, "{} auto"},
    {"--skip-tokenizer-init --disable-sliding-window", kNothing, kRefused, kFolderAsItIs},
    {"--enable-deterministic-inference", kNothing, kRefused,
     "use --max-running-requests 1 --disable-radix-cache --speculative-num-steps 0"},
    {"--allow-auto-truncate --context-shift", kNothing, kRefused, kNoTruncation},
    {"--sampling-defaults", kValue, kRefused, "the defaults are the checkpoint's, or OpenAI's",
     "model:--generation-config=auto openai:--generation-config=vllm"},
    {"--mirostat --dry-multiplier --xtc-probability --dynatemp-range", kValue, kRefused, kNoSampler,
     "0"},
    {"--typical --typical-p", kValue, kRefused, kNoSampler, "1"},
    {"--top-nsigma --top-n-sigma --repeat-last-n --samplers --sampler-seq --logits-processors",
     kValue, kRefused, kNoSampler, "-1"},
    {"--enable-custom-logit-processor", kNothing, kRefused, kNoSampler},
    {"--logprobs-mode", kValue, kRefused, "log-probabilities are the model's own", "raw_logprobs"},
    {"--grammar --grammar-file --json-schema --json-schema-file --logit-bias --ignore-eos "
     "--reverse-prompt --special",
     kNothing, kRefused, "each request sets this for itself"},
    {"--reasoning -rea", kValue, kRefused, "thinking is on, off or auto",
     "auto on:--default-chat-template-kwargs.thinking=true "
     "off:--default-chat-template-kwargs.thinking=false"},
    {"--reasoning-budget", kValue, kRefused, "each request sets its own budget",
     "-1 0:--default-chat-template-kwargs.thinking=false"},
    {"--reasoning-format", kValue, kRefused, "reasoning is always parsed", "auto deepseek"},
    {"--embedding --embeddings --is-embedding --rerank --reranking --enable-multimodal", kNothing,
     kRefused, kOnlyGeneration},
    {"--mmproj", kNothing, kRefused, "the vision tower is found beside the model"},
    {"--task --runner", kValue, kRefused, kOnlyGeneration, "auto generate"},
    {"--middleware --tool-server --tool-parser-plugin --reasoning-parser-plugin", kValue, kRefused,
     kNoPython},

    {"--trust-remote-code --trust-remote --disable-frontend-multiprocessing "
     "--enable-tokenizer-batch-encode",
     kNothing, kIgnored, kNoPython},
    {"--api-server-count --tokenizer-worker-num --code-revision", kValue, kIgnored, kNoPython},
    {"--tool-call-parser --reasoning-parser --tokenizer-mode --quantization -q --config-format "
     "--chat-template-content-format --speculative-draft-model-quantization "
     "--limit-mm-per-prompt",
     kValue, kIgnored, kFromCheckpoint},
    {"--jinja --no-mmproj", kNothing, kIgnored, kFromCheckpoint},
    {"--attention-backend --prefill-attention-backend --decode-attention-backend --nsa-* --dsa-* "
     "--moe-runner-backend --moe-backend --linear-backend --fp8-gemm-backend --fp4-gemm-backend "
     "--flashinfer-mxfp4-moe-precision --sampling-backend --grammar-backend "
     "--guided-decoding-backend --speculative-attention-mode --speculative-moe-runner-backend "
     "--speculative-draft-attention-backend --page-size --block-size --swa-full-tokens-ratio "
     "--swap-space --kv-cache-memory-bytes --kv-cache-memory --kv-offloading-backend "
     "--prefix-cache-retention-interval --prefix-caching-hash-algo --radix-eviction-policy "
     "--hicache-ratio --hicache-io-backend --hicache-mem-layout --hicache-write-policy "
     "--hisparse-config --compilation-config -cc --attention-config --kernel-config "
     "--optimization-level --performance-mode --torch-compile-max-bs --max-seq-len-to-capture "
     "--model-loader-extra-config --safetensors-load-strategy --batch-size -b --threads-batch -tb "
     "--cache-reuse --ctx-checkpoints --defrag-thold -dt --load-mode --numa --prio --poll "
     "--fit-target -fitt --fit-ctx -fitc --split-mode -sm",
     kValue, kIgnored, kFromMachine},
    {"--cuda-graph-bs --cudagraph-capture-sizes --cuda-graph-sizes --numa-node", kValues, kIgnored,
     kFromMachine},
    {"--flash-attn -fa --fit -fit", kAnything, kIgnored, kFromMachine},
    {"--enable-torch-compile --disable-flashinfer-autotune --enable-flashinfer-* "
     "--enable-deepseek-v4-fp4-indexer --enable-hisparse --enable-fp32-lm-head "
     "--disable-piecewise-cuda-graph --enable-piecewise-cuda-graph --disable-prefill-cuda-graph "
     "--disable-cuda-graph-padding --disable-chunked-prefix-cache --enforce-shared-experts-fusion "
     "--disable-hybrid-kv-cache-manager --disable-cascade-attn --enable-cumem-allocator "
     "--enable-sleep-mode --enable-memory-saver --numa-bind --skip-server-warmup --warmup "
     "--weight-loader-prefetch-checkpoints --weight-loader-disable-mmap --mlock --mmap --repack "
     "--swa-full --kv-unified -kvu -O0 -O1 -O2 -O3",
     kNothing, kIgnored, kFromMachine},
    {"--n-gpu-layers --gpu-layers -ngl", kValue, kIgnored, kOwnPlacement, "0:--device=cpu"},
    {"--cpu-moe -cmoe --kt-enable-dynamic-expert-update", kNothing, kIgnored, kOwnPlacement},
    {"--cpu-offload-gb --n-cpu-moe -ncmoe --override-tensor -ot --kt-*", kValue, kIgnored,
     kOwnPlacement},
    {"--schedule-policy --scheduling-policy --schedule-conservativeness --max-prefill-tokens "
     "--long-prefill-token-threshold --max-num-partial-prefills --num-continuous-decode-steps "
     "--num-scheduler-steps --scheduler-recv-interval --prefill-schedule-interval "
     "--prefill-decode-interval --prefill-delayer-* --stream-interval",
     kValue, kIgnored, kOwnSchedule},
    {"--enable-priority-scheduling --schedule-low-priority-values-first --enable-prefill-delayer "
     "--disable-overlap-schedule",
     kNothing, kIgnored, kOwnSchedule},
    {"--enable-metrics --metrics --enable-cache-report --enable-prompt-tokens-details "
     "--enable-auto-tool-choice --enable-reasoning --enable-prefix-caching --cache-prompt "
     "--enable-mixed-chunk --enable-chunked-prefill --enable-hierarchical-cache --async-scheduling "
     "--sleep-on-idle --cont-batching -cb --webui --conversation -cnv --color",
     kNothing, kIgnored, kAlwaysOn},
    {"--enable-dp-lm-head --disable-custom-all-reduce --enable-p2p-check --enable-symm-mem "
     "--enable-nccl-nvls --enable-eplb --enable-ep-weight-filter --enable-dbo --enable-deepep-moe "
     "--enable-two-batch-overlap --enable-single-batch-overlap --enable-aiter-allreduce-fusion "
     "--enable-nsa-prefill-context-parallel --enable-dsa-prefill-context-parallel "
     "--enable-dp-attention-local-control-broadcast --headless",
     kNothing, kIgnored, kOwnExchange},
    {"--moe-a2a-backend --speculative-moe-a2a-backend --all2all-backend --deepep-mode "
     "--deepep-config --distributed-executor-backend --data-parallel-backend --moe-dense-tp-size "
     "--load-balance-method --decode-context-parallel-size -dcp --attn-cp-size --eplb-* "
     "--ep-num-redundant-experts --ep-dispatch-algorithm --nccl-port",
     kValue, kIgnored, kOwnExchange},
    {"--disable-log-requests --disable-uvicorn-access-log --show-time-cost --log-timestamps "
     "--log-prefix",
     kNothing, kIgnored, kOwnLog},
    {"--uvicorn-log-level --log-level-http --decode-log-interval --log-requests-level "
     "--max-log-len --verbosity -lv",
     kValue, kIgnored, kOwnLog},
    {"--threads-http --timeout -to --max-logprobs", kValue, kIgnored, kOwnServer},
    {"--slots --enable-request-id-headers --disable-fastapi-docs --incremental-streaming-output",
     kNothing, kIgnored, kOwnServer},
    {"--speculative-num-draft-tokens --spec-draft-n-min --draft-min", kValue, kIgnored, kOwnDepth},
    {"--seed -s --random-seed", kValue, kIgnored, "each request can carry a seed"},
};

}  // namespace

std::span<const ForeignFlags> AllForeignFlags() { return kForeignFlags; }

const ForeignFlags* FindForeignFlags(std::string_view name) {
  for (const ForeignFlags& flags : kForeignFlags) {
    for (const std::string_view listed : WordsOf(flags.names)) {
      const bool is_prefix = listed.ends_with('*');
      if (is_prefix ? name.starts_with(listed.substr(0, listed.size() - 1)) : name == listed) {
        return &flags;
      }
    }
  }
  return nullptr;
}

std::vector<std::string_view> WordsOf(std::string_view list) {
  std::vector<std::string_view> words;
  while (!list.empty()) {
    words.push_back(list.substr(0, list.find(' ')));
    list.remove_prefix(std::min(words.back().size() + 1, list.size()));
  }
  return words;
}

}  // namespace hadal
