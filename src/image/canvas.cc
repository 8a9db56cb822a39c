// The model was trained on images that Pillow had resized, so the filter here gives its bytes:
// bicubic, across and then down, in fixed point.
#include "image/canvas.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/portable.h"

namespace hadal {
namespace {

constexpr int kWeightBits = 22;
constexpr int32_t kHalfLevel = 1 << (kWeightBits - 1);
constexpr uint8_t kCanvasGrey = 127;

struct Extent {
  int width;
  int height;
};

Extent CanvasExtent(int width, int height, const ImageGeometry& geometry) {
  const int patch = geometry.patch_size;
  const int cell = geometry.cell_size();
  const int budget = geometry.max_image_tokens;
  if (const double area = static_cast<double>(width) * height; area < geometry.min_pixels) {
    const double growth = std::sqrt(geometry.min_pixels / area);
    width = static_cast<int>(width * growth);
    height = static_cast<int>(height * growth);
  }
  const Extent whole = {RoundUp(width, patch), RoundUp(height, patch)};
  if (geometry.SpanTokens(whole.width, whole.height) <= budget) return whole;

  // The grid of this shape for which rows * (columns + 1) + 2 is the budget.
  const double aspect = static_cast<double>(height) / width;
  const double columns = std::sqrt((budget - 2) / aspect + 0.25) - 0.5;
  const double rows = columns * aspect;
  if (columns < 1) return {cell, (budget - 2) / 2 * cell};
  if (rows < 1) return {(budget - 3) * cell, cell};
  const double shrink =
      std::min(std::floor(columns) * cell / width, std::floor(rows) * cell / height);
  const auto shrunk = [&](int side) {
    return std::max(static_cast<int>(side * shrink / patch), 1) * patch;
  };
  return {shrunk(width), shrunk(height)};
}

int RoundHalfToEven(double x) { return static_cast<int>(std::nearbyint(x)); }

Extent FittedExtent(const Bitmap& bitmap, Extent canvas) {
  const double width = bitmap.width;
  const double height = bitmap.height;
  const double canvas_aspect = static_cast<double>(canvas.width) / canvas.height;
  if (width / height > canvas_aspect) {
    canvas.height = std::max(RoundHalfToEven(height / width * canvas.width), 1);
  } else if (width / height < canvas_aspect) {
    canvas.width = std::max(RoundHalfToEven(width / height * canvas.height), 1);
  }
  return canvas;
}

double Cubic(double x) {
  x = std::fabs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// The inputs of one output, along one axis.
struct Taps {
  int first = 0;
  std::vector<int32_t> weights;
};

Taps TapsOf(int output, int num_inputs, int num_outputs) {
  const double scale = static_cast<double>(num_inputs) / num_outputs;
  const double spread = std::max(scale, 1.0);
  const double centre = (output + 0.5) * scale;
  Taps taps = {.first = std::max(static_cast<int>(std::lround(centre - 2 * spread)), 0)};
  const int end = std::min(static_cast<int>(std::lround(centre + 2 * spread)), num_inputs);
  std::vector<double> weights;
  for (int i = taps.first; i < end; ++i) weights.push_back(Cubic((i - centre + 0.5) / spread));
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (const double weight : weights) {
    taps.weights.push_back(static_cast<int32_t>(std::lround(weight / total * (1 << kWeightBits))));
  }
  return taps;
}

uint8_t LevelOf(int32_t sum) { return std::clamp((sum + kHalfLevel) >> kWeightBits, 0, 255); }

Bitmap ResizeAcross(const Bitmap& bitmap, int width) {
  std::vector<Taps> columns(width);
  for (int x = 0; x < width; ++x) columns[x] = TapsOf(x, bitmap.width, width);
  Bitmap resized = BlankBitmap(width, bitmap.height);
  for (int y = 0; y < bitmap.height; ++y) {
    for (int x = 0; x < width; ++x) {
      const uint8_t* pixel = bitmap.At(columns[x].first, y);
      std::array<int32_t, 3> sums = {};
      for (const int32_t weight : columns[x].weights) {
        for (int32_t& sum : sums) sum += weight * *pixel++;
      }
      std::ranges::transform(sums, resized.At(x, y), LevelOf);
    }
  }
  return resized;
}

// Into the middle of `canvas`.
void ResizeDown(const Bitmap& bitmap, int height, Bitmap& canvas) {
  const int left = RoundHalfToEven((canvas.width - bitmap.width) / 2.0);
  const int top = RoundHalfToEven((canvas.height - height) / 2.0);
  for (int y = 0; y < height; ++y) {
    const Taps taps = TapsOf(y, bitmap.height, height);
    const uint8_t* value = bitmap.At(0, taps.first);
    std::vector<int32_t> sums(size_t{3} * bitmap.width);
    for (const int32_t weight : taps.weights) {
      for (int32_t& sum : sums) sum += weight * *value++;
    }
    std::ranges::transform(sums, canvas.At(left, top + y), LevelOf);
  }
}

// Pages on disk are keyed by it, so it must never change.
ImageDigest DigestOf(const Bitmap& canvas) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> state(EVP_MD_CTX_new(),
                                                                      EVP_MD_CTX_free);
  const auto add = [&](const auto& values) {
    return EVP_DigestUpdate(state.get(), values.data(), values.size() * sizeof(values[0])) == 1;
  };
  ImageDigest digest;
  if (state == nullptr || EVP_DigestInit_ex(state.get(), EVP_sha256(), nullptr) != 1 ||
      !add(std::array{canvas.width, canvas.height}) || !add(canvas.pixels) ||
      EVP_DigestFinal_ex(state.get(), reinterpret_cast<uint8_t*>(digest.data()), nullptr) != 1) {
    Fail(ErrorCode::kInternal, "this system's OpenSSL cannot compute SHA-256");
  }
  return digest;
}

}  // namespace

Image FitToCanvas(const Bitmap& bitmap, const ImageGeometry& geometry) {
  const Extent extent = CanvasExtent(bitmap.width, bitmap.height, geometry);
  const Extent fitted = FittedExtent(bitmap, extent);
  Bitmap canvas = BlankBitmap(extent.width, extent.height, kCanvasGrey);
  ResizeDown(ResizeAcross(bitmap, fitted.width), fitted.height, canvas);
  return {.width = extent.width,
          .height = extent.height,
          .num_tokens = static_cast<int>(geometry.SpanTokens(extent.width, extent.height)),
          .digest = DigestOf(canvas),
          .pixels = std::move(canvas.pixels)};
}

}  // namespace hadal
