// What SGLang's and vLLM's flags for several GPUs mean together.
#pragma once

#include "engine/options.h"

namespace hadal {

struct ParallelSwitches {
  bool dp_attention = false;     // --enable-dp-attention
  bool ep_moe = false;           // --enable-ep-moe, of older versions of SGLang
  bool expert_parallel = false;  // --enable-expert-parallel, which marks a line as vLLM's
};

// Turns the sizes as typed into the engine's. Throws Error, naming the flags that disagree.
void SettleParallelOptions(const ParallelSwitches& switches, ParallelOptions& options);

}  // namespace hadal
