#include "model/layers/feed_forward.h"

#include <array>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/error.h"

namespace hadal {
namespace {

// One of an FFN's three matrices.
struct FfnMatrix {
  Matrix Ffn::* member;
  const char* name;
  const char* v4_name;
  MatrixRole role;

  bool is_down() const { return member == &Ffn::down; }
};

constexpr std::array<FfnMatrix, 3> kFfnMatrices = {{
    {&Ffn::gate, "gate_proj", "w1", MatrixRole::kLinear},
    {&Ffn::up, "up_proj", "w3", MatrixRole::kLinear},
    {&Ffn::down, "down_proj", "w2", MatrixRole::kBranchOutput},
}};

// The tensor names of one layer's FFN.
class FfnNames {
 public:
  FfnNames(const ModelConfig& config, const LayerSpec& layer)
      : v4_(config.architecture == Architecture::kDeepseekV4),
        prefix_(layer.name + (v4_ ? ".ffn." : ".mlp.")) {}

  std::string Router() const { return prefix_ + "gate"; }
  std::string RouterBias() const { return Router() + (v4_ ? ".bias" : ".e_score_correction_bias"); }
  std::string Dense(const FfnMatrix& matrix) const { return prefix_ + Leaf(matrix); }
  std::string Shared(const FfnMatrix& matrix) const {
    return prefix_ + "shared_experts." + Leaf(matrix);
  }
  std::string Expert(int expert, const FfnMatrix& matrix) const {
    return fmt::format("{}experts.{}.{}", prefix_, expert, Leaf(matrix));
  }

 private:
  const char* Leaf(const FfnMatrix& matrix) const { return v4_ ? matrix.v4_name : matrix.name; }

  bool v4_;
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

// The groups [first, first + count) that go to host memory, and the FFN that they make.
struct HostPart {
  int first = 0;
  int count = 0;
  Ffn ffn;
};

// `parts_of` lists the groups of one of the matrices; the first is a whole stored matrix.
template <typename PartsOf>
Ffn DeclareFfn(Builder& builder, std::vector<WeightFormat>& formats, const PartsOf& parts_of,
               HostPart* host = nullptr) {
  HostPart none;
  if (host == nullptr) host = &none;
  Ffn ffn;
  for (const FfnMatrix& matrix : kFfnMatrices) {
    std::vector<MatrixPart> parts = parts_of(matrix);
    const MatrixPart first = parts.front();
    std::tie(ffn.*matrix.member, host->ffn.*matrix.member) = builder.weights().StackedAndSplit(
        std::move(parts), first.rows, first.cols, matrix.role, host->first, host->count);
    NoteFormat(ffn.*matrix.member, formats);
    if (matrix.member == &Ffn::up && ffn.up.shape.format != ffn.gate.shape.format) {
      Fail(ErrorCode::kUnsupported, "{}: is {} but its gate projection is {}; they must agree",
           first.module, TraitsOf(ffn.up.shape.format).name, TraitsOf(ffn.gate.shape.format).name);
    }
  }
  return ffn;
}

Router DeclareRouter(Builder& builder, const LayerSpec& layer, const FfnNames& names) {
  const ModelConfig& config = builder.config();
  const MoeConfig& moe = config.moe;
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
std::string ReasonNotToFuse(Builder& builder, const FfnNames& names) {
  const MoeConfig& moe = builder.config().moe;
  if (moe.n_shared_experts == 0) return "there is no shared expert";
  if (!builder.options().fuse_shared_experts) return "fusion is turned off";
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
  return "";
}

// The routed experts, followed by the shared FFN in slices of their width if `num_fused` is not 0.
Ffn DeclareExperts(Builder& builder, const FfnNames& names, int num_fused, HostPart& host) {
  const ModelConfig& config = builder.config();
  const int width = config.moe.moe_intermediate_size;
  const auto parts_of = [&](const FfnMatrix& matrix) {
    std::vector<MatrixPart> parts;
    parts.reserve(config.moe.n_routed_experts + num_fused);
    for (int expert = 0; expert < config.moe.n_routed_experts; ++expert) {
      parts.push_back(PartOf(matrix, names.Expert(expert, matrix), config.hidden_size, width));
    }
    for (int slice = 0; slice < num_fused; ++slice) {
      parts.push_back(PartOf(matrix, names.Shared(matrix), config.hidden_size, num_fused * width,
                             slice * width));
    }
    return parts;
  };
  return DeclareFfn(builder, builder.layer_plan().expert_formats, parts_of, &host);
}

// A layer passes what it rounds off to the next, so the share is met to within a few experts.
HostPart HostPartOf(const Builder& builder, const LayerSpec& layer) {
  const int experts = builder.config().moe.n_routed_experts;
  const double mean = builder.options().host_expert_share * experts;
  const int count =
      static_cast<int>(mean * (layer.index + 1)) - static_cast<int>(mean * layer.index);
  return {.first = experts - count, .count = count};
}

int64_t BytesPerExpert(const Backend& backend, const Ffn& experts, int num_host_experts) {
  const int groups = experts.gate.shape.groups + num_host_experts;
  size_t bytes = 0;
  for (const FfnMatrix& matrix : kFfnMatrices) {
    MatrixShape shape = (experts.*matrix.member).shape;
    shape.groups = groups;
    bytes += backend.MatrixBytes(shape);
  }
  return static_cast<int64_t>(bytes) / groups;
}

}  // namespace

FeedForward::FeedForward(Builder& builder, const LayerSpec& layer)
    : swiglu_limit_(builder.config().swiglu_limit) {
  const ModelConfig& config = builder.config();
  const MoeConfig& moe = config.moe;
  const FfnNames names(config, layer);
  LayerPlan& plan = builder.layer_plan();
  if (moe.n_routed_experts == 0 || layer.index < moe.first_k_dense_replace) {
    shared_ = DeclareFfn(builder, plan.shared_formats, [&](const FfnMatrix& matrix) {
      return std::vector{
          PartOf(matrix, names.Dense(matrix), config.hidden_size, config.intermediate_size)};
    });
    return;
  }

  router_ = DeclareRouter(builder, layer, names);
  plan.unfused_reason = ReasonNotToFuse(builder, names);
  plan.fused = plan.unfused_reason.empty();
  HostPart host = HostPartOf(builder, layer);
  experts_ = DeclareExperts(builder, names, plan.fused ? moe.n_shared_experts : 0, host);
  host_experts_ = host.ffn;
  if (host.count > 0) {
    builder.split_experts().push_back({moe.n_routed_experts, router_.top_k, experts_, host.ffn});
  }
  if (plan.fused) {
    plan.shared_formats = plan.expert_formats;
  } else if (moe.n_shared_experts > 0) {
    shared_ = DeclareFfn(builder, plan.shared_formats, [&](const FfnMatrix& matrix) {
      return std::vector{PartOf(matrix, names.Shared(matrix), config.hidden_size,
                                moe.n_shared_experts * moe.moe_intermediate_size)};
    });
  }
  plan.n_routed_experts = moe.n_routed_experts;
  plan.num_host_experts = host.count;
  plan.expert_bytes = BytesPerExpert(builder.backend(), experts_, host.count);
  expert_counts_ = builder.ExpertCounters();
}

void FeedForward::AddTo(const Pass& pass, const Tensor& x, const Norm& norm) const {
  FeedForwardArgs args = Arguments(pass, x);
  args.norm = norm;
  args.accumulate = true;
  pass.backend.FeedForward(args);
}

void FeedForward::Apply(const Pass& pass, const Tensor& x) const {
  pass.backend.FeedForward(Arguments(pass, x));
}

FeedForwardArgs FeedForward::Arguments(const Pass& pass, const Tensor& x) const {
  return {.x = x,
          .router = router_,
          .experts = experts_,
          .host_experts = host_experts_,
          .shared = shared_,
          .swiglu_limit = swiglu_limit_,
          .tokens = pass.tokens,
          .out = x,
          .expert_counts = pass.count_experts ? expert_counts_ : nullptr};
}

}  // namespace hadal
