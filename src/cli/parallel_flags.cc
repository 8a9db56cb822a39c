#include "cli/parallel_flags.h"

#include <cstdint>
#include <string_view>

#include "base/error.h"

namespace hadal {
namespace {

constexpr int kMaxRanks = 256;

void RequireDivisor(std::string_view flag, int value, int tp_size) {
  if (tp_size % value == 0) return;
  Fail(ErrorCode::kInvalidArgument, "{} {} must divide --tp {}, which counts all GPUs", flag, value,
       tp_size);
}

}  // namespace

void SettleParallelOptions(const ParallelSwitches& switches, ParallelOptions& options) {
  // vLLM's count of GPUs is the product of the two sizes.
  const bool multiplies = switches.expert_parallel && !switches.dp_attention;
  const int64_t ranks = int64_t{options.tp_size} * (multiplies ? options.dp_size : 1);
  if (ranks > kMaxRanks) {
    Fail(ErrorCode::kUnsupported, "--tp: at most {} ranks are supported, not {}", kMaxRanks, ranks);
  }
  options.tp_size = static_cast<int>(ranks);
  if (switches.expert_parallel || switches.ep_moe) options.ep_size = options.tp_size;
  if (options.dp_size > 1 && !switches.dp_attention && !multiplies) {
    Fail(ErrorCode::kUnsupported,
         "--dp {} needs --enable-dp-attention; for replicas, start several servers behind a router",
         options.dp_size);
  }
  RequireDivisor("--dp", options.dp_size, options.tp_size);
  RequireDivisor("--ep", options.ep_size, options.tp_size);
  RequireDivisor("--nnodes", options.nnodes, options.tp_size);
  if (options.node_rank >= options.nnodes) {
    Fail(ErrorCode::kInvalidArgument, "--node-rank {} must be below --nnodes {}", options.node_rank,
         options.nnodes);
  }
  if (options.nnodes > 1 && options.dist_init_addr.empty()) {
    Fail(ErrorCode::kInvalidArgument,
         "--nnodes {} needs --dist-init-addr HOST:PORT, an address of the machine with --node-rank "
         "0",
         options.nnodes);
  }
}

}  // namespace hadal
