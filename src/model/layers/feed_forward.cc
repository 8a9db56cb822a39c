#include "model/layers/feed_forward.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "model/routing_tape.h"

namespace hadal {
namespace {

// One of an FFN's three matrices.
struct FfnMatrix {
  Matrix Ffn::* member;
  const char* TensorNames::* name;
  MatrixRole role;

  bool is_down() const { return member == &Ffn::down; }
};

constexpr std::array<FfnMatrix, 3> kFfnMatrices = {{
    {&Ffn::gate, &TensorNames::gate, MatrixRole::kLinear},
    {&Ffn::up, &TensorNames::up, MatrixRole::kLinear},
    {&Ffn::down, &TensorNames::down, MatrixRole::kBranchOutput},
}};

// The tensor names of one layer's FFN.
class FfnNames {
 public:
  FfnNames(const ModelConfig& config, const LayerSpec& layer)
      : names_(FamilyOf(config.architecture).names),
        prefix_(fmt::format("{}.{}.", layer.name, names_.ffn)) {}

  std::string Router() const { return prefix_ + "gate"; }
  std::string RouterBias() const { return Router() + "." + names_.router_bias; }
  std::string Dense(const FfnMatrix& matrix) const { return prefix_ + Leaf(matrix); }
  std::string Shared(const FfnMatrix& matrix) const {
    return prefix_ + "shared_experts." + Leaf(matrix);
  }
  std::string ExpertPrefix(int expert) const {
    return fmt::format("{}experts.{}.", prefix_, expert);
  }
  std::string Expert(int expert, const FfnMatrix& matrix) const {
    return ExpertPrefix(expert) + Leaf(matrix);
  }

 private:
  const char* Leaf(const FfnMatrix& matrix) const { return names_.*matrix.name; }

  const TensorNames& names_;
  std::string prefix_;
};

// The stored matrix of an FFN of `width` channels, from `first_channel` on.
MatrixPart PartOf(const FfnMatrix& matrix, std::string module, int hidden_size, int width,
                  int first_channel = 0) {
  if (matrix.is_down()) {
    return {std::move(module), hidden_size, width, /*first_row=*/0, first_channel};
  }
  return {std::move(module), width, hidden_size, first_channel, /*first_col=*/0};
}

// `parts_of` lists the groups of one of the matrices, of `width` channels each. With `claimed` the
// weights go there, and get no memory.
template <typename PartsOf>
Ffn DeclareFfn(Builder& builder, std::vector<WeightFormat>& formats, int width,
               const PartsOf& parts_of, FfnWeights* claimed = nullptr) {
  Ffn ffn;
  for (const FfnMatrix& matrix : kFfnMatrices) {
    std::vector<MatrixPart> parts = parts_of(matrix);
    const MatrixPart first =
        PartOf(matrix, parts.front().module, builder.config().hidden_size, width);
    WeightTable& weights = builder.weights();
    if (claimed == nullptr) {
      ffn.*matrix.member = weights.Stacked(std::move(parts), first.rows, first.cols, matrix.role);
    } else {
      MatrixWeight& weight = (*claimed)[&matrix - kFfnMatrices.data()];
      weight = weights.Claim(std::move(parts), first.rows, first.cols, matrix.role);
      ffn.*matrix.member = weight.matrix;
    }
    NoteFormat(ffn.*matrix.member, formats);
  }
  return ffn;
}

// The channels at which all three matrices of an FFN can be cut are the multiples of this.
template <typename ModuleOf>
int GranuleOf(Builder& builder, int width, const ModuleOf& module_of) {
  int granule = 1;
  for (const FfnMatrix& matrix : kFfnMatrices) {
    const MatrixPart whole = PartOf(matrix, module_of(matrix), builder.config().hidden_size, width);
    granule = std::max(granule, builder.weights().Granule(whole, matrix.role));
  }
  return granule;
}

// This rank's channels of an FFN that every token takes. It is absent if the blocks run out first.
template <typename ModuleOf>
Ffn DeclareDense(Builder& builder, int width, const ModuleOf& module_of) {
  const Sharding& sharding = builder.options().sharding;
  const int granule = GranuleOf(builder, width, module_of);
  if (const int blocks = CeilDiv(width, granule); blocks < sharding.tp_size) {
    builder.NoteSharding(fmt::format(
        "a dense or shared FFN of {} channels in blocks of {} is held by {} of the {} ranks", width,
        granule, blocks, sharding.tp_size));
  }
  const Slice own = SliceOf(width, sharding.tp_size, sharding.rank, granule);
  if (own.count == 0) {
    for (const FfnMatrix& matrix : kFfnMatrices)
      builder.weights().source().Skip(module_of(matrix) + ".");
    return {};
  }
  return DeclareFfn(
      builder, builder.layer_plan().shared_formats, own.count, [&](const FfnMatrix& matrix) {
        return std::vector{
            PartOf(matrix, module_of(matrix), builder.config().hidden_size, width, own.first)};
      });
}

// The routed experts are dealt out `ways` ways, and the ranks that get the same ones cut them.
struct ExpertShare {
  int ways = 1;
  int part = 0;
  Slice experts;
  Slice channels;
};

ExpertShare ShareOfExperts(Builder& builder, const FfnNames& names) {
  const MoeConfig& moe = builder.moe();
  const Sharding& sharding = builder.options().sharding;
  const int width = moe.moe_intermediate_size;
  const int granule =
      GranuleOf(builder, width, [&](const FfnMatrix& matrix) { return names.Expert(0, matrix); });
  const int wanted_cuts = sharding.tp_size / sharding.ep_size;
  const int cuts = MostWays(wanted_cuts, [&](int ways) { return width % (ways * granule) == 0; });
  const int ways = sharding.tp_size / cuts;
  if (ways > moe.n_routed_experts) {
    Fail(ErrorCode::kUnsupported,
         "{} experts of {} channels are too few for {} ranks; lower --tp or --ep",
         moe.n_routed_experts, width, sharding.tp_size);
  }
  if (cuts < wanted_cuts) {
    builder.NoteSharding(fmt::format(
        "experts of {} channels in blocks of {} cannot be cut {} ways, so {} are dealt out {} ways",
        width, granule, wanted_cuts, cuts == 1 ? "whole experts" : "they", ways));
  }
  const int part = sharding.rank / cuts;
  return {ways, part, SliceOf(moe.n_routed_experts, ways, part),
          SliceOf(width, cuts, sharding.rank % cuts)};
}

// As FeedForwardArgs::expert_groups.
const int32_t* DeclareExpertGroups(Builder& builder, const FfnNames& names, const Slice& held) {
  std::vector<int32_t> groups(builder.moe().n_routed_experts, kElsewhere);
  for (int expert = 0; expert < std::ssize(groups); ++expert) {
    if (held.Contains(expert)) {
      groups[expert] = expert - held.first;
    } else {
      builder.weights().source().Skip(names.ExpertPrefix(expert));
    }
  }
  return builder.weights().Constant(std::move(groups));
}

Router DeclareRouter(Builder& builder, const LayerSpec& layer, const FfnNames& names) {
  const ModelConfig& config = builder.config();
  const MoeConfig& moe = builder.moe();
  WeightTable& weights = builder.weights();
  Router router = {.gate = weights.Linear(names.Router(), moe.n_routed_experts, config.hidden_size,
                                          MatrixRole::kUnquantized),
                   .score = moe.scoring_func,
                   .top_k = moe.num_experts_per_tok,
                   .n_group = moe.n_group,
                   .topk_group = moe.topk_group,
                   .group_rank = moe.group_rank,
                   .normalize = moe.norm_topk_prob,
                   .scale = moe.routed_scaling_factor};
  if (!layer.drafter && layer.index < moe.num_hash_layers) {
    router.hash_table = weights.Indices({.name = names.Router() + ".tid2eid",
                                         .rows = config.vocab_size,
                                         .cols = moe.num_experts_per_tok,
                                         .limit = moe.n_routed_experts});
  } else if (moe.has_correction_bias) {
    // The best scores lie close together, so a larger random bias would favour a few experts.
    router.bias =
        weights.Floats({names.RouterBias(), {moe.n_routed_experts}, {.deviation = 1e-4F}});
  }
  return router;
}

// Why the layer's shared experts cannot run as further routed ones; empty if they can.
std::string ReasonNotToFuse(Builder& builder, const FfnNames& names, const ExpertShare& share) {
  const MoeConfig& moe = builder.moe();
  if (moe.n_shared_experts == 0) return "there is no shared expert";
  if (!builder.options().fuse_shared_experts) return "fusion is turned off";
  if (builder.options().stores_experts) return "the routed ones move between tiers";
  if (moe.num_experts_per_tok + moe.n_shared_experts > kMaxExpertsPerToken) {
    return fmt::format("a token would take more than {} experts", kMaxExpertsPerToken);
  }
  WeightSource& source = builder.weights().source();
  const int d = builder.config().hidden_size;
  const int width = moe.moe_intermediate_size;
  for (const FfnMatrix& matrix : kFfnMatrices) {
    const WeightFormat routed =
        source.FormatOf(PartOf(matrix, names.Expert(0, matrix), d, width), matrix.role);
    const WeightFormat shared = source.FormatOf(
        PartOf(matrix, names.Shared(matrix), d, moe.n_shared_experts * width), matrix.role);
    if (shared != routed) {
      return fmt::format("the shared expert is {} and the routed ones are {}",
                         TraitsOf(shared).name, TraitsOf(routed).name);
    }
    const auto can_cut = matrix.is_down() ? CanCutAtColumn : CanCutAtRow;
    if (moe.n_shared_experts > 1 && !can_cut(shared, width)) {
      return fmt::format("an expert's width of {} cuts the scale blocks of {}", width,
                         TraitsOf(shared).name);
    }
  }
  // Fused, it would give the ranks of one part far more rows than the others.
  const int shared_width = moe.n_shared_experts * width;
  const int granule = GranuleOf(builder, shared_width,
                                [&](const FfnMatrix& matrix) { return names.Shared(matrix); });
  if (share.ways > 1 && shared_width % (builder.options().sharding.tp_size * granule) == 0) {
    return "cut among all ranks, they load the ranks evenly";
  }
  return "";
}

// The routed experts, followed by the shared FFN in slices of their width if `num_fused` is not 0.
// Each of those goes to one part of the ranks, which changes from layer to layer.
Ffn DeclareExperts(Builder& builder, const LayerSpec& layer, const ExpertShare& share,
                   int num_fused, FfnWeights* claimed) {
  const ModelConfig& config = builder.config();
  const FfnNames names(config, layer);
  const int width = config.moe.moe_intermediate_size;
  const auto parts_of = [&](const FfnMatrix& matrix) {
    std::vector<MatrixPart> parts;
    parts.reserve(share.experts.count + num_fused);
    for (int expert = share.experts.first; share.experts.Contains(expert); ++expert) {
      parts.push_back(PartOf(matrix, names.Expert(expert, matrix), config.hidden_size, width,
                             share.channels.first));
    }
    for (int slice = 0; slice < num_fused; ++slice) {
      if ((layer.index + slice) % share.ways != share.part) {
        builder.weights().source().Skip(names.Shared(matrix) + ".");
        continue;
      }
      parts.push_back(PartOf(matrix, names.Shared(matrix), config.hidden_size, num_fused * width,
                             slice * width + share.channels.first));
    }
    return parts;
  };
  return DeclareFfn(builder, builder.layer_plan().expert_formats, share.channels.count, parts_of,
                    claimed);
}

int64_t BytesPerExpert(const Backend& backend, const Ffn& experts) {
  size_t bytes = 0;
  for (const FfnMatrix& matrix : kFfnMatrices)
    bytes += backend.MatrixBytes((experts.*matrix.member).shape);
  return static_cast<int64_t>(bytes) / experts.gate.shape.groups;
}

}  // namespace

FeedForward::FeedForward(Builder& builder, const LayerSpec& layer)
    : builder_(&builder), swiglu_limit_(builder.config().swiglu_limit) {
  const ModelConfig& config = builder.config();
  const MoeConfig& moe = builder.moe();
  const FfnNames names(config, layer);
  LayerPlan& plan = builder.layer_plan();
  if (moe.n_routed_experts == 0 || layer.index < moe.first_k_dense_replace) {
    shared_ = DeclareDense(builder, config.intermediate_size,
                           [&](const FfnMatrix& matrix) { return names.Dense(matrix); });
    return;
  }

  router_ = DeclareRouter(builder, layer, names);
  if (config.vision && !layer.drafter) {
    image_bias_ = builder.weights().Floats(
        {names.RouterBias() + "_vl", {moe.n_routed_experts}, {.deviation = 1e-4F}});
  }
  const ExpertShare share = ShareOfExperts(builder, names);
  num_elsewhere_ = moe.n_routed_experts - share.experts.count;
  if (num_elsewhere_ > 0) expert_groups_ = DeclareExpertGroups(builder, names, share.experts);
  plan.unfused_reason = ReasonNotToFuse(builder, names, share);
  plan.fused = plan.unfused_reason.empty();
  const bool stored = builder.options().stores_experts;
  FfnWeights claimed;
  experts_ = DeclareExperts(builder, layer, share, plan.fused ? moe.n_shared_experts : 0,
                            stored ? &claimed : nullptr);
  if (stored) {
    store_layer_ = builder.StoreExperts({router_, experts_, share.experts.first, layer.drafter},
                                        std::move(claimed));
  }
  if (const RoutingTape* tape = builder.tape();
      tape != nullptr && !layer.drafter && tape->Covers(layer.index)) {
    tape_ = builder.weights().Table(tape->table_values(),
                                    [tape, index = layer.index] { return tape->Table(index); });
  }
  if (plan.fused) {
    plan.shared_formats = plan.expert_formats;
  } else if (moe.n_shared_experts > 0) {
    shared_ = DeclareDense(builder, moe.n_shared_experts * moe.moe_intermediate_size,
                           [&](const FfnMatrix& matrix) { return names.Shared(matrix); });
  }
  plan.n_routed_experts = moe.n_routed_experts;
  plan.held_experts = share.experts.count;
  plan.expert_bytes = BytesPerExpert(builder.backend(), experts_);
  expert_counts_ = builder.ExpertCounters();
}

void FeedForward::AddTo(const Pass& pass, const Tensor& x, const Norm& norm) const {
  FeedForwardArgs args = Arguments(pass, x);
  args.norm = norm;
  args.accumulate = true;
  builder_->exchange().FeedForward(pass, args);
}

void FeedForward::Apply(const Pass& pass, const Tensor& x) const {
  builder_->exchange().FeedForward(pass, Arguments(pass, x));
}

FeedForwardArgs FeedForward::Arguments(const Pass& pass, const Tensor& x) const {
  Router router = router_;
  if (tape_ != nullptr) router.hash_table = tape_;
  return {.x = x,
          .router = router,
          .experts = experts_,
          .store_layer = store_layer_,
          .store = builder_->store(),
          // Groups differ in their rows only in a step that is no graph.
          .may_wait = !pass.batch.prefills.empty() || !pass.groups.counts.empty(),
          .shared = shared_,
          .swiglu_limit = swiglu_limit_,
          .tokens = tape_ != nullptr ? pass.notes.tape_rows : pass.tokens,
          .out = x,
          .expert_counts = pass.count_experts ? expert_counts_ : nullptr,
          .expert_groups = expert_groups_,
          .num_elsewhere = num_elsewhere_,
          .idle_rows = pass.notes.idle_rows,
          .image_bias =
              pass.notes.images.empty() && pass.groups.counts.empty() ? nullptr : image_bias_};
}

}  // namespace hadal
