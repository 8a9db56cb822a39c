// V4.1's vision tower and aligner, which give the backbone its inputs at an image's positions.
// Every rank has all of it.
#pragma once

#include <optional>
#include <vector>

#include "base/image.h"
#include "model/builder.h"

namespace hadal {

class VisionTower {
 public:
  explicit VisionTower(Builder& builder);

  // Encodes the image unless it was the latest, so the chunks of a prompt encode it once.
  void Show(Backend& backend, const Image& image);
  // Shows the image, and writes those rows of `residual`, in every stream.
  void Fill(Backend& backend, const ImageRows& rows, const Tensor& residual);

  // The scratch that is enough for any image.
  size_t MeasureScratch(Backend& backend) const;

 private:
  struct Affine {
    Matrix weight;
    const float* bias = nullptr;
  };

  struct Block {
    Norm norm1, norm2;
    Affine wqkv, wo;
    Ffn mlp;
  };

  // From `pixels_` to `span_`.
  void Encode(Backend& backend, int width, int height) const;
  void LayOutSpan(Backend& backend, int rows, int columns) const;

  VisionConfig config_;
  const float* patch_weight_;
  const float* patch_bias_;
  const float* frequencies_;
  std::vector<Block> blocks_;
  Norm norm_;
  Affine aligner_w1_, aligner_w2_;
  Tensor start_, newline_, end_;  // [1, d], act

  Tensor pixels_;                     // [most patches, 3 * patch_size^2], u8
  Tensor patches_, qkv_, attended_;   // These three have a row for each patch,
  Tensor gathered_, hidden_, cells_;  // these for each cell,
  Tensor span_;                       // and this for each position.
  std::optional<ImageDigest> encoded_;
};

}  // namespace hadal
