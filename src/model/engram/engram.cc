#include "model/engram/engram.h"

#include <vector>

#include "model/engram/token_classes.h"

namespace hadal {

Engram::Engram(Builder& builder, const std::string& module, const EngramConfig::Table& table,
               const int32_t* classes) {
  const ModelConfig& config = builder.config();
  const EngramConfig& engram = config.v41.engram;
  WeightTable& weights = builder.weights();
  const int d = config.hidden_size;
  const int found_width = table.hash.columns() * engram.head_dim;
  look_up_ = {.classes = classes,
              .pad_token = engram.pad_token_id,
              .hash = table.hash,
              .table = weights.OnDisk({module + ".embed", table.rows, engram.head_dim}),
              .out = builder.Activation("n-gram rows", found_width)};
  recent_ = builder.caches().Ring({.name = module + ".classes",
                                   .format = CacheFormat::kF32,
                                   .width = 1,
                                   .history = table.hash.order - 1});
  wkv_ = {weights.Linear(module + ".wkv", (kStreams + 1) * d, found_width),
          builder.Activation("memory", (kStreams + 1) * d)};
  const auto gains = [&](const char* name) {
    return weights.Floats({module + name, {kStreams, d}, {.mean = 1, .deviation = 0.02F}});
  };
  add_ = {.stream_gains = gains(".q_weight"),
          .key_gains = gains(".k_weight"),
          .eps = config.rms_norm_eps};
}

LookUpNgramsArgs Engram::LookUpFor(const Pass& pass) const {
  LookUpNgramsArgs look_up = look_up_;
  look_up.tokens = pass.tokens;
  look_up.recent = *recent_;
  look_up.out = pass.Rows(look_up_.out);
  return look_up;
}

void Engram::AddTo(const Pass& pass, const Tensor& streams) const {
  const LookUpNgramsArgs look_up = LookUpFor(pass);
  pass.backend.LookUpNgrams(pass.batch, look_up);

  AddMemoryArgs add = add_;
  add.streams = streams;
  add.memory = pass.Rows(wkv_.out);
  Project(pass.backend, look_up.out, {}, {.weight = wkv_.weight, .out = add.memory});
  pass.backend.AddMemory(add);
}

const int32_t* DeclareTokenClasses(Builder& builder) {
  const int vocab_size = builder.config().vocab_size;
  const int num_classes = builder.config().v41.engram.compressed_vocab_size;
  if (builder.weights().source().HasPrefix(kTokenClassesTensor).value_or(false)) {
    return builder.weights().Indices({kTokenClassesTensor, vocab_size, 1, num_classes});
  }
  return builder.weights().Table(
      vocab_size, [&options = builder.options(), vocab_size, num_classes] {
        if (options.load_format != LoadFormat::kDummy) {
          return ReadTokenClasses(options.path / "tokenizer.json", vocab_size, num_classes);
        }
        std::vector<int32_t> classes(vocab_size);
        for (int id = 0; id < vocab_size; ++id) classes[id] = id % num_classes;
        return classes;
      });
}

}  // namespace hadal
