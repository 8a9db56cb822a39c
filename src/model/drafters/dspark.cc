// DSpark drafts a block of tokens in one pass. Its stages attend to entries made from some of the
// backbone's layers, and a small Markov head then makes each draft depend on the one before. A
// confidence head rates each draft, from its state and the token before it.
#include <array>
#include <string>
#include <vector>

#include "model/drafters/drafter.h"
#include "model/layers/hyper_stack.h"
#include "model/layers/projections.h"

namespace hadal {
namespace {

class Dspark final : public Drafter {
 public:
  Dspark(Builder& builder, const Vocabulary& vocabulary, Stack& backbone,
         const std::vector<LayerSpec>& stages)
      : block_size_(builder.config().dspark.block_size),
        vocabulary_(vocabulary),
        stack_(builder, {stages, stages.back().name + ".norm", stages.back().name + ".hc_head"},
               WindowMode::kBlock),
        rows_(builder) {
    const ModelConfig& config = builder.config();
    const DsparkConfig& dspark = config.dspark;
    WeightTable& weights = builder.weights();
    const int d = config.hidden_size;
    const int num_taps = static_cast<int>(dspark.target_layer_ids.size());

    taps_ = builder.Activation("taps", num_taps * d);
    for (int i = 0; i < num_taps; ++i) {
      backbone.AddTap(dspark.target_layer_ids[i], taps_.Cols(i * d, d));
    }
    main_proj_ = weights.Linear(stages.front().name + ".main_proj", d, num_taps * d);
    main_norm_ = builder.RmsNorm(stages.front().name + ".main_norm", d);

    const std::string markov = stages.back().name + ".markov_head.markov_";
    markov_w1_ =
        weights.Linear(markov + "w1", config.vocab_size, dspark.markov_rank, MatrixRole::kLookup);
    markov_w2_ = weights.Linear(markov + "w2", config.vocab_size, dspark.markov_rank,
                                MatrixRole::kUnquantized);
    DeclareConfidence(builder, stages.back().name + ".confidence_head.proj");

    noise_ =
        weights.Constant(std::vector<int32_t>(builder.options().max_tokens, dspark.noise_token_id));
    markov_rows_ = builder.Activation("markov", dspark.markov_rank);
    scratch_ = builder.Activation("gathered rows", d);
  }

  DrafterPlan plan() const override {
    return {.kind = DrafterKind::kDspark,
            .max_drafts = block_size_,
            .rows_per_sequence = block_size_,
            .rates_drafts = !state_confidence_.absent()};
  }

  void Extend(const Pass& pass) const override {
    const Tensor context = pass.Rows(scratch_);
    Project(pass.backend, pass.Rows(taps_), {}, {.weight = main_proj_, .out = context});
    stack_.StoreContext(pass, context, main_norm_);
  }

  void Draft(Backend& backend, const DraftArgs& args) const override {
    const int count = args.num_sequences;
    const Batch batch = BuildBlocks(backend, args);
    const Pass pass = {.backend = backend,
                       .batch = batch,
                       .tokens = rows_.tokens(),
                       .groups = {args.group_sequences, block_size_}};
    backend.Embed({.table = vocabulary_.embedding,
                   .tokens = pass.tokens,
                   .out = pass.Rows(stack_.residual())});
    stack_.Forward(pass);

    // The whole block runs, as in training, but the head reads only the rows that are drafted.
    const int num_rows = count * args.num_drafts;
    const bool has_gaps = count > 1 && args.num_drafts < block_size_;
    if (has_gaps) {
      const Tensor drafted = RowPerSequence(scratch_, count, args.num_drafts);
      backend.CopyRows(
          {.x = RowPerSequence(stack_.hidden(), count, block_size_).Cols(0, drafted.cols),
           .out = drafted,
           .count = count});
    }
    vocabulary_.Logits(backend, (has_gaps ? scratch_ : stack_.hidden()).Rows(0, num_rows),
                       args.logits.Rows(0, num_rows));

    const bool rates = !state_confidence_.absent() && !args.progress.confidences.absent();
    const Tensor confidences = RowPerSequence(confidences_, count, block_size_);
    if (rates) {
      stack_.HiddenBeforeNorm(pass, pass.Rows(scratch_));
      Project(backend, pass.Rows(scratch_), {},
              {.weight = state_confidence_, .out = pass.Rows(confidences_)});
    }
    const Tensor markov = markov_rows_.Rows(0, count);
    for (int draft = 0; draft < args.num_drafts; ++draft) {
      backend.Embed({.table = markov_w1_, .tokens = rows_.picked(), .out = markov});
      const std::array<Projection, 2> heads = {{
          {.weight = markov_w2_, .out = LogitsOf(args, draft), .accumulate = true},
          {.weight = token_confidence_, .out = confidences.Cols(draft, 1), .accumulate = true},
      }};
      backend.Linear({.x = markov, .projections = std::span(heads).first(rates ? 2 : 1)});
      rows_.Pick(backend, args, draft);
    }
    if (!rates) return;
    backend.CopyRows({.x = confidences.Cols(0, args.num_drafts),
                      .out = args.progress.confidences.Cols(1, args.num_drafts),
                      .count = count,
                      .out_rows = args.sequence_slots});
  }

 private:
  // A checkpoint without the head has all its drafts verified.
  void DeclareConfidence(Builder& builder, const std::string& module) {
    WeightTable& weights = builder.weights();
    if (!weights.source().HasPrefix(module).value_or(true)) return;
    const int d = builder.config().hidden_size;
    const int rank = builder.config().dspark.markov_rank;
    const auto columns = [&](int first, int count) {
      return weights.Stacked({{module, 1, d + rank, 0, first}}, 1, count, MatrixRole::kUnquantized);
    };
    state_confidence_ = columns(0, d);
    token_confidence_ = columns(d, rank);
    confidences_ = builder.Activation("confidences", 1, DType::kF32);
  }

  static Tensor RowPerSequence(const Tensor& rows, int num_sequences, int rows_per_sequence) {
    return Tensor::Dense(rows.data, rows.dtype, num_sequences, rows.cols * rows_per_sequence);
  }

  // A block is the sequence's next token, which is also left in picked(), and then noise tokens.
  Batch BuildBlocks(Backend& backend, const DraftArgs& args) const {
    const int count = args.num_sequences;
    const auto tokens = [&](const int32_t* data, int cols) {
      return Tensor::Dense(const_cast<int32_t*>(data), DType::kI32, count, cols);
    };
    const Batch batch = rows_.Build(backend, args, {.rows_per_sequence = block_size_});
    const Tensor blocks = tokens(rows_.tokens(), block_size_);
    backend.CopyRows({.x = blocks.Cols(0, 1), .out = tokens(rows_.picked(), 1), .count = count});
    backend.CopyRows({.x = tokens(noise_, block_size_ - 1),
                      .out = blocks.Cols(1, block_size_ - 1),
                      .count = count});
    return batch;
  }

  int block_size_;
  Vocabulary vocabulary_;
  HyperStack stack_;
  DraftRows rows_;
  Matrix main_proj_, markov_w1_, markov_w2_, state_confidence_, token_confidence_;
  Norm main_norm_;
  const int32_t* noise_;
  Tensor taps_, markov_rows_, scratch_, confidences_;
};

}  // namespace

std::unique_ptr<Drafter> BuildDspark(Builder& builder, const Vocabulary& vocabulary,
                                     Stack& backbone, const std::vector<LayerSpec>& stages) {
  return std::make_unique<Dspark>(builder, vocabulary, backbone, stages);
}

}  // namespace hadal
