// Tokenizers for the text layer's tests.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/tokenizer.h"

namespace hadal {

using MergeList = std::vector<std::pair<std::string, std::string>>;

// A tokenizer.json with every byte at the id of its value, then the merged tokens, then `added`.
// It splits nothing. `merges` are plain bytes. Added tokens that hold "sentence" are special.
nlohmann::json TokenizerFile(const MergeList& merges = {},
                             const std::vector<std::string_view>& added = {});

// One token for each byte, and every control token of DeepSeek and ChatML.
const Tokenizer& ByteTokenizer();
// The same control tokens, and merges that straddle the edges of tags and characters.
const Tokenizer& MergingTokenizer();
// DeepSeek's own, from the shared folder. `generation` is "v3" or "v4".
const Tokenizer& RealTokenizer(const std::string& generation);

// The lines of a file that holds one JSON value on each.
std::vector<nlohmann::ordered_json> ReadJsonLines(const std::filesystem::path& path);

}  // namespace hadal
