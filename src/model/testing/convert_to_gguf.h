// Does to the tensors of a small checkpoint what llama.cpp's converter does, from a list of names
// of its own. Floats become F32, so nothing is lost.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "checkpoint/testing/write_gguf.h"

namespace hadal {

// With no keys. Drafters' tensors keep "mtp.N." where the others have "blk.N.".
GgufDraft ConvertToGguf(const std::filesystem::path& safetensors);

// Adds the keys of a JSON object under the architecture's name.
void AddGgufKeys(const std::string& architecture, std::string_view keys, GgufDraft& draft);

// The further changes that only some files have.
void PairRotaryRows(int head_dim, GgufDraft& draft);
void SplitLatentUp(GgufDraft& draft);
// Makes one tensor of each pair, in which `pieces` pieces of each take turns.
void JoinTensors(std::string_view first, std::string_view second, std::string_view joined,
                 int pieces, GgufDraft& draft);
// Moves the tensors with `from` in their name to `out`, with `to` in its place.
void MoveTensors(std::string_view from, std::string_view to, GgufDraft& draft, GgufDraft& out);

}  // namespace hadal
