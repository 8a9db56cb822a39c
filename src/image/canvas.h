// From an image's pixels to what a vision tower takes. Any thread may call it.
#pragma once

#include "base/image.h"
#include "image/bitmap.h"

namespace hadal {

// Scales the bitmap to fit a canvas of whole patches within the geometry's limits, and centres it
// on grey. Equal canvases have equal digests, within one process.
Image FitToCanvas(const Bitmap& bitmap, const ImageGeometry& geometry);

}  // namespace hadal
