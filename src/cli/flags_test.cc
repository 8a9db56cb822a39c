#include <gtest/gtest.h>

#include "base/testing/errors.h"
#include "cli/testing/parse.h"

namespace hadal {
namespace {

TEST(FlagsTest, TakesAnSglangLaunchLine) {
  const Command command = ParseWords(
      "serve --model-path deepseek-ai/DeepSeek-V3 --tp 1 --trust-remote-code --host 0.0.0.0 "
      "--port=8000 --attention-backend fa3 --cuda-graph-bs 1 2 4 --mem-fraction-static 0.9 "
      "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1 "
      "--chunked-prefill-size -1 --kv-cache-dtype fp8_e4m3 --disable-radix-cache");
  const EngineOptions& engine = command.model.engine;
  EXPECT_EQ(command.source.name, "deepseek-ai/DeepSeek-V3");
  EXPECT_EQ(command.serve.port, 8000);
  EXPECT_EQ(engine.mem_fraction_static, 0.9);
  EXPECT_EQ(engine.speculative_num_steps, 3);
  EXPECT_FALSE(engine.chunked_prefill_size);
  EXPECT_EQ(engine.kv_cache_dtype, KvCacheDtype::kFp8E4m3);
  EXPECT_FALSE(engine.radix_cache);
  EXPECT_EQ(command.notes.size(), 3);
}

TEST(FlagsTest, TakesAVllmLaunchLine) {
  const Command command = ParseWords(
      "serve my_model --tensor-parallel-size 1 --max_model_len=32K --max-num-seqs 8 "
      "--enforce-eager --tool-call-parser deepseek_v4 --enable-auto-tool-choice "
      "--kv-cache-dtype FP8 --block-size 256 "
      R"(--speculative-config {"method":"mtp","num_speculative_tokens":2} )"
      R"(--default-chat-template-kwargs {"thinking":false})");
  const EngineOptions& engine = command.model.engine;
  EXPECT_EQ(command.source.name, "my_model");
  EXPECT_EQ(engine.context_length, 32768);
  EXPECT_EQ(engine.max_running_requests, 8);
  EXPECT_EQ(engine.speculative_num_steps, 2);
  EXPECT_FALSE(engine.cuda_graph);
  EXPECT_EQ(command.model.default_thinking.enabled, false);
}

TEST(FlagsTest, CountsGpusAsTheServerWhoseLineItIs) {
  const auto sizes = [](const std::string& flags) {
    const ParallelOptions parallel = ParseWords("serve m " + flags).model.engine.parallel;
    return std::vector{parallel.tp_size, parallel.dp_size, parallel.ep_size};
  };
  EXPECT_EQ(sizes("--tp-size 8"), (std::vector{8, 1, 1}));
  EXPECT_EQ(sizes("--tp 8 --dp 4 --ep 2 --enable-dp-attention"), (std::vector{8, 4, 2}));
  EXPECT_EQ(sizes("-tp 2 --data-parallel-size 4 --enable-expert-parallel"), (std::vector{8, 4, 8}));
}

TEST(FlagsTest, SeveralRanksShortenTheWatchdogUnlessItIsSet) {
  const auto seconds = [](const std::string& flags) {
    return ParseWords("serve m " + flags).serve.server.watchdog_timeout.count() / 1000;
  };
  EXPECT_EQ(seconds("--tp 1"), 300);
  EXPECT_EQ(seconds("--tp 2"), 20);
  EXPECT_EQ(seconds("--tp 2 --watchdog-timeout 300"), 300);
}

TEST(FlagsTest, ReadsListsAndLetsALaterValueWin) {
  const Command command =
      ParseWords("bench m --batch-size 1,32 --device cpu --device reference --json");
  EXPECT_EQ(command.subcommand, Subcommand::kBench);
  EXPECT_EQ(command.bench.batch_sizes, (std::vector{1, 32}));
  EXPECT_EQ(command.model.engine.backend.device, Device::kReference);
  EXPECT_TRUE(command.bench.json);
}

TEST(FlagsTest, BenchTakesTheServersFlagsAndRunsCasesInTheOrderGiven) {
  using enum ServedCase;
  const Command command = ParseWords(
      "bench m --mode users,agent --output-len 1385,128 --max-queued-requests 7 --api-key k");
  EXPECT_EQ(command.served_bench.cases, (std::vector{kAtOnce, kLongPrompt, kAgent}));
  EXPECT_EQ(command.served_bench.output_lengths, (std::vector{1385, 128}));
  EXPECT_EQ(command.model.engine.max_queued_requests, 7);
  EXPECT_EQ(command.remote.api_key, "k");
}

TEST(FlagsTest, KernelsAreMeasuredWithoutAModel) {
  const Command command = ParseWords("bench kernels --device cpu --filter gemm");
  EXPECT_EQ(command.subcommand, Subcommand::kKernelBench);
  EXPECT_EQ(command.kernel_bench.backend.device, Device::kCpu);
}

TEST(FlagsTest, SuggestsTheNearestNameAndShowsNoValue) {
  const std::pair<std::string, std::string> cases[] = {
      {"serve m --prot 31101", "--prot is not a flag of hadal serve; did you mean --port?"},
      {"serve m -port 1", "-port is not a flag of hadal serve; did you mean --port?"},
      {"serve m --apikey=secret", "--apikey is not a flag of hadal serve; did you mean --api-key?"},
      {"chat m --max-modle-len 9",
       "--max-modle-len is not a flag of hadal chat; did you mean --max-model-len?"},
      {"serve m --context 9",
       "--context is not a flag of hadal serve; did you mean --context-length?"},
      {"selftest --zebra", "--zebra is not a flag of hadal selftest; see hadal selftest --help"},
      {"serve m --hf-token secret",
       "--hf-token is not supported: set HF_TOKEN, which the process list does not show"},
      {"serve --api-key first secret",
       "no model is given; name a folder, a GGUF file or a Hugging Face Hub id"},
      {"sevre m", "sevre is not a command; did you mean serve?"}};
  for (const auto& [line, message] : cases) {
    try {
      ParseWords(line);
      ADD_FAILURE() << line;
    } catch (const Error& error) {
      EXPECT_EQ(error.what(), message);
    }
  }
}

TEST(FlagsTest, FilesFollowTheModelHoweverThatIsGiven) {
  for (const char* line : {"batch chat in out", "batch in --model chat out"}) {
    const Command command = ParseWords(line);
    EXPECT_EQ(command.subcommand, Subcommand::kBatch);
    EXPECT_EQ(command.source.name + " " + command.files.input + " " + command.files.output,
              "chat in out");
  }
}

TEST(FlagsTest, HelpIsACommand) {
  const auto help = [](const std::vector<std::string>& words) {
    testing::internal::CaptureStdout();
    EXPECT_FALSE(ParseCommandLine(words));
    return testing::internal::GetCapturedStdout();
  };
  EXPECT_EQ(help({"help"}), help({"--help"}));
  EXPECT_EQ(help({"help", "bench", "kernels"}), help({"bench", "kernels", "-h"}));
  EXPECT_NE(help({"help", "serve"}).find("--port"), std::string::npos);
}

TEST(FlagsTest, RefusesByName) {
  const std::pair<std::string, const char*> cases[] = {
      {"serve m --pp-size 2", "--pp-size 2 is not supported"},
      {"serve m --pp-size", "--pp-size needs a value"},
      {"serve m --tp 0", "--tp: expected an integer"},
      {"serve m --tp 1000", "at most 256 ranks"},
      {"serve m --dp 2", "behind a router"},
      {"serve m --tp 4 --dp 3 --enable-dp-attention", "--dp 3 must divide --tp 4"},
      {"serve m --ep 8", "--ep 8 must divide --tp 1"},
      {"serve m --tp 2 --nnodes 2", "needs --dist-init-addr"},
      {"serve m --tp 2 --nnodes 2 --dist-init-addr host", "--dist-init-addr: expected HOST:PORT"},
      {"serve m --tp 2 --node-rank 1", "--node-rank 1 must be below --nnodes 1"},
      {"serve m --enable-lora", "--enable-lora is not supported"},
      {"serve m --kt-method=AMXINT4", "--kt-method AMXINT4 is not supported"},
      {"serve m --speculative-algorithm NGRAM", "NGRAM is not supported"},
      {R"(serve m --speculative-config {"method":"ngram"})", "--speculative-config.method"},
      {"serve m --kv-cache-dtype fp8_e5m2", "--kv-cache-dtype: expected auto|bf16|fp8_e4m3"},
      {"serve m --port 70000", "--port: expected an integer from 0 to 65535"},
      {"serve m --context-length 0", "--context-length"},
      {"serve m --max-running-requests 1.5", "--max-running-requests"},
      {"serve m --mem-fraction-static nan", "--mem-fraction-static"},
      {"serve m --chat-format klingon", "--chat-format"},
      {"serve m --no-such-flag", "--no-such-flag"},
      {"serve m --model-path other", "--model-path"},
      {"bench m --batch-size 1,,2", "--batch-size"},
      {"serve", "no model"},
      {"batch m in.jsonl", "OUT is required"},
      {"serve http://127.0.0.1:1", "and no URL"},
      {"chat http://127.0.0.1:1 --chat-format v4", "--chat-format cannot change a running server"},
      {"launch m", "launch"}};
  for (const auto& entry : cases) {
    EXPECT_TRUE(FailsWith(entry.second, [&] { ParseWords(entry.first); })) << entry.first;
  }
  EXPECT_TRUE(FailsWith("is empty", [] { ParseCommandLine({"serve", "m", "--api-key", ""}); }));
}

}  // namespace
}  // namespace hadal
