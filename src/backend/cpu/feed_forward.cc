// The mixture of experts, in two parallel phases: gate, up and their product for all experts, and
// then down. A task of the second owns some output columns and adds the experts to them in order,
// so the result does not depend on the threads.
#include <numeric>
#include <utility>

#include "backend/cpu/matmul.h"
#include "backend/host/host_store.h"
#include "backend/reference/dense.h"

namespace hadal::cpu {
namespace {

// A stack of FFNs, and the visits that the rows of a chunk pay to them, sorted by FFN.
class Experts {
 public:
  Experts(Context& context, const Ffn& ffn, int64_t max_visits)
      : kernels_(context.kernels),
        ffn_(ffn),
        hidden_(context, max_visits, ffn.gate.shape.rows, InputForms::Of(ffn.down)),
        rows_(context.scratch.Take<int32_t>(max_visits)),
        weights_(context.scratch.Take<float>(max_visits)),
        jobs_(context.scratch.Take<Job>(ffn.gate.shape.groups + max_visits / kTokenBlock)) {}

  void AssignAll(int num_rows) {
    std::iota(rows_, rows_ + num_rows, 0);
    std::fill_n(weights_, num_rows, 1.0F);
    num_jobs_ = 0;
    AddJobs(0, 0, num_rows);
  }

  // `stored`, unless it is empty, has each FFN in place of its group.
  void Assign(std::span<const reference::Routing> routings, std::span<const Ffn> stored) {
    stored_ = stored;
    std::array<int, kMaxRoutedExperts + kMaxExpertsPerToken> next = {};
    for (const reference::Routing& routing : routings) {
      for (int i = 0; i < routing.count; ++i) ++next[routing.experts[i]];
    }
    num_jobs_ = 0;
    for (int expert = 0, first = 0; expert < ffn_.gate.shape.groups; ++expert) {
      AddJobs(expert, first, next[expert]);
      first += std::exchange(next[expert], first);
    }
    for (size_t row = 0; row < routings.size(); ++row) {
      for (int i = 0; i < routings[row].count; ++i) {
        const int visit = next[routings[row].experts[i]]++;
        rows_[visit] = row;
        weights_[visit] = routings[row].weights[i];
      }
    }
  }

  int num_hidden_tasks() const { return num_jobs_ * NumPanels(ffn_.gate.shape); }

  void ComputeHidden(const Activations& x, int task, float swiglu_limit) const {
    const Job& job = jobs_[task / NumPanels(ffn_.gate.shape)];
    const int col = task % NumPanels(ffn_.gate.shape) * kPanelRows;
    const TokenBlock tokens(x, std::span(rows_ + job.first_visit, job.count));
    Tile gate;
    Tile up;
    const auto [ffn, group] = Locate(job.expert);
    tokens.Multiply(kernels_, HostMatrix(ffn->gate), group, col, gate);
    tokens.Multiply(kernels_, HostMatrix(ffn->up), group, col, up);
    kernels_.swiglu(gate[0], up[0], job.count * kPanelRows, swiglu_limit);
    for (int i = 0; i < job.count; ++i) {
      std::copy_n(gate[i], kPanelRows, hidden_.Row(job.first_visit + i) + col);
      hidden_.Commit(job.first_visit + i, col, kPanelRows);
    }
  }

  // `out` is the chunk's columns from `first_col` on.
  void AddOutputs(int first_col, const Tensor& out) const {
    for (const Job& job : std::span(jobs_, num_jobs_)) {
      const TokenBlock tokens(hidden_, job.first_visit, job.count);
      const std::pair<const Ffn*, int> found = Locate(job.expert);
      const HostMatrix down(found.first->down);
      ForEachChunk(out.cols, kPanelRows, [&](int col, int width) {
        Tile tile;
        tokens.Multiply(kernels_, down, found.second, first_col + col, tile);
        for (int i = 0; i < job.count; ++i) {
          float* sums = out.Row<float>(rows_[job.first_visit + i]) + col;
          const float weight = weights_[job.first_visit + i];
          for (int j = 0; j < width; ++j) sums[j] += weight * tile[i][j];
        }
      });
    }
  }

 private:
  // At most kTokenBlock visits to one FFN.
  struct Job {
    int expert;
    int first_visit;
    int count;
  };

  std::pair<const Ffn*, int> Locate(int expert) const {
    return stored_.empty() ? std::pair(&ffn_, expert) : std::pair(&stored_[expert], 0);
  }

  void AddJobs(int expert, int first_visit, int count) {
    ForEachChunk(count, kTokenBlock, [&](int first, int size) {
      jobs_[num_jobs_++] = {expert, first_visit + first, size};
    });
  }

  const Kernels& kernels_;
  Ffn ffn_;
  std::span<const Ffn> stored_;
  Activations hidden_;  // A row for each visit, like the next two.
  int32_t* rows_;
  float* weights_;
  Job* jobs_;
  int num_jobs_ = 0;
};

void RouteRows(const Context& context, const FeedForwardArgs& args, const Activations& x,
               int first_row, const Tensor& logits, std::span<reference::Routing> routings) {
  const Projection gate = {args.router.gate, logits};
  Project(context, x, {&gate, 1}, 0, routings.size());
  context.pool.ParallelFor(routings.size(), [&](int64_t row, int) {
    routings[row] = reference::Route(args, first_row + row, reference::RowOf(logits, row));
  });
  for (size_t row = 0; row < routings.size(); ++row) {
    reference::ReportRouting(args, first_row + row, routings[row]);
    reference::KeepHeldExperts(args, first_row + row, routings[row]);
  }
}

// In a short step, the next layer's router guesses from this layer's input what the disk must
// bring.
std::span<const Ffn> FetchStored(const Context& context, const FeedForwardArgs& args,
                                 const Activations& x, int first_row, const Tensor& logits,
                                 std::span<reference::Routing> routings) {
  constexpr int kMostGuessedRows = 8;
  if (!args.stored()) return {};
  auto& store = static_cast<HostStore&>(*args.store);
  return store.Fetch(args.store_layer, first_row, routings, [&](const Router& next) {
    if (args.x.rows > kMostGuessedRows || !x.Serves(next.gate)) return;
    const Projection gate = {next.gate, logits};
    Project(context, x, {&gate, 1}, 0, args.x.rows);
    const FeedForwardArgs guessed = {.router = next,
                                     .experts = {.gate = {{.groups = next.gate.shape.rows}}}};
    for (int row = 0; row < args.x.rows; ++row) {
      const reference::Routing routing =
          reference::Route(guessed, row, reference::RowOf(logits, row));
      store.Prefetch(args.store_layer + 1, std::span(routing.experts).first(routing.count));
    }
  });
}

// Wide tasks read longer runs of weights and use each hidden row more often, but every thread
// should get several.
int OutputColumnsPerTask(int d, int num_threads) {
  return std::clamp(d / kPanelRows / (4 * num_threads), 1, 4) * kPanelRows;
}

}  // namespace

void FeedForward(Context context, const FeedForwardArgs& args) {
  const int d = args.x.cols;
  const int max_rows = std::min<int>(args.x.rows, kChunkRows);
  const int n_routed_experts = args.router.gate.shape.rows;
  const int visits_per_row = args.experts.absent() ? 0 : args.router.top_k + args.num_fused();
  const Activations x(context, max_rows, d,
                      InputForms::Of(args.experts.gate, args.experts.up, args.shared.gate,
                                     args.shared.up, args.router.gate));
  const Tensor logits = context.TakeRows(max_rows, n_routed_experts);
  auto* routings = context.scratch.Take<reference::Routing>(max_rows);
  Experts routed(context, args.experts, max_rows * visits_per_row);
  Experts shared(context, args.shared, args.shared.absent() ? 0 : max_rows);
  if (context.scratch.measuring()) return;

  ForEachChunk(args.x.rows, kChunkRows, [&](int first_row, int count) {
    x.SetToNormalized(context.pool, args.norm, args.x.Rows(first_row, count));
    if (!args.experts.absent()) {
      RouteRows(context, args, x, first_row, logits, std::span(routings, count));
      routed.Assign(std::span(routings, count),
                    FetchStored(context, args, x, first_row, logits, std::span(routings, count)));
    }
    if (!args.shared.absent()) shared.AssignAll(count);

    const int num_shared_tasks = shared.num_hidden_tasks();
    context.pool.ParallelFor(num_shared_tasks + routed.num_hidden_tasks(), [&](int64_t task, int) {
      if (task < num_shared_tasks) return shared.ComputeHidden(x, task, args.swiglu_limit);
      routed.ComputeHidden(x, task - num_shared_tasks, args.swiglu_limit);
    });

    const int width = OutputColumnsPerTask(d, context.pool.num_threads());
    context.pool.ParallelFor(CeilDiv(d, width), [&](int64_t task, int) {
      const int col = task * width;
      const Tensor out = args.out.Rows(first_row, count).Cols(col, std::min(width, d - col));
      for (int row = 0; row < count && !args.accumulate; ++row) {
        std::ranges::fill(reference::RowOf(out, row), 0.0F);
      }
      shared.AddOutputs(col, out);
      routed.AddOutputs(col, out);
    });
  });
}

}  // namespace hadal::cpu
