// Multi-token prediction (DeepSeek-V3, section 2.2): one more layer, whose row t reads the
// backbone's state at t and token t + 1, and predicts token t + 2.
#include <string>
#include <utility>

#include "model/drafters/drafter.h"
#include "model/layers/projections.h"

namespace hadal {
namespace {

// V3 to V3.2: one projection of the normalised embedding and state, side by side.
class JoinedInput {
 public:
  JoinedInput(Builder& builder, const std::string& name) {
    const int d = builder.config().hidden_size;
    enorm_ = builder.RmsNorm(name + ".enorm", d);
    hnorm_ = builder.RmsNorm(name + ".hnorm", d);
    eh_proj_ = builder.weights().Linear(name + ".eh_proj", d, 2 * d, MatrixRole::kUnquantized);
    joined_ = builder.Activation("mtp input", 2 * d);
  }

  void Mix(const Pass& pass, const Tensor& embedded, const Tensor& state, const Tensor& out) const {
    const Tensor joined = pass.Rows(joined_);
    const int64_t d = embedded.cols;
    pass.backend.RmsNorm({.x = embedded, .norm = enorm_, .out = joined.Cols(0, d)});
    pass.backend.RmsNorm({.x = state, .norm = hnorm_, .out = joined.Cols(d, d)});
    Project(pass.backend, joined, {}, {.weight = eh_proj_, .out = out});
  }

 private:
  Norm enorm_, hnorm_;
  Matrix eh_proj_;
  Tensor joined_;
};

// V4: each stream's projection, plus that of the embedding.
class StreamInput {
 public:
  StreamInput(Builder& builder, const std::string& name) {
    const int d = builder.config().hidden_size;
    enorm_ = builder.RmsNorm(name + ".enorm", d);
    hnorm_ = builder.RmsNorm(name + ".hnorm", d);
    e_proj_ = builder.weights().Linear(name + ".e_proj", d, d);
    h_proj_ = builder.weights().Linear(name + ".h_proj", d, d);
    projected_ = builder.Activation("mtp input", d);
  }

  void Mix(const Pass& pass, const Tensor& embedded, const Tensor& state, const Tensor& out) const {
    const Tensor projected = pass.Rows(projected_);
    Project(pass.backend, embedded, enorm_, {.weight = e_proj_, .out = projected});
    Project(pass.backend, RowPerStream(state), hnorm_,
            {.weight = h_proj_, .out = RowPerStream(out)});
    pass.backend.AddBlocks({.x = projected, .out = out, .width = static_cast<int>(projected.cols)});
  }

 private:
  static Tensor RowPerStream(const Tensor& streams) {
    return Tensor::Dense(streams.data, streams.dtype, streams.rows * kStreams,
                         streams.cols / kStreams);
  }

  Norm enorm_, hnorm_;
  Matrix e_proj_, h_proj_;
  Tensor projected_;
};

template <typename Input>
class Mtp final : public Drafter {
 public:
  Mtp(Builder& builder, const std::string& name, const Vocabulary& vocabulary,
      const Stack& backbone, std::unique_ptr<Stack> stack)
      : vocabulary_(vocabulary),
        input_(builder, name),
        stack_(std::move(stack)),
        rows_(builder),
        state_(backbone.mtp_state()),
        scratch_(builder.Activation("gathered rows", builder.config().hidden_size)) {}

  DrafterPlan plan() const override {
    return {.kind = DrafterKind::kMtp, .max_drafts = kMaxDecodeRows - 1, .rows_per_sequence = 1};
  }

  void Extend(const Pass& pass) const override {
    const Tensor embedded = pass.Rows(scratch_);
    pass.backend.Embed({.table = vocabulary_.embedding, .tokens = pass.tokens, .out = embedded});
    input_.Mix(pass, embedded, pass.Rows(state_), pass.Rows(stack_->residual()));
    stack_->Forward(pass);
  }

  void Draft(Backend& backend, const DraftArgs& args) const override {
    const int count = args.num_sequences;
    const Tensor gathered = scratch_.Rows(0, count);
    backend.CopyRows(
        {.x = stack_->hidden(), .out = gathered, .count = count, .x_rows = args.last_rows});
    Pick(backend, args, 0, gathered);

    // Each further row reads the drafter's own state and the latest draft, one position later.
    for (int draft = 1; draft < args.num_drafts; ++draft) {
      backend.CopyRows({.x = stack_->mtp_state(),
                        .out = state_.Rows(0, count),
                        .count = count,
                        .x_rows = draft == 1 ? args.last_rows : nullptr});
      const Batch batch = rows_.Build(backend, args, {.first = draft, .position_shift = -1});
      Extend({.backend = backend,
              .batch = batch,
              .tokens = rows_.tokens(),
              .groups = {args.group_sequences}});
      Pick(backend, args, draft, stack_->hidden().Rows(0, count));
    }
  }

 private:
  void Pick(Backend& backend, const DraftArgs& args, int draft, const Tensor& hidden) const {
    vocabulary_.Logits(backend, hidden, LogitsOf(args, draft));
    rows_.Pick(backend, args, draft);
  }

  Vocabulary vocabulary_;
  Input input_;
  std::unique_ptr<Stack> stack_;
  DraftRows rows_;
  Tensor state_;  // The backbone's; further drafts overwrite it.
  Tensor scratch_;
};

}  // namespace

std::unique_ptr<Drafter> BuildJoinedMtp(Builder& builder, const std::string& name,
                                        const Vocabulary& vocabulary, const Stack& backbone,
                                        std::unique_ptr<Stack> stack) {
  return std::make_unique<Mtp<JoinedInput>>(builder, name, vocabulary, backbone, std::move(stack));
}

std::unique_ptr<Drafter> BuildStreamMtp(Builder& builder, const std::string& name,
                                        const Vocabulary& vocabulary, const Stack& backbone,
                                        std::unique_ptr<Stack> stack) {
  return std::make_unique<Mtp<StreamInput>>(builder, name, vocabulary, backbone, std::move(stack));
}

}  // namespace hadal
