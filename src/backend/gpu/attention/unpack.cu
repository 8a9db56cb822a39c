// Widens packed cache entries to BF16, a warp for each. Bound by memory.
#include <algorithm>

#include "backend/gpu/attention/shared_kv.cuh"
#include "backend/gpu/attention/unpack.h"

namespace hadal::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kMinTokens = 64;
constexpr int kMinReads = 8;  // Of each paged entry, on average.

int VisibleEntries(const SharedKvArgs& args, int position) {
  return args.paged.absent() ? 0 : args.paged.VisibleEntries(position);
}

int WidenedBytes(const SharedKvArgs& args) {
  return args.is_mla() ? EntryKind<true, false>::kBytes : EntryKind<false, false>::kBytes;
}

// A warp takes an entry: the paged ones, then those of the window before the prompt, then the
// prompt's own. Bound by memory.
template <typename Kind>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    UnpackKernel(const __grid_constant__ SharedKvArgs args, Segment prompt, int num_paged,
                 int count, Bf16* out) {
  BeginKernel();
  const int index = blockIdx.x * kWarps + WarpIndex();
  const int token = index - num_paged - args.window;
  if (index >= count || (index >= num_paged && prompt.first_position + token < 0)) return;
  const std::byte* entry = index < num_paged ? Kind::Paged(args, prompt.slot, index)
                           : token < 0
                               ? Kind::Recent(args, prompt.slot, prompt.first_position + token)
                               : Kind::Staged(args, token);
  for (int column = 8 * LaneIndex(); column < Kind::kDim; column += 8 * kWarpSize) {
    *reinterpret_cast<uint4*>(out + int64_t{index} * Kind::kDim + column) =
        LoadEntryRun<Kind>(entry, column);
  }
}

}  // namespace

Unpacker::Unpacker(Stream& stream, Scratch& scratch, const Batch& batch, const SharedKvArgs& args)
    : stream_(stream),
      enabled_(stream.chip().attend_wide != nullptr && args.format != CacheFormat::kBf16 &&
               !batch.prefills.empty()) {
  if (!enabled_) return;
  const int last = batch.position_limit - 1;
  const int64_t reads = int64_t{batch.num_tokens} * args.PagedEntries(last);
  const int64_t paged = std::min<int64_t>(VisibleEntries(args, last), reads / kMinReads);
  const int recent = args.is_mla() ? 0 : args.window + batch.num_tokens;
  entries_ = scratch.Take<std::byte>((paged + recent) * WidenedBytes(args));
}

bool Unpacker::Pays(const SharedKvArgs& args, const Segment& prompt) const {
  const int last = prompt.first_position + prompt.num_tokens - 1;
  return enabled_ && prompt.num_tokens >= kMinTokens &&
         int64_t{prompt.num_tokens} * args.PagedEntries(last) / kMinReads >=
             VisibleEntries(args, last);
}

SharedKvArgs Unpacker::Unpack(SharedKvArgs args, const Segment& prompt) const {
  const int num_paged = VisibleEntries(args, prompt.first_position + prompt.num_tokens - 1);
  const int count = num_paged + (args.is_mla() ? 0 : args.window + prompt.num_tokens);
  stream_.Launch(args.is_mla()                            ? UnpackKernel<EntryKind<true, true>>
                 : args.format == CacheFormat::kWindowFp8 ? UnpackKernel<MixedKind>
                                                          : UnpackKernel<EntryKind<false, true>>,
                 {.grid = dim3(CeilDiv(count, kWarps)), .block = kWarps * kWarpSize}, args, prompt,
                 num_paged, count, reinterpret_cast<Bf16*>(entries_));
  args.unpacked = true;
  args.format = CacheFormat::kBf16;
  args.paged.data = entries_;
  if (!args.is_mla())
    args.staged = entries_ + int64_t{num_paged + args.window} * WidenedBytes(args);
  return args;
}

}  // namespace hadal::gpu
