// Image files as 8-bit RGB. Any thread may call these. They throw kInvalidArgument.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "image/bitmap.h"

namespace hadal {

// Either alphabet, with or without padding and line breaks.
std::string DecodeBase64(std::string_view text);

// Gets the number of pixels once a header is read, before any memory is taken. It may throw or
// wait.
using PixelGate = std::function<void(int64_t pixels)>;

// PNG, JPEG, WebP or GIF, whatever the file is said to be. It takes an animation's first frame,
// drops alpha and colour profiles, and turns the picture as its EXIF orientation says.
Bitmap DecodeImage(std::string_view file, const PixelGate& gate);

}  // namespace hadal
