// The pixels of an image file, and the limits on them.
#pragma once

#include <cstdint>
#include <vector>

namespace hadal {

inline constexpr int kMaxImageSide = 32768;
inline constexpr int64_t kMaxImagePixels = 52'000'000;  // Of a phone's largest photograph.

struct Bitmap {
  int width = 0;
  int height = 0;
  std::vector<uint8_t> pixels;  // [height, width, 3], RGB

  uint8_t* At(int x, int y) { return &pixels[3 * (int64_t{y} * width + x)]; }
  const uint8_t* At(int x, int y) const { return &pixels[3 * (int64_t{y} * width + x)]; }
};

inline Bitmap BlankBitmap(int width, int height, uint8_t grey = 0) {
  return {width, height, std::vector<uint8_t>(size_t{3} * width * height, grey)};
}

}  // namespace hadal
