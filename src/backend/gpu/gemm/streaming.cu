// Plans and launches the kernel of streaming.cuh.
#include <algorithm>
#include <bit>

#include "backend/gpu/gemm/streaming.cuh"
#include "backend/gpu/gemm/streaming.h"
#include "base/error.h"

namespace hadal::gpu {
namespace {

using namespace streaming;

int StagedBytes(int64_t tokens, int64_t cols) {
  return tokens * (cols + kStagePadding) * sizeof(Bf16);
}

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
Job PlanJob(const Gemm& gemm, int tile_tokens, int strips_per_warp, int num_sms) {
  constexpr int kShortShareBytes = 24 << 10;
  constexpr int kEnoughWarps = 12;  // For each SM.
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
    return warps_per_sm < kEnoughWarps || share_bytes > kShortShareBytes;
  };
  int splits = 1;
  while (splits < kWarps && 2 * splits <= units && wants_more(splits)) splits *= 2;
  return {.gemm = gemm,
          .end_block = blocks(outer, splits),
          .units = strip_units,
          .splits = splits,
          .split_bits = std::countr_zero<unsigned>(splits),
          .step_bits = std::countr_zero<unsigned>(splits * gemm.parts),
          .block_rows = kWarps / splits,
          .row_blocks = Divisor::Of(CeilDiv(warp_rows, kWarps / splits)),
          .token_tiles = Divisor::Of(token_tiles),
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
    for (size_t i = 0; i < gemms.size(); ++i) {
      const Gemm& gemm = gemms[i];
      Job& job = all_.jobs[i] = PlanJob(gemm, tile_tokens_, two_strips_ ? 2 : 1, stream.num_sms());
      job.end_block = blocks_ += job.end_block;
      job.staged_tokens =
          tile_tokens_ == kTokensPerMma ? StagedTokens(stream, all_.book_bytes, gemm) : 0;
      sub_blocks_ |= HasSubBlocks(gemm.weight.element);
      HADAL_CHECK(job.staged_tokens > 0 || input.norm.absent());
      staged_bytes_ = std::max(staged_bytes_, StagedBytes(job.staged_tokens, gemm.weight.cols));
    }
  }

  Job& job(size_t index) { return all_.jobs[index]; }

  void Run(Stream& stream) const {
    const Kernel kernel = sub_blocks_ ? KernelForSubBlocks(tile_tokens_, two_strips_)
                                      : KernelFor<WeightRing>(tile_tokens_, two_strips_);
    stream.Launch(kernel,
                  {.grid = dim3(blocks_),
                   .block = kThreads,
                   .shared_bytes = size_t{kWarps} * kRingBytes + all_.book_bytes + staged_bytes_,
                   .stage = stage_},
                  all_);
  }

 private:
  Jobs all_;
  int tile_tokens_;
  bool two_strips_;
  OpStage stage_;
  bool sub_blocks_ = false;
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
