// Plans and launches the kernel of streaming.cuh.
#include <algorithm>
#include <bit>

#include "backend/gpu/gemm/streaming.cuh"
#include "backend/gpu/gemm/streaming.h"
#include "base/error.h"

namespace hadal::gpu {
namespace {

using namespace streaming;

int StagedStride(int64_t cols) { return F16RowSize(cols) + kStagePadding; }
int StagedBytes(int64_t tokens, int64_t cols) { return tokens * StagedStride(cols) * sizeof(Bf16); }

int BookBytes(std::span<const Gemm> gemms) {
  int entries = 0;
  for (const Gemm& gemm : gemms) entries = std::max(entries, BookRange::Of(gemm.weight).size);
  return entries * sizeof(uint32_t);
}

int RoomForTokens(const Stream& stream, int book_bytes, int64_t cols) {
  const int room =
      static_cast<int>(stream.max_shared_bytes()) - kWarps * kRingBytes - book_bytes - 1024;
  return std::min(kMaxStagedTokens, std::min(kMaxStagedBytes, room) / StagedBytes(1, cols));
}

int StagedTokens(const Stream& stream, int book_bytes, const Gemm& gemm) {
  const int room = RoomForTokens(stream, book_bytes, gemm.weight.cols);
  if (!gemm.routed()) return gemm.x.rows <= room ? gemm.x.rows : 0;
  // With a tile for each row, few experts have a second token.
  return gemm.out.rows <= gemm.routing.count ? std::min(room, 1) : room;
}

int TileTokens(std::span<const Gemm> gemms) {
  int64_t tokens = 0;
  for (const Gemm& gemm : gemms) {
    if (gemm.routed()) return gemm.routing.capacity;
    tokens = std::max(tokens, gemm.x.rows);
  }
  return tokens <= 8 ? 8 : tokens <= 16 ? 16 : 32;
}

int OuterCount(const Gemm& gemm) {
  return gemm.routed() ? gemm.routing.count : gemm.weight.groups * gemm.parts;
}

// More warps to a strip make more, shorter blocks. That pays until the chip is full and a warp's
// share is short enough not to leave a long tail.
Job PlanJob(const Gemm& gemm, int tile_tokens, int strips_per_warp, int num_sms,
            int resident_blocks) {
  constexpr int kShortShareBytes = 25 << 10;
  constexpr int kEnoughWarps = 12;  // For each SM.
  // With this many, the starts of experts' blocks cost more than a long tail.
  constexpr int kPlentyOfWarps = 20;
  constexpr int kLongShareBytes = 96 << 10;
  const PackedMatrix& weight = gemm.weight;
  HADAL_CHECK(std::has_single_bit<unsigned>(gemm.parts));
  HADAL_CHECK(!gemm.gated() || gemm.up.GroupOffset(-1) == weight.GroupOffset(-1));
  const int warp_rows = CeilDiv(weight.strips(), gemm.gated() ? 1 : strips_per_warp);
  const int token_tiles = gemm.routed() ? 1 : CeilDiv(gemm.x.rows, tile_tokens);
  const int outer = OuterCount(gemm);
  const int strip_units = CeilDiv(weight.cols, UnitCols(weight.element));
  const int units = CeilDiv(strip_units, gemm.parts);
  const auto blocks = [&](int count, int splits) {
    return count * token_tiles * CeilDiv(warp_rows, kWarps / splits);
  };
  const auto wants_more = [&](int splits) {
    const int warps_per_sm = blocks(outer + gemm.routing.others, splits) * kWarps / num_sms;
    // Smaller units take as long as MXFP4's, since decoding bounds them.
    const int unit_bytes = std::max(weight.unit_bytes, UnitBytes(Element::kE2m1));
    const int share_bytes = units * strips_per_warp * unit_bytes / splits;
    const bool may_be_long = gemm.routed() && warps_per_sm >= kPlentyOfWarps;
    return warps_per_sm < kEnoughWarps ||
           share_bytes > (may_be_long ? kLongShareBytes : kShortShareBytes);
  };
  int splits = 1;
  while (splits < kWarps && 2 * splits <= units && wants_more(splits)) splits *= 2;
  // A few blocks that find no room at first would take as long again as all the others.
  const int beyond = blocks(outer, splits) - resident_blocks;
  if (!gemm.routed() && splits > 1 && beyond > 0 && beyond <= resident_blocks / 4) splits /= 2;
  return {.gemm = gemm,
          .end_block = blocks(outer, splits),
          .units = strip_units,
          .splits = splits,
          .split_bits = std::countr_zero<unsigned>(splits),
          .step_bits = std::countr_zero<unsigned>(splits * gemm.parts),
          .block_rows = kWarps / splits,
          .row_blocks = Divisor::Of(CeilDiv(warp_rows, kWarps / splits)),
          .token_tiles = Divisor::Of(token_tiles),
          .staged_stride = StagedStride(weight.cols),
          .book = BookRange::Of(weight)};
}

// One kernel's worth of products.
class Launch {
 public:
  Launch(const Stream& stream, std::span<const Gemm> gemms, const InputNorm& input)
      : all_{.input = input,
             .routed = std::ranges::any_of(gemms, &Gemm::routed),
             .book_bytes = BookBytes(gemms)},
        tile_tokens_(TileTokens(gemms)),
        // Two strips halve the input traffic, which matters from two runs of tokens on.
        two_strips_(tile_tokens_ > kTokensPerMma || std::ranges::any_of(gemms, &Gemm::gated)),
        stage_(gemms.back().stage()) {
    HADAL_CHECK(gemms.size() <= kMaxProjections);
    const auto staged_tokens = [&](const Gemm& gemm) {
      return tile_tokens_ == kTokensPerMma ? StagedTokens(stream, all_.book_bytes, gemm) : 0;
    };
    for (const Gemm& gemm : gemms)
      staged_bytes_ = std::max(staged_bytes_, StagedBytes(staged_tokens(gemm), gemm.weight.cols));
    const int strips = two_strips_ ? 2 : 1;
    const int blocks_per_sm =
        std::min<int>(ResidentWarps(tile_tokens_ / kTokensPerMma, strips) / kWarps,
                      stream.max_shared_bytes() / (shared_bytes() + kOtherSharedBytes));
    for (size_t i = 0; i < gemms.size(); ++i) {
      const Gemm& gemm = gemms[i];
      Job& job = all_.jobs[i] =
          PlanJob(gemm, tile_tokens_, strips, stream.num_sms(), blocks_per_sm * stream.num_sms());
      job.end_block = blocks_ += job.end_block;
      job.staged_tokens = staged_tokens(gemm);
      sub_blocks_ |= HasSubBlocks(gemm.weight.element);
      plain_and_alike_ &=
          job.staged_tokens > 0 && !gemm.routed() && gemm.weight.element == gemms[0].weight.element;
      HADAL_CHECK(job.staged_tokens > 0 || input.norm.absent());
    }
  }

  Job& job(size_t index) { return all_.jobs[index]; }

  void Run(Stream& stream) const {
    stream.Launch(
        ChooseKernel(),
        {.grid = dim3(blocks_), .block = kThreads, .shared_bytes = shared_bytes(), .stage = stage_},
        all_);
  }

 private:
  // The kernel's own variables, and the driver's.
  static constexpr size_t kOtherSharedBytes = 2300;

  size_t shared_bytes() const {
    return size_t{kWarps} * kRingBytes + all_.book_bytes + staged_bytes_;
  }

  Kernel ChooseKernel() const {
    if (plain_and_alike_ && !two_strips_) {
      const Element element = all_.jobs[0].gemm.weight.element;
      if (element == Element::kE4m3) return StreamingGemmKernel<E4m3Ring, 1, 1>;
      if (element == Element::kE4m3Small) return StreamingGemmKernel<SmallE4m3Ring, 1, 1>;
    }
    return sub_blocks_ ? KernelForSubBlocks(tile_tokens_, two_strips_)
                       : KernelFor<WeightRing>(tile_tokens_, two_strips_);
  }

  Jobs all_;
  int tile_tokens_;
  bool two_strips_;
  OpStage stage_;
  bool sub_blocks_ = false;
  bool plain_and_alike_ = true;  // All products are staged and not routed, and have one element.
  int blocks_ = 0;
  int staged_bytes_ = 0;
};

}  // namespace

bool CanNormaliseWhileStreaming(const Stream& stream, std::span<const Gemm> gemms) {
  const Tensor& x = gemms.front().x;
  return x.rows <= RoomForTokens(stream, BookBytes(gemms), x.cols) &&
         x.cols <= kNormChunks * kThreads * 8;
}

void StreamGemms(Stream& stream, std::span<const Gemm> gemms, const InputNorm& input) {
  Launch(stream, gemms, input).Run(stream);
}

void StreamChainedGemms(Stream& stream, std::span<const Gemm> first, std::span<const Gemm> second) {
  Launch writing(stream, first, {});
  Launch reading(stream, second, {});
  int counters = 0;
  for (const Gemm& gemm : first) counters += OuterCount(gemm);
  for (size_t i = 0; counters <= Stream::kNumCounters && i < first.size(); ++i) {
    Job& writer = writing.job(i);
    Job& reader = reading.job(i);
    counters -= OuterCount(first[i]);
    writer.link =
        reader.link = {.counters = reinterpret_cast<uint32_t*>(stream.counters() + counters),
                       .writers = writer.row_blocks.value * writer.token_tiles.value,
                       .readers = reader.row_blocks.value * reader.token_tiles.value};
    reader.link.reads = true;
  }
  writing.Run(stream);
  reading.Run(stream);
}

}  // namespace hadal::gpu
