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
  norm_ = builder.RmsNorm(module + ".norm", entries.width);
  if (entries.ratio == 1) return;
  wgate_ = declare(".wgate");
  if (entries.ratio >= kCsaRatio) {
    ape_ = builder.weights().Floats(
        {module + ".ape", {entries.ratio, row_width}, {.deviation = 0.1F}});
  }
  rows_ = builder.caches().Ring({.name = module + ".rows",
                                 .format = CacheFormat::kF32,
                                 .width = 2 * row_width,
                                 .history = overlaps ? entries.ratio : 0,
                                 .group = entries.ratio});
}

void Compressor::AddProjections(Projections& of_input) const {
  of_input.Add(wkv_);
  if (rows_ != nullptr) of_input.Add(wgate_);
}

void Compressor::Store(const Pass& pass, const Tensor& latents) const {
  pass.backend.Compress(pass.batch, {.values = pass.Rows(wkv_.out),
                                     .gates = pass.Rows(wgate_.out),
                                     .ape = ape_,
                                     .norm = norm_,
                                     .rope = rope_,
                                     .rows = rows_ != nullptr ? *rows_ : RingCache(),
                                     .cache = *cache_,
                                     .latents = latents});
}

EntryKeys::EntryKeys(Builder& builder, const PoolDeclaration& keys, const Rope& rope)
    : rope_(rope),
      latents_(builder.Activation("entry latents", kLatentDim)),
      wk_{builder.weights().Linear(keys.name + ".wk", keys.width, kLatentDim,
                                   MatrixRole::kUnquantized),
          builder.Activation("entry keys", keys.width, DType::kF32)},
      norm_(builder.RmsNorm(keys.name + ".k_norm", keys.width)),
      cache_(builder.caches().Pool(keys)) {}

void EntryKeys::Store(const Pass& pass, const Compressor& compressor) const {
  const Tensor latents = pass.Rows(latents_);
  const Tensor keys = pass.Rows(wk_.out);
  compressor.Store(pass, latents);
  Project(pass.backend, latents, {}, {.weight = wk_.weight, .out = keys});
  pass.backend.Compress(pass.batch,
                        {.values = keys, .norm = norm_, .rope = rope_, .cache = *cache_});
}

}  // namespace hadal
