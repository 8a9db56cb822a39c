// The choices about a model that flags make.
#pragma once

#include <cstdint>
#include <functional>

namespace hadal {

enum class LoadFormat {
  kSafetensors,  // The weights in the files, be they safetensors or GGUF.
  kDummy,        // Random weights in the shapes and formats that the config or the GGUF has.
};

enum class KvCacheDtype {
  kAuto,  // Packed for V3.2 and V4 if the back end prefers that; otherwise its plain format.
  kBf16,
  kFp8E4m3,  // The packed formats. Qwen2 and Llama have none.
};

using LoadProgress = std::function<void(int64_t loaded_bytes, int64_t total_bytes)>;

}  // namespace hadal
