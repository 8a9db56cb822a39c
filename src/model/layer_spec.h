// Which layer is being built.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace hadal {

enum class LayerKind { kGqa, kMla, kSparseMla, kWindow, kCsa, kHca, kSharedCsa };

// Of its attention, such as "sparse MLA".
std::string_view NameOf(LayerKind kind);

struct LayerSpec {
  std::string name;  // The prefix of its tensors, without the final dot.
  int index = 0;     // A drafter's layers count on from the checkpoint's last.
  bool drafter = false;
  LayerKind kind = LayerKind::kMla;
  // The layers whose compressor makes the entries that it attends to beside its window, and whose
  // indexer selects among them. Each is the layer itself, or an earlier one of its stack.
  std::optional<int> entries_from;
  std::optional<int> selection_from;
};

}  // namespace hadal
