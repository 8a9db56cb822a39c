#include "cli/launch_line.h"

#include <gtest/gtest.h>

#include "base/file.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"
#include "cli/testing/parse.h"

namespace hadal {
namespace {

TEST(LaunchLineTest, TakesVllmsLinesForV4) {
  const Command command = ParseWords(
      "serve org/model --trust-remote-code --kv-cache-dtype fp8 --block-size 256 -ep -dp 4 "
      "--attention_config.use_fp4_indexer_cache False --no-enable-flashinfer-autotune -O3 "
      "-cc.mode=3 --load-format instanttensor --prefix-cache-retention-interval auto "
      "--no-disable-hybrid-kv-cache-manager --chat-template x/tool_chat_template_deepseekr1.jinja "
      "--nnodes 2 --master-addr ::1 --served-model-name a b --scheduling-policy priority "
      "--default-chat-template-kwargs.thinking=true "
      "--default-chat-template-kwargs.reasoning_effort max "
      R"(--reasoning-config {"reasoning_parser":"x","reasoning_start_str":""} )"
      R"(--speculative-config {"method":"dspark","model":"org/model","num_speculative_tokens":7,)"
      R"("draft_sample_method":"greedy"})");
  const EngineOptions& engine = command.model.engine;
  EXPECT_EQ(engine.parallel.tp_size, 4);
  EXPECT_EQ(engine.parallel.dist_init_addr, "[::1]:29501");
  EXPECT_EQ(engine.speculative_num_steps, 7);
  EXPECT_EQ(engine.load_format, LoadFormat::kSafetensors);
  EXPECT_EQ(command.model.name, "a");
  EXPECT_TRUE(command.model.chat.chat_template.empty());
  EXPECT_EQ(command.model.default_thinking.enabled, true);
  EXPECT_EQ(command.model.default_thinking.effort, Effort::kMax);
}

TEST(LaunchLineTest, TakesSglangsLinesForV4) {
  const Command command = ParseWords(
      "serve --model-path examples/toy-v4 --speculative-algorithm DSPARK --sleep-on-idle "
      "--speculative-dspark-block-size 4 --speculative-draft-model-path ./examples/toy-v4/ "
      "--fp4-gemm-backend x --schedule-policy lpm --kt-cpuinfer 60 --kt-num-gpu-experts 10 "
      "--speculative-accept-threshold-acc 1.0");
  EXPECT_EQ(command.model.engine.speculative_num_steps, 4);
  EXPECT_EQ(command.model.engine.backend.num_threads, 60);
}

TEST(LaunchLineTest, TakesLlamaCppsFlags) {
  const Command command = ParseWords(
      "serve -m org/model -c 8192 -ngl 99 --jinja -fa on -np 4 -t 8 -b 4096 -ub 1024 -a name "
      "-ot exps=CPU --cpu-moe --no-mmap -ctk q8_0 --reasoning-budget 0 --cache-ram 1000 --offline");
  const EngineOptions& engine = command.model.engine;
  EXPECT_EQ(command.source.name, "org/model");
  EXPECT_EQ(command.model.name, "name");
  EXPECT_EQ(engine.context_length, 8192);
  EXPECT_EQ(engine.max_running_requests, 4);
  EXPECT_EQ(engine.chunked_prefill_size, 1024);
  EXPECT_EQ(engine.kv_cache_dtype, KvCacheDtype::kFp8E4m3);
  EXPECT_NEAR(engine.host_cache_bytes.value_or(0), 1000 << 20, 1);  // It passes through GB.
  EXPECT_EQ(engine.backend.device, Device::kAuto);
  EXPECT_EQ(command.model.default_thinking.enabled, false);

  const Command chat = ParseWords("chat -m m -c 0 -ngl 0 -fa --temp 0.5 -n 7 -sys -be_brief");
  EXPECT_FALSE(chat.model.engine.context_length);
  EXPECT_EQ(chat.model.engine.backend.device, Device::kCpu);
  EXPECT_EQ(chat.terminal.temperature, 0.5F);
  EXPECT_EQ(chat.terminal.max_tokens, 7);
  EXPECT_EQ(chat.terminal.system, "-be_brief");
}

TEST(LaunchLineTest, GathersSamplingFlagsIntoOneObject) {
  const std::vector<std::string> words = {
      "--temp", ".6", "--override-generation-config", R"({"top_k": 1, "top_p": 1})", "--top-p=0.9",
      "-n",     "-1"};
  const FlagVocabulary vocabulary = {.own = {{"--override-generation-config", Takes::kValue}}};
  EXPECT_EQ(TranslateLaunchLine(words, vocabulary).arguments,
            (std::vector<std::string>{"--override-generation-config",
                                      R"({"temperature":0.6,"top_k":1,"top_p":0.9})"}));
}

TEST(LaunchLineTest, ModelMayFollowAFlagWithSeveralValues) {
  for (const char* flags :
       {"--api-key k", "--served-model-name a b", "--cuda-graph-bs 1 2", "-fa"}) {
    EXPECT_EQ(ParseWords(fmt::format("serve {} org/model", flags)).source.name, "org/model");
    EXPECT_EQ(ParseWords(fmt::format("serve {} examples --port 1", flags)).source.name, "examples");
  }
}

TEST(LaunchLineTest, OtherCommandsTakeTheServersLine) {
  const Command command = ParseWords("inspect m --port 8000 --api-key secret --max-model-len 99");
  EXPECT_EQ(command.model.engine.context_length, 99);
  EXPECT_EQ(command.notes,
            std::vector<std::string>{"ignoring --port --api-key: it is for hadal serve"});
}

TEST(LaunchLineTest, RefusesWhatWouldChangeResults) {
  for (const std::string flag :
       {"--allow-auto-truncate", "--mirostat 2", "-ctk q4_0", "--reasoning-budget 100",
        "--speculative-draft-model-path other", "--tokenizer other", "--rope-scaling yarn",
        "--speculative-accept-threshold-acc 0.5", "--hf-overrides.x 1", "--ssl-keyfile=x",
        R"(--speculative-config {"rejection_sample_method":"synthetic"})",
        R"(--speculative-config {"model":"other"})", "--speculative-config.prompt_lookup_max 3",
        R"(--reasoning-config {"reasoning_end_str":"Now."})"}) {
    const std::string name = flag.substr(0, flag.find_first_of(" =."));
    EXPECT_TRUE(FailsWith(name, [&] { ParseWords("serve m " + flag); }, ErrorCode::kUnsupported));
  }
}

TEST(LaunchLineTest, EachForeignNameHasOneRowAndIsInTheManual) {
  const std::string manual = ReadTextFile("docs/migrating.md");
  for (const ForeignFlags& flags : AllForeignFlags()) {
    for (const std::string_view name : WordsOf(flags.names)) {
      EXPECT_EQ(FindForeignFlags(name), &flags) << name;
      EXPECT_NE(manual.find(fmt::format("`{}`", name)), std::string::npos) << name;
    }
  }
}

class ConfigFileTest : public testing::Test {
 protected:
  Command ParseWith(std::string_view yaml, std::string_view flags = "") const {
    WriteFile(path, yaml);
    return ParseWords(fmt::format("serve {} --config {}", flags, path.string()));
  }

  TempFolder folder;
  std::filesystem::path path = folder.path() / "serve.yaml";
};

TEST_F(ConfigFileTest, TakesVllmsFileAsPeopleSaveIt) {
  const Command command = ParseWith(
      "\xef\xbb\xbf---\r\n# A comment\r\nmodel: org/model\r\n\r\nPort: \"8000\"\r\n"
      "max_model_len: 32K\r\nenforce-eager: True\r\nenable-prefix-caching: no\r\n"
      "enable-lora: false\r\ntrust-remote-code: true\r\nrevision: null\r\n"
      "served-model-name: [a, b]\r\nallowed-origins:\r\n- http://a\r\n- http://b\r\n"
      "speculative-config:\r\n  method: mtp\r\n  num_speculative_tokens: 2\r\n"
      "default-chat-template-kwargs: '{\"thinking\": false}'\r\n");
  const EngineOptions& engine = command.model.engine;
  EXPECT_EQ(command.source.name, "org/model");
  EXPECT_EQ(command.source.revision, "");
  EXPECT_EQ(command.serve.port, 8000);
  EXPECT_EQ(command.model.name, "a");
  EXPECT_EQ(engine.context_length, 32768);
  EXPECT_EQ(engine.speculative_num_steps, 2);
  EXPECT_FALSE(engine.cuda_graph);
  EXPECT_FALSE(engine.radix_cache);
  EXPECT_TRUE(command.serve.server.dispatcher.cors.Allows("http://b"));
  EXPECT_EQ(command.model.default_thinking.enabled, false);
  EXPECT_EQ(ParseWith("", "m").source.name, "m");
}

TEST_F(ConfigFileTest, CommandLineWins) {
  const Command command = ParseWith(
      "model: a\nport: 1\ncontext-length: 10\nenforce-eager: true\n"
      "no-enable-prefix-caching: true\n",
      "b --port 2 --max-model-len auto --no-enforce-eager --enable-prefix-caching");
  EXPECT_EQ(command.source.name, "b");
  EXPECT_EQ(command.serve.port, 2);
  EXPECT_FALSE(command.model.engine.context_length);
  EXPECT_TRUE(command.model.engine.cuda_graph);
  EXPECT_TRUE(command.model.engine.radix_cache);
}

TEST_F(ConfigFileTest, FaultsNameTheFile) {
  std::string doubling = "hf-overrides:\n  a0: &a0 [x, x]\n";
  for (int i = 1; i < 30; ++i) doubling += fmt::format("  a{0}: &a{0} [*a{1}, *a{1}]\n", i, i - 1);
  const std::pair<std::string, const char*> cases[] = {
      {"prot: 1", "serve.yaml: --prot is not a flag of hadal serve; did you mean --port?"},
      {"enable-lora: true", "serve.yaml: --enable-lora is not supported"},
      {"enforce-eager: maybe", "serve.yaml: --enforce-eager is a switch"},
      {"api-key:", "serve.yaml: --api-key needs a value"},
      {"config: other.yaml", "serve.yaml: it cannot name another"},
      {"port: 1\nhost: [", "is not valid YAML"},
      {"- port", "serve.yaml: line 1: expected lines such as"},
      {"hf-overrides: &a {b: *a}", "nested too deeply"},
      {"host: " + std::string(5000, '['), "is not valid YAML"},
      {doubling, "too large"}};
  for (const auto& entry : cases) {
    EXPECT_TRUE(FailsWith(entry.second, [&] { ParseWith(entry.first, "m"); }));
  }
}

}  // namespace
}  // namespace hadal
