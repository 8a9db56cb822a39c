// An image as a vision tower takes it, and its place in a prompt.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

namespace hadal {

// A span of one cell: its start, the cell, a newline and its end.
inline constexpr int kFewestImageTokens = 4;
inline constexpr int kMostImageTokens = 16384;

// How a model cuts images into square patches, and gathers those into cells of one token each.
struct ImageGeometry {
  int patch_size = 0;        // In pixels.
  int downsample_ratio = 0;  // Patches along the side of a cell.
  int max_image_tokens = 0;  // Of one image's span.
  int min_pixels = 0;        // A smaller image is enlarged.
  int32_t token_id = 0;      // Stands at every position of a span.

  int cell_size() const { return patch_size * downsample_ratio; }
  int Cells(int pixels) const { return (pixels + cell_size() - 1) / cell_size(); }
  // A span is a start, each row's cells and a newline, and an end.
  int64_t SpanTokens(int width, int height) const {
    return int64_t{Cells(height)} * (Cells(width) + 1) + 2;
  }
};

using ImageDigest = std::array<uint32_t, 8>;

// It never changes once it is made, so threads share it.
struct Image {
  int width = 0;  // These two are whole patches.
  int height = 0;
  int num_tokens = 0;
  ImageDigest digest = {};      // A cryptographic hash of the size and the pixels.
  std::vector<uint8_t> pixels;  // [height, width, 3], RGB
};

// An image takes the positions from `first` on.
struct ImageSpan {
  int first = 0;
  std::shared_ptr<const Image> image;
};

}  // namespace hadal
