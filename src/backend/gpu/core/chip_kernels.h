// The kernels that are tuned for one chip. Where a function is null, the portable kernels do its
// work. Each chip fills one such table, in the folder of its name.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace hadal {
struct Batch;
struct HyperConnectArgs;
struct SelectEntriesArgs;
}  // namespace hadal

namespace hadal::gpu {

class Scratch;
class Stream;
struct FlashArgs;
struct Gemm;
struct RoundedQuery;
struct Scores;
struct SegmentTable;
struct SharedKvArgs;

// Room for a sequence's index keys, outside their pages.
struct GatheredKeys {
  void* values = nullptr;
  float* scales = nullptr;
};

using TileKernel = void (*)(Stream& stream, const Gemm& gemm);

struct ChipKernels {
  std::string_view name = "portable";
  bool checks_itself = false;  // At start-up, since it has never run on its own chip.
  // The shared memory of a block on that chip, so that another plans its tiles alike.
  int max_tile_bytes = 1 << 30;

  // In place of the portable tiles, for weights whose input may be rounded to E4M3.
  TileKernel fp8_tiles = nullptr;
  TileKernel mxfp4_tiles = nullptr;
  TileKernel nvfp4_tiles = nullptr;  // Its input must stay as close as BF16.

  // RunChainedGemms for a single token's experts, of which the routed ones come last. It may
  // decline.
  bool (*run_one_token)(Stream& stream, std::span<const Gemm> first,
                        std::span<const Gemm> second) = nullptr;

  // Products, in place of both portable kernels. A chip has both or neither, and then also takes
  // routed tiles of kTileTokens. `beside_routed`: it could share a launch with streamed experts.
  bool (*takes_gemm)(const Gemm& gemm, bool beside_routed) = nullptr;
  void (*run_gemms)(Stream& stream, std::span<const Gemm> gemms) = nullptr;

  // HyperConnect for many tokens, or returns false.
  bool (*connect_many)(Stream& stream, const HyperConnectArgs& args) = nullptr;

  // FlashPrefill for expanded MLA.
  void (*mla_prefill)(Stream& stream, const FlashArgs& args, const SegmentTable& table) = nullptr;

  // AttendSharedKv on wide tiles, where the first says that they pay. The rows' entries must have
  // been stored.
  bool (*prefers_wide_tiles)(const Stream& stream, const SharedKvArgs& args) = nullptr;
  void (*attend_wide)(Stream& stream, const SharedKvArgs& args) = nullptr;

  // Scores consecutive tokens of one sequence against keys in a packed format, which it gathers in
  // the room that the first takes. `pages` is the sequence's row of the page table.
  GatheredKeys (*take_gathered_keys)(Scratch& scratch, int64_t count) = nullptr;
  void (*score_prompt)(Stream& stream, const int32_t* pages, int first_position,
                       const SelectEntriesArgs& args, const GatheredKeys& keys,
                       RoundedQuery* queries, const Scores& scores) = nullptr;

  // ScorePagedKeys for keys in a packed format.
  void (*score_packed_keys)(Stream& stream, const Batch& batch, const SelectEntriesArgs& args,
                            RoundedQuery* queries, const Scores& scores) = nullptr;

  bool forks_graphs = false;  // Where Stream::Fork() is known to pay.
};

inline constexpr ChipKernels kPortableKernels;

// The best that this build has for a compute capability, such as 90.
const ChipKernels& KernelsForChip(int capability);

namespace sm89 {
extern const ChipKernels kKernels;
}

namespace sm120 {
extern const ChipKernels kKernels;
}

namespace sm90 {
extern const ChipKernels kKernels;
}

}  // namespace hadal::gpu
