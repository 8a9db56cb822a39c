#include "bench/kernels/kernel_bench_ops.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "backend/kernel_probe.h"

namespace hadal {
namespace {

constexpr int kExpertWidth = 2048;
constexpr int kWindow = 128;
constexpr int kIndexHeads = 64;
constexpr int kV4FlashHidden = 4096;
constexpr int kVocabulary = 129280;

DType ActivationType(const BenchData& data) { return data.backend().info().activation_dtype; }

double WeightBytes(WeightFormat format, double count) {
  constexpr int kCols = 256;
  const FormatTraits traits = TraitsOf(format);
  const int scales =
      traits.scale_rows == 1 && traits.scale_cols > 0 ? kCols / traits.scale_cols : 0;
  return count / kCols * static_cast<double>(RowBytes(format, kCols) + scales);
}

std::string Describe(const BenchSequences& sequences) {
  return fmt::format("b={} q={} ctx={}", sequences.count, sequences.new_tokens, sequences.length);
}

// The entries that all rows attend to together, and the distinct ones among them.
struct Reach {
  double pairs = 0;
  double entries = 0;
};

Reach ReachOf(const BenchSequences& sequences, int ratio, int top_k) {
  double pairs = 0;
  for (int i = 0; i < sequences.new_tokens; ++i) {
    const int visible = (sequences.length - i) / ratio;
    pairs += top_k > 0 ? std::min(visible, top_k) : visible;
  }
  const int stored = sequences.length / ratio;
  return {sequences.count * pairs, sequences.count * std::min<double>(pairs, stored)};
}

int CompressorWidth(const PagedCache& cache) { return (cache.ratio == 4 ? 2 : 1) * cache.width; }

// Leaves `values` and `gates` to the caller.
CompressArgs NewCompressor(BenchData& data, const PagedCache& cache, int num_sequences) {
  const int width = CompressorWidth(cache);
  return {
      .ape = data.Floats(cache.ratio * width),
      .norm = data.RandomNorm(cache.width),
      .rope = data.rope(),
      .rows = data.NewRing(CacheFormat::kF32, 2 * width, std::max(cache.ratio, 16), num_sequences),
      .cache = cache};
}

PagedCache CompressedCache(BenchData& data, const PagedCache& layout,
                           const BenchSequences& sequences, int filled_tokens) {
  return data.NewCache(
      layout, sequences, filled_tokens, [&](const Batch& batch, const PagedCache& cache) {
        CompressArgs args = NewCompressor(data, cache, 1);
        args.values = data.OverlappingRows(DType::kF32, batch.num_tokens, CompressorWidth(cache));
        args.gates = args.values;
        data.Run([&] { data.backend().Compress(batch, args); });
      });
}

PagedCache IndexKeys(BenchData& data, const PagedCache& layout, const BenchSequences& sequences) {
  // Pages must not repeat within a sequence, or its scores would tie.
  if (layout.ratio > 1) return CompressedCache(data, layout, sequences, sequences.length);
  return data.NewCache(
      layout, sequences, sequences.length, [&](const Batch& batch, const PagedCache& cache) {
        const StoreIndexKeysArgs args = {
            .k = data.OverlappingRows(ActivationType(data), batch.num_tokens, kIndexDim),
            .gain = data.Floats(kIndexDim),
            .bias = data.Floats(kIndexDim),
            .eps = 1e-6F,
            .rope = data.rope(),
            .cache = cache};
        data.Run([&] { data.backend().StoreIndexKeys(batch, args); });
      });
}

MlaAttentionArgs NewMlaArgs(BenchData& data, int heads, int rows, const PagedCache& cache) {
  // V2-Lite, which has 16 heads, is published in BF16.
  const WeightFormat format = heads <= 16 ? WeightFormat::kBf16 : WeightFormat::kFp8Block;
  return {.q = data.Activations(rows, heads * (kNopeDim + kRopeDim)),
          .kv = data.Activations(rows, kLatentEntryDim),
          .kv_norm = data.RandomNorm(kLatentDim),
          .kv_b = {data.Weights({format, heads, 2 * kNopeDim, kLatentDim, MatrixUse::kLatentUp})},
          .rope = data.rope(),
          .scale = 0.072F,
          .cache = cache,
          .out = data.Output(ActivationType(data), rows, heads * kNopeDim)};
}

}  // namespace

Workload LinearWorkload(WeightFormat format, int m, int n, int k) {
  return {
      .shape = fmt::format("M={} N={} K={}", m, n, k),
      .bytes = WeightBytes(format, 1.0 * n * k) + 2.0 * m * (n + k),
      .flops = 2.0 * m * n * k,
      .prepare = [=](BenchData& data) -> OpCall {
        const Tensor x = data.Activations(m, k);
        const Projection projection = {data.Weights({format, 1, n, k}), data.Output(x.dtype, m, n)};
        return {[=, &data] { data.backend().Linear({.x = x, .projections = {&projection, 1}}); },
                projection.out};
      }};
}

Workload VendorGemmWorkload(int m, int n, int k) {
  Workload workload = LinearWorkload(WeightFormat::kFp8Block, m, n, k);
  workload.prepare = [=](BenchData& data) -> OpCall {
    const int blocks = RoundUp(CeilDiv(k, kFp8BlockSize), 4);
    const VendorGemmArgs args = {.x = data.Fp8Values(m, k),
                                 .weight = data.Fp8Values(n, k),
                                 .x_scales = data.Floats(m * blocks),
                                 .weight_scales = data.Floats(CeilDiv(n, kFp8BlockSize) * blocks),
                                 .out = data.Output(DType::kBf16, m, n)};
    return {dynamic_cast<KernelProbe&>(data.backend()).PlanVendorGemm(args), args.out};
  };
  return workload;
}

Workload ExpertsWorkload(const ExpertShape& shape) {
  const int d = shape.hidden_size;
  const double weights_each = 3.0 * d * kExpertWidth;
  const auto prepare = [=](BenchData& data) -> OpCall {
    std::vector<int32_t> tokens(shape.tokens);
    std::iota(tokens.begin(), tokens.end(), 0);
    std::vector<int32_t> choices(shape.tokens * shape.top_k);
    for (size_t i = 0; i < choices.size(); ++i) choices[i] = i % shape.experts;
    const FeedForwardArgs args = {
        .x = data.Activations(shape.tokens, d),
        .router = {.gate = data.Weights({WeightFormat::kBf16, 1, shape.experts, d}),
                   .score = RouterScore::kSqrtSoftplus,
                   .top_k = shape.top_k,
                   .normalize = true,
                   .hash_table = data.Ints(shape.top_k, choices).Row<int32_t>(0)},
        .experts = {data.Weights({shape.format, shape.experts, kExpertWidth, d}),
                    data.Weights({shape.format, shape.experts, kExpertWidth, d}),
                    data.Weights({shape.format, shape.experts, d, kExpertWidth})},
        .tokens = data.Ints(1, tokens).Row<int32_t>(0),
        .out = data.Output(ActivationType(data), shape.tokens, d)};
    return {[=, &data] { data.backend().FeedForward(args); }, args.out};
  };
  return {.shape = fmt::format("d={} experts={} tokens={}x{}", d, shape.experts, shape.tokens,
                               shape.top_k),
          .bytes = WeightBytes(shape.format, shape.experts * weights_each) + 4.0 * shape.tokens * d,
          .flops = 2 * weights_each * shape.tokens * shape.top_k,
          .prepare = prepare};
}

Workload MlaWorkload(int heads, const BenchSequences& sequences, int top_k) {
  const bool decodes = sequences.new_tokens <= kMaxDecodeRows;
  const PagedCache layout = {
      .format = top_k > 0 && decodes ? CacheFormat::kLatentFp8 : CacheFormat::kBf16,
      .width = kLatentEntryDim};
  const auto prepare = [=](BenchData& data) -> OpCall {
    const PagedCache cache =
        data.NewCache(layout, sequences, kPageTokens, [&](const Batch& batch, const PagedCache& c) {
          const MlaAttentionArgs args = NewMlaArgs(data, 4, batch.num_tokens, c);
          data.Run([&] { data.backend().MlaAttention(batch, args); });
        });
    const Batch batch = data.NewBatch(sequences);
    MlaAttentionArgs args = NewMlaArgs(data, heads, batch.num_tokens, cache);
    if (top_k > 0) args.selection = data.RandomSelection(sequences, cache, top_k);
    return {[=, &data] { data.backend().MlaAttention(batch, args); }, args.out};
  };
  const Reach reach = ReachOf(sequences, 1, top_k);
  // Dense prefill is credited with the expanded form's products, and the rest with the absorbed.
  const int products =
      decodes || top_k > 0 ? kLatentEntryDim + kLatentDim : 2 * kNopeDim + kRopeDim;
  return {.shape = fmt::format("h={} {}", heads, Describe(sequences)),
          .bytes = reach.entries * EntryBytes(layout.format, layout.width) +
                   (heads <= 16 ? 2.0 : 1.0) * heads * 2 * kNopeDim * kLatentDim +
                   2.0 * sequences.rows() * heads * (2 * kNopeDim + kRopeDim),
          .flops = 2 * reach.pairs * heads * products,
          .prepare = prepare};
}

Workload WindowWorkload(int heads, const BenchSequences& sequences, int top_k) {
  const PagedCache layout = {.format = CacheFormat::kEntryFp8, .width = kLatentDim, .ratio = 4};
  const auto prepare = [=](BenchData& data) -> OpCall {
    WindowAttentionArgs args = {
        .mode = WindowMode::kStoreOnly,
        .kv = data.OverlappingRows(ActivationType(data), 2 * kWindow, kLatentDim),
        .kv_norm = data.RandomNorm(kLatentDim),
        .rope = data.rope(),
        .sinks = data.Floats(heads),
        .window = kWindow,
        .recent = data.NewRing(layout.format, kLatentDim, kWindow, sequences.count)};
    const Batch history = data.NewBatch({.new_tokens = 2 * kWindow, .length = 2 * kWindow});
    data.Run([&] { data.backend().WindowAttention(history, args); });
    data.CopyToAllSlots(args.recent, sequences.count);

    const Batch batch = data.NewBatch(sequences);
    args.mode = WindowMode::kCausal;
    args.q = data.Activations(batch.num_tokens, heads * kLatentDim);
    args.kv = data.Activations(batch.num_tokens, kLatentDim);
    args.compressed = CompressedCache(data, layout, sequences, 8 * kPageTokens);
    args.selection = data.RandomSelection(sequences, layout, top_k);
    args.out = data.Output(args.q.dtype, batch.num_tokens, args.q.cols);
    return {[=, &data] { data.backend().WindowAttention(batch, args); }, args.out};
  };
  const Reach reach = ReachOf(sequences, layout.ratio, top_k);
  return {.shape = fmt::format("h={} {}", heads, Describe(sequences)),
          .bytes = (reach.entries + sequences.count * kWindow) * EntryBytes(layout.format, 0) +
                   4.0 * sequences.rows() * heads * kLatentDim,
          .flops = 4 * (reach.pairs + sequences.rows() * kWindow) * heads * kLatentDim,
          .prepare = prepare};
}

Workload IndexerWorkload(int ratio, const BenchSequences& sequences, int top_k) {
  const PagedCache layout = {.format = ratio == 1 ? CacheFormat::kIndexFp8 : CacheFormat::kIndexFp4,
                             .width = kIndexDim,
                             .ratio = ratio};
  const auto prepare = [=](BenchData& data) -> OpCall {
    const Batch batch = data.NewBatch(sequences);
    const SelectEntriesArgs args = {
        .q = data.Activations(batch.num_tokens, kIndexHeads * kIndexDim),
        .weights = data.Floats(batch.num_tokens, kIndexHeads),
        .rope = data.rope(),
        .rope_kind = ratio == 1 ? IndexRope::kHalfSplitFirst : IndexRope::kInterleavedLast,
        .keys = IndexKeys(data, layout, sequences),
        .selection = data.Output(DType::kI32, batch.num_tokens, top_k)};
    data.backend().Zero(args.selection.data, sizeof(int32_t) * batch.num_tokens * top_k);
    return {[=, &data] { data.backend().SelectEntries(batch, args); }, args.selection};
  };
  const Reach reach = ReachOf(sequences, ratio, 0);
  return {.shape = fmt::format("{} top={}", Describe(sequences), top_k),
          .bytes = reach.entries * EntryBytes(layout.format, kIndexDim) +
                   sequences.rows() * (2.0 * kIndexHeads * kIndexDim + 4 * top_k),
          .flops = 2 * reach.pairs * kIndexHeads * kIndexDim,
          .prepare = prepare};
}

Workload CompressWorkload(int ratio, const BenchSequences& sequences) {
  const PagedCache layout = {.format = CacheFormat::kEntryFp8, .width = kLatentDim, .ratio = ratio};
  const int width = CompressorWidth(layout);
  const auto prepare = [=](BenchData& data) -> OpCall {
    const Batch batch = data.NewBatch(sequences);
    CompressArgs args =
        NewCompressor(data, CompressedCache(data, layout, sequences, kPageTokens), sequences.count);
    args.values = data.Floats(batch.num_tokens, width);
    args.gates = data.Floats(batch.num_tokens, width);
    return {[=, &data] { data.backend().Compress(batch, args); }};
  };
  const int rows_read = sequences.length % ratio == 0 ? ratio : 1;
  return {.shape = fmt::format("ratio={} {}", ratio, Describe(sequences)),
          .bytes = 8.0 * width * sequences.count * std::max(sequences.new_tokens, rows_read),
          .prepare = prepare};
}

Workload HyperConnectWorkload(HyperStage stage, int tokens) {
  constexpr int kFnRows = kStreams + kHyperMixWidth;
  constexpr int kWidth = kStreams * kV4FlashHidden;
  const bool post = stage == HyperStage::kPostAndPre;
  const auto prepare = [=](BenchData& data) -> OpCall {
    const HyperConnectArgs args = {
        .streams = data.Activations(tokens, kWidth),
        .mix = data.Floats(tokens, kHyperMixWidth),
        .y = post ? data.Activations(tokens, kV4FlashHidden) : Tensor(),
        .fn_rows = kFnRows,
        .fn = data.Floats(kFnRows * kWidth),
        .base = data.Floats(kFnRows),
        .scale = data.Floats(3),
        .hc_eps = 1e-6F,
        .sinkhorn_iters = 20,
        .norm = data.RandomNorm(kV4FlashHidden),
        .out = data.Output(ActivationType(data), tokens, kV4FlashHidden)};
    return {[=, &data] { data.backend().HyperConnect(args); }, args.out};
  };
  return {.shape = fmt::format("{} tokens={}", post ? "post+pre" : "pre", tokens),
          .bytes = 4.0 * kFnRows * kWidth + (post ? 4.0 : 2.0) * tokens * (kWidth + kV4FlashHidden),
          .flops = 2.0 * tokens * kFnRows * kWidth,
          .prepare = prepare};
}

Workload SampleWorkload(int rows, const SlotSampling& settings) {
  const auto prepare = [=](BenchData& data) -> OpCall {
    const Batch batch = data.NewBatch({.count = rows, .length = 1});
    const std::vector<SlotSampling> slots(1 + rows, settings);
    const Tensor uploaded = data.Output(DType::kU8, 1 + rows, sizeof(SlotSampling));
    data.backend().Copy(uploaded.data, slots.data(), uploaded.rows * uploaded.cols);
    const SampleArgs args = {.logits = data.Floats(rows, kVocabulary),
                             .slots = batch.slots,
                             .positions = batch.positions,
                             .settings = uploaded.Row<SlotSampling>(0),
                             .sampled = data.Output(DType::kI32, 1, rows).Row<int32_t>(0)};
    return {[=, &data] { data.backend().Sample(args); }};
  };
  return {.shape = fmt::format("b={} temperature={} top_p={}", rows, settings.temperature,
                               settings.top_p),
          .bytes = 4.0 * rows * kVocabulary,
          .prepare = prepare};
}

}  // namespace hadal
