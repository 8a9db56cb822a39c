// A GGUF model's vocabulary in the words of tokenizer.json and tokenizer_config.json.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace hadal {

class GgufKeys;

bool HasGgufTokenizer(const GgufKeys& keys);

// These throw for any tokenizer but byte-level BPE with patterns that Hadal knows by name.
nlohmann::json TokenizerOfGguf(const GgufKeys& keys);
nlohmann::json TokenizerConfigOfGguf(const GgufKeys& keys);

}  // namespace hadal
