#include "model/layers/compressor.h"

namespace hadal {

Compressor::Compressor(Builder& builder, const PoolDeclaration& entries, const Rope& rope)
    : rope_(rope), cache_(builder.caches().Pool(entries)) {
  const std::string& module = entries.name;
  const bool overlaps = entries.ratio == kCsaRatio;
  const int row_width = overlaps ? 2 * entries.width : entries.width;
  const auto declare = [&](const std::string& name) -> LinearLayer {
    return {builder.weights().Linear(module + name, row_width, builder.config().hidden_size,
                                     MatrixRole::kUnquantized),
            builder.Activation("compressor" + name, row_width, DType::kF32)};
  };
  wkv_ = declare(".wkv");
  wgate_ = declare(".wgate");
  ape_ =
      builder.weights().Floats({module + ".ape", {entries.ratio, row_width}, {.deviation = 0.1F}});
  norm_ = builder.RmsNorm(module + ".norm", entries.width);
  rows_ = builder.caches().Ring({.name = module + ".rows",
                                 .format = CacheFormat::kF32,
                                 .width = 2 * row_width,
                                 .history = overlaps ? entries.ratio : 0,
                                 .group = entries.ratio});
}

void Compressor::AddProjections(Projections& of_input) const {
  of_input.Add(wkv_);
  of_input.Add(wgate_);
}

void Compressor::Store(const Pass& pass) const {
  pass.backend.Compress(pass.batch, {.values = pass.Rows(wkv_.out),
                                     .gates = pass.Rows(wgate_.out),
                                     .ape = ape_,
                                     .norm = norm_,
                                     .rope = rope_,
                                     .rows = *rows_,
                                     .cache = *cache_});
}

}  // namespace hadal
