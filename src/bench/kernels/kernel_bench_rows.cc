// The peers' times are medians per call inside a CUDA graph, with random data and a cold L2.
#include "bench/kernels/kernel_bench_rows.h"

#include <array>

namespace hadal {
namespace {

constexpr WeightFormat kFp8 = WeightFormat::kFp8Block;
constexpr WeightFormat kMxfp4 = WeightFormat::kMxfp4;

constexpr std::array kGemmRows = {1, 16, 128, 4096};

struct GemmShape {
  int n;
  int k;
  std::array<double, kGemmRows.size()> peer_us;
};

constexpr std::array<GemmShape, 6> kGemmShapes = {{
    {2112, 7168, {12.9, 11.1, 10.8, 94.0}},
    {24576, 1536, {19.0, 19.3, 20.1, 240.0}},
    {32768, 512, {9.2, 9.5, 11.0, 135.6}},
    {7168, 16384, {46.9, 47.5, 48.9, 656.1}},
    {4096, 7168, {16.6, 14.8, 14.7, 167.9}},
    {7168, 2048, {9.1, 8.8, 9.5, 92.9}},
}};

KernelFamily GemmFamily(std::string_view name, int column) {
  KernelFamily family = {name, OpStage::kProduct,
                         "DeepGEMM. The op also converts the input to FP8, from 5 tokens on."};
  for (const GemmShape& shape : kGemmShapes) {
    const int m = kGemmRows[column];
    family.rows.push_back({LinearWorkload(kFp8, m, shape.n, shape.k), shape.peer_us[column],
                           VendorGemmWorkload(RoundUp(m, 4), shape.n, shape.k)});
  }
  return family;
}

// Each row is named for its format.
KernelFamily BlockFamily(std::string_view name, OpStage stage, int tokens) {
  using enum WeightFormat;
  const bool experts = stage == OpStage::kExperts;
  KernelFamily family = {name, stage, "V4-Flash's shapes. Bytes are counted as a file has them."};
  for (const WeightFormat format : experts ? std::vector{kIq2Xxs, kIq2Xs, kIq3Xxs, kQ2K, kIq1S,
                                                         kIq1M, kIq2S, kIq3S, kQ3K, kQ4K, kNvfp4}
                                           : std::vector{kQ8Zero, kQ6K, kQ5K, kFp8SmallBlock}) {
    Workload workload = experts ? ExpertsWorkload({format, 4096, 6, tokens == 1 ? 6 : 256, tokens})
                                : LinearWorkload(format, tokens, 4096, 8192);
    workload.shape = TraitsOf(format).name;
    family.rows.push_back({std::move(workload)});
  }
  return family;
}

constexpr std::string_view kExpertsNote =
    "DeepGEMM's two grouped GEMMs added up; ours include SwiGLU. The op also routes, gathers, "
    "converts and sums.";
constexpr std::string_view kMlaNote =
    "FlashMLA; ours also rotates the queries. The op also multiplies by both halves of kv_b_proj.";
constexpr std::string_view kWindowNote =
    "FlashMLA; ours also normalises and rotates the queries and rotates the output back. For a "
    "prompt the op also unpacks the cache.";

}  // namespace

std::vector<KernelFamily> KernelFamilies() {
  return {
      GemmFamily("gemm-1", 0),
      GemmFamily("gemm-16", 1),
      GemmFamily("gemm-128", 2),
      GemmFamily("gemm-4096", 3),
      {"experts-contiguous",
       OpStage::kExperts,
       kExpertsNote,
       {
           {ExpertsWorkload({kFp8, 7168, 4, 4, 8192}), 1362.5 + 723.3},
           {ExpertsWorkload({kFp8, 7168, 8, 32, 512}), 397.5 + 206.3},
       }},
      {"experts-masked",
       OpStage::kExperts,
       kExpertsNote,
       {
           {ExpertsWorkload({kFp8, 7168, 8, 8, 1}), 87.9 + 49.3},
           {ExpertsWorkload({kFp8, 7168, 8, 32, 16}), 332.5 + 179.9},
           {ExpertsWorkload({kFp8, 7168, 8, 16, 64}), 169.5 + 92.9},
           {ExpertsWorkload({kFp8, 7168, 4, 4, 256}), 66.3 + 37.9},
           {ExpertsWorkload({kFp8, 4096, 6, 6, 1}), 44.5 + 25.0},
           {ExpertsWorkload({kFp8, 4096, 8, 32, 16}), 196.3 + 103.5},
       }},
      {"experts-mxfp4",
       OpStage::kExperts,
       "V4-Flash, with about as many experts as uniform routing reaches of 256.",
       {
           {ExpertsWorkload({kMxfp4, 4096, 6, 6, 1})},
           {ExpertsWorkload({kMxfp4, 4096, 6, 23, 4})},
           {ExpertsWorkload({kMxfp4, 4096, 6, 81, 16})},
           {ExpertsWorkload({kMxfp4, 4096, 6, 200, 64})},
           {ExpertsWorkload({kMxfp4, 4096, 6, 256, 1024})},
           {ExpertsWorkload({kMxfp4, 4096, 6, 256, 4096})},
       }},
      BlockFamily("blocks-dense-1", OpStage::kProduct, 1),
      BlockFamily("blocks-dense-4096", OpStage::kProduct, 4096),
      BlockFamily("blocks-experts-1", OpStage::kExperts, 1),
      BlockFamily("blocks-experts-1024", OpStage::kExperts, 1024),
      BlockFamily("blocks-experts-4096", OpStage::kExperts, 4096),
      {"mla-single",
       OpStage::kAttention,
       kMlaNote,
       {
           {MlaWorkload(128, {1, 1, 1024}), 14.0},
           {MlaWorkload(128, {1, 1, 4096}), 20.2},
           {MlaWorkload(128, {1, 1, 32768}), 42.4},
           {MlaWorkload(16, {1, 1, 1024}), 11.3},
           {MlaWorkload(16, {1, 1, 4096}), 23.1},
           {MlaWorkload(16, {1, 1, 32768}), 48.9},
       }},
      {"mla-batch",
       OpStage::kAttention,
       kMlaNote,
       {
           {MlaWorkload(128, {16, 1, 4096}), 48.3},
           {MlaWorkload(128, {16, 1, 32768}), 249.7},
           {MlaWorkload(128, {128, 1, 1024}), 77.2},
           {MlaWorkload(128, {128, 1, 4096}), 248.9},
           {MlaWorkload(128, {128, 1, 16384}), 973.9},
           {MlaWorkload(128, {128, 2, 4096}), 440.5},
           {MlaWorkload(128, {128, 2, 16384}), 1628.5},
           {MlaWorkload(16, {16, 1, 4096}), 39.9},
           {MlaWorkload(16, {16, 1, 32768}), 221.3},
           {MlaWorkload(16, {128, 1, 1024}), 63.7},
           {MlaWorkload(16, {128, 1, 4096}), 217.5},
           {MlaWorkload(16, {128, 1, 16384}), 824.3},
           {MlaWorkload(16, {128, 2, 4096}), 219.0},
           {MlaWorkload(16, {128, 2, 16384}), 855.2},
       }},
      {"mla-prefill",
       std::nullopt,
       "Causal. Expanding the keys and values takes time, but earns no FLOPs.",
       {
           {MlaWorkload(128, {1, 8192, 8192})},
           {MlaWorkload(16, {1, 8192, 8192})},
       }},
      {"sparse-single",
       OpStage::kAttention,
       kMlaNote,
       {
           {MlaWorkload(128, {1, 1, 8192}, 2048), 18.0},
           {MlaWorkload(64, {1, 1, 8192}, 2048), 17.9},
       }},
      {"sparse-batch",
       OpStage::kAttention,
       kMlaNote,
       {
           {MlaWorkload(128, {16, 1, 8192}, 2048), 41.4},
           {MlaWorkload(128, {128, 1, 8192}, 2048), 186.2},
           {MlaWorkload(128, {128, 2, 8192}, 2048), 366.2},
           {MlaWorkload(64, {16, 1, 8192}, 2048), 32.7},
           {MlaWorkload(64, {128, 1, 8192}, 2048), 119.5},
           {MlaWorkload(64, {128, 2, 8192}, 2048), 233.7},
       }},
      {"sparse-prefill",
       OpStage::kAttention,
       kMlaNote,
       {
           {MlaWorkload(128, {1, 4096, 8192}, 2048), 3528.0},
           {MlaWorkload(128, {1, 4096, 65536}, 2048), 4104.3},
       }},
      {"v4-single",
       OpStage::kAttention,
       kWindowNote,
       {
           {WindowWorkload(128, {1, 1, 16384}, 1024), 14.2},
           {WindowWorkload(64, {1, 1, 16384}, 512), 12.8},
       }},
      {"v4-batch",
       OpStage::kAttention,
       kWindowNote,
       {
           {WindowWorkload(128, {16, 1, 16384}, 1024), 28.1},
           {WindowWorkload(128, {128, 1, 16384}, 1024), 106.7},
           {WindowWorkload(128, {128, 2, 16384}, 1024), 206.7},
           {WindowWorkload(64, {16, 1, 16384}, 512), 18.5},
           {WindowWorkload(64, {128, 1, 16384}, 512), 49.1},
           {WindowWorkload(64, {128, 2, 16384}, 512), 93.0},
       }},
      {"v4-prefill",
       OpStage::kAttention,
       kWindowNote,
       {
           {WindowWorkload(64, {1, 4096, 24576}, 512), 626.9},
           {WindowWorkload(128, {1, 4096, 57344}, 1024), 2032.0},
       }},
      {"index-scores",
       OpStage::kScores,
       "DeepGEMM. The op also rotates and rounds the queries, and selects the top k.",
       {
           {IndexerWorkload(1, {1, 4096, 8192}, 2048), 371.1},
           {IndexerWorkload(1, {1, 4096, 65536}, 2048), 3739.9},
           {IndexerWorkload(1, {1, 1, 32768}, 2048), 4.5},
           {IndexerWorkload(1, {64, 1, 32768}, 2048), 105.1},
       }},
      {"index-top-k",
       OpStage::kTopK,
       "V4, with one key for every four tokens. The op also scores them.",
       {
           {IndexerWorkload(4, {1, 1, 1024}, 512)},
           {IndexerWorkload(4, {1, 1, 8192}, 512)},
           {IndexerWorkload(4, {1, 1, 131072}, 512)},
           {IndexerWorkload(4, {1, 1, 1048576}, 512)},
           {IndexerWorkload(4, {1, 4096, 131072}, 512)},
       }},
      {"compress",
       std::nullopt,
       "V4's compressor. A context that is a multiple of the ratio completes an entry.",
       {
           {CompressWorkload(4, {1, 1, 1023})},
           {CompressWorkload(4, {1, 1, 1024})},
           {CompressWorkload(128, {1, 1, 1024})},
           {CompressWorkload(4, {1, 4096, 4096})},
           {CompressWorkload(128, {1, 4096, 4096})},
       }},
      {"mhc",
       std::nullopt,
       "DeepGEMM, which only projects. Ours also runs Sinkhorn, and collapses and normalises the "
       "streams.",
       {
           {HyperConnectWorkload(HyperStage::kPre, 1), 3.8},
           {HyperConnectWorkload(HyperStage::kPre, 4096), 50.1},
           {HyperConnectWorkload(HyperStage::kPostAndPre, 1)},
           {HyperConnectWorkload(HyperStage::kPostAndPre, 32)},
           {HyperConnectWorkload(HyperStage::kPostAndPre, 256)},
           {HyperConnectWorkload(HyperStage::kPostAndPre, 1024)},
           {HyperConnectWorkload(HyperStage::kPostAndPre, 4096)},
       }},
      {"sample",
       std::nullopt,
       "129,280 nearly equal logits, the worst case for top_p.",
       {
           {SampleWorkload(1, {})},
           {SampleWorkload(1, {.temperature = 1})},
           {SampleWorkload(1, {.temperature = 1, .top_p = 0.95F})},
           {SampleWorkload(128, {})},
           {SampleWorkload(128, {.temperature = 1, .top_p = 0.95F})},
       }},
  };
}

}  // namespace hadal
