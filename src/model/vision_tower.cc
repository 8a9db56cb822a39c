#include "model/vision_tower.h"

#include <fmt/core.h>

#include <cmath>
#include <string>
#include <utility>

#include "backend/vision_ops.h"
#include "base/error.h"
#include "model/layers/projections.h"

namespace hadal {
namespace {

constexpr float kTowerNormEps = 1e-6F;
constexpr Spread kTowerSpread = {.deviation = 0.02F};

// They lie in one row, so that only one newline is spent.
int MostCells(const ImageGeometry& geometry) { return geometry.max_image_tokens - 3; }

std::vector<float> PatchFrequencies(const VisionConfig& config) {
  std::vector<float> frequencies(config.head_dim() / 4);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = std::pow(config.rope_theta, -static_cast<double>(i) / frequencies.size());
  }
  return frequencies;
}

}  // namespace

VisionTower::VisionTower(Builder& builder) : config_(*builder.config().vision) {
  WeightTable& weights = builder.weights();
  const ImageGeometry& geometry = config_.geometry;
  const int d = builder.config().hidden_size;
  const int width = config_.hidden_size;
  const int channels = config_.intermediate_size;
  const int patch_values = 3 * geometry.patch_size * geometry.patch_size;
  const int members = geometry.downsample_ratio * geometry.downsample_ratio;
  const auto norm = [&](const std::string& module) {
    return Norm{builder.RmsNorm(module, width).gain, kTowerNormEps};
  };
  const auto affine = [&](const std::string& module, int rows, int cols) {
    return Affine{weights.Linear(module, rows, cols, MatrixRole::kUnquantized),
                  weights.Floats({module + ".bias", {rows}, kTowerSpread})};
  };

  patch_weight_ =
      weights.Floats({"vision.patch_embed.proj.weight", {width, patch_values}, kTowerSpread});
  patch_bias_ = weights.Floats({"vision.patch_embed.proj.bias", {width}, kTowerSpread});
  frequencies_ = weights.Constant(PatchFrequencies(config_));
  for (int index = 0; index < config_.num_hidden_layers; ++index) {
    const std::string name = fmt::format("vision.blocks.{}.", index);
    const auto half_of_w1 = [&](int first_row) {
      return weights.Stacked({{name + "mlp.w1", 2 * channels, width, first_row}}, channels, width,
                             MatrixRole::kUnquantized);
    };
    blocks_.push_back(
        {.norm1 = norm(name + "norm1"),
         .norm2 = norm(name + "norm2"),
         .wqkv = affine(name + "attn.wqkv", 3 * width, width),
         .wo = affine(name + "attn.wo", width, width),
         .mlp = {half_of_w1(0), half_of_w1(channels),
                 weights.Linear(name + "mlp.w2", width, channels, MatrixRole::kUnquantized)}});
  }
  norm_ = norm("vision.norm");
  aligner_w1_ = affine("aligner.w1", d, members * width);
  aligner_w2_ = affine("aligner.w2", d, d);
  start_ = weights.Row({"image_start", {d}, kTowerSpread});
  newline_ = weights.Row({"image_newline", {d}, kTowerSpread});
  end_ = weights.Row({"image_end", {d}, kTowerSpread});

  const DType act = builder.backend().info().activation_dtype;
  const int cells = MostCells(geometry);
  pixels_ = builder.Rows(cells * members, patch_values, DType::kU8);
  patches_ = builder.Rows(cells * members, width, act);
  qkv_ = builder.Rows(cells * members, 3 * width, act);
  attended_ = builder.Rows(cells * members, width, act);
  gathered_ = builder.Rows(cells, members * width, act);
  hidden_ = builder.Rows(cells, d, act);
  cells_ = builder.Rows(cells, d, act);
  span_ = builder.Rows(geometry.max_image_tokens, d, act);
}

void VisionTower::Show(Backend& backend, const Image& image) {
  HADAL_CHECK(image.num_tokens <= span_.rows, "an image of {} tokens", image.num_tokens);
  if (std::exchange(encoded_, image.digest) == image.digest) return;
  backend.Copy(pixels_.data, image.pixels.data(), image.pixels.size());
  Encode(backend, image.width, image.height);
}

void VisionTower::Fill(Backend& backend, const ImageRows& rows, const Tensor& residual) {
  Show(backend, *rows.image);
  backend.AddBlocks({.x = span_.Rows(rows.first_in_span, rows.count),
                     .out = residual.Rows(rows.first_row, rows.count),
                     .width = static_cast<int>(span_.cols),
                     .keep = 0});
}

size_t VisionTower::MeasureScratch(Backend& backend) const {
  const int cell = config_.geometry.cell_size();
  return backend.MeasureScratch([&] { Encode(backend, MostCells(config_.geometry) * cell, cell); });
}

void VisionTower::Encode(Backend& backend, int width, int height) const {
  VisionOps& ops = backend.vision();
  const ImageGeometry& geometry = config_.geometry;
  const int across = width / geometry.patch_size;
  const int num_patches = across * (height / geometry.patch_size);
  const Tensor x = patches_.Rows(0, num_patches);
  const Tensor qkv = qkv_.Rows(0, num_patches);
  const Tensor attended = attended_.Rows(0, num_patches);
  ops.EmbedPatches({.pixels = pixels_.Row<uint8_t>(0),
                    .across = across,
                    .patch_size = geometry.patch_size,
                    .weight = patch_weight_,
                    .bias = patch_bias_,
                    .out = x});
  for (const Block& block : blocks_) {
    Project(backend, x, block.norm1, {block.wqkv.weight, qkv, block.wqkv.bias});
    ops.PatchAttention({.qkv = qkv,
                        .across = across,
                        .head_dim = config_.head_dim(),
                        .frequencies = frequencies_,
                        .out = attended});
    Project(backend, attended, {},
            {.weight = block.wo.weight, .out = x, .bias = block.wo.bias, .accumulate = true});
    backend.FeedForward(
        {.x = x, .norm = block.norm2, .shared = block.mlp, .out = x, .accumulate = true});
  }
  backend.RmsNorm({.x = x, .norm = norm_, .out = x});

  const int rows = geometry.Cells(height);
  const int columns = geometry.Cells(width);
  const Tensor gathered = gathered_.Rows(0, rows * columns);
  const Tensor hidden = hidden_.Rows(0, gathered.rows);
  ops.GatherCells({.x = x, .across = across, .side = geometry.downsample_ratio, .out = gathered});
  Project(backend, gathered, {}, {aligner_w1_.weight, hidden, aligner_w1_.bias});
  ops.Gelu(hidden);
  Project(backend, hidden, {}, {aligner_w2_.weight, cells_.Rows(0, hidden.rows), aligner_w2_.bias});
  LayOutSpan(backend, rows, columns);
}

void VisionTower::LayOutSpan(Backend& backend, int rows, int columns) const {
  int64_t next = 0;
  const auto append = [&](const Tensor& x) {
    backend.CopyRows({.x = x, .out = span_.Rows(next, x.rows), .count = static_cast<int>(x.rows)});
    next += x.rows;
  };
  append(start_);
  for (int row = 0; row < rows; ++row) {
    append(cells_.Rows(row * columns, columns));
    append(newline_);
  }
  append(end_);
}

}  // namespace hadal
