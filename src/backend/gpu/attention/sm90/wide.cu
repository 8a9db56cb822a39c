// Shared-KV attention on tiles of 64 rows and 64 entries. The rows are a token's heads or, in
// dense MLA with fewer heads, those of neighbouring tokens.
//
// The 64 x 512 results take half of an SM's registers, so two warpgroups hold 256 columns each. The
// leader also computes the scores and the softmax, and hands the weights to the follower thread by
// thread. Tensor cores bound the speed, so the follower holds its product back until the leader is
// busy with the next softmax.
//
// A third warpgroup gathers the entries (gather.cuh). A block stays for one task after another, and
// that warpgroup finds the next and copies its queries while the other two finish the last. It is
// short of time there, so V4's norms of the queries fall to the follower, during the first scores.
#include <algorithm>

#include "backend/gpu/attention/sm90/kernels.h"
#include "backend/gpu/attention/sm90/wide_task.cuh"

namespace hadal::gpu::sm90 {
namespace {

using namespace wide;

// Named barriers: among the consumers,
constexpr int kFirstQueriesReady = 1;
constexpr int kWeightsReady = 2;
constexpr int kWeightsTaken = 3;      // Also: the next scores are on their way.
constexpr int kNormalizersReady = 4;  // Also: the last tile is no longer needed.
constexpr int kScalesReady = 5;
// and in the producer.
constexpr int kTicketDrawn = 6;

// Tasks are numbered by piece, and then by a unit's tiles of rows.
struct Tasks {
  CUtensorMap entries;  // If `boxed`.
  bool boxed;
  int row_tiles;
  int count;
  Reuse reuse;
  uint32_t* tickets;  // One of Stream::counters(). It deals those after each block's first.
};

__device__ int ConsumerThread() { return threadIdx.x % kWarpgroupThreads; }

template <typename Kind>
__device__ void AwaitHalf(Shared<Kind>& shared, int turn, int half) {
  shared.halves[half].Await(turn);
  if (!Kind::kPacked) FenceAsyncProxy();  // The copies could not.
}

// Starts the products of the queries with one half of a tile, or with some of its panels.
template <typename Kind>
__device__ void StartHalfScores(float (&scores)[kTileEntries / 2], Shared<Kind>& shared, int turn,
                                int half, int first_panel = 0, int end_panel = kEntryPanels<Kind>) {
  const uint64_t a = SwizzledOperand(shared.q);
  const uint64_t b = SwizzledOperand(shared.stages[turn % kStages]);
  BeginWgmma();
#pragma unroll
  for (int step = 4 * first_panel; step < 4 * end_panel; ++step) {
    if (HalfOf(step / 4) != half) continue;
    const int run = step / 4 * kRows * 8 + step % 4 * 2;  // Descriptors count in runs.
    WgmmaBf16(scores, a + run, b + run, step > 0);
  }
  CommitWgmma();
}

template <typename Kind>
__device__ void StoreHalf(const float (&out)[kHalfDim / 2], Shared<Kind>& shared,
                          const Splits& splits, const Task& task, int last_turn, int half) {
  // Each lane finds the place of one of the warp's rows.
  Bf16* const own =
      task.piece.Destination(splits, task.first_row + FirstWarpRow() + LaneIndex() % 16);
  StoreRows<!Kind::kPacked>(
      out, shared.stages[last_turn % kStages] + half * kHalfPanels, FirstWarpRow(), [&](int row) {
        auto* destination = reinterpret_cast<Bf16*>(
            __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), row % 16));
        return destination == nullptr ? nullptr : destination + half * kHalfDim;
      });
  __syncwarp();
  shared.halves[half].Release(last_turn);
}

// These two take the tiles from `turn` to `end`, which count over all of the block's tasks.
template <typename Kind>
__device__ void Lead(Shared<Kind>& shared, const SharedKvArgs& args, const Splits& splits,
                     int parity, int turn, int end) {
  const Task& task = shared.tasks[parity];
  const int row = FirstWarpRow() + LaneIndex() / 4;
  float scale[2] = {args.scale * kLog2E, args.scale * kLog2E};
  const auto await_scales = [&] {
    if constexpr (!Kind::kMla) {
      SyncNamed(kScalesReady, kConsumerThreads);
      scale[0] = shared.scales[row], scale[1] = shared.scales[row + 8];
    }
  };
  // A warp's rows are of one token.
  int visible = task.num_entries - (task.last_token - task.Token(args, row)) -
                task.piece.first_tile() * kTileEntries;
  RunningSoftmax softmax;
  if (!Kind::kMla && task.piece.first_tile() == 0) {
    const float* sinks = args.sinks + task.Head(args, row);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax.peak[half] = fmaxf(sinks[8 * half] * kLog2E, kNoScore);
      softmax.sum[half] = LaneIndex() % 4 == 0 ? 1 : 0;
    }
  }

  float out[kHalfDim / 2] = {};
  float scores[kTileEntries / 2];
  const auto start_scores = [&]() __attribute__((always_inline)) {
#pragma unroll
    for (int half = 0; half < kConsumers; ++half) {
      AwaitHalf(shared, turn, half);
      StartHalfScores(scores, shared, turn, half);
    }
  };
  const auto start_values = [&]() __attribute__((always_inline)) {
    PinRegisters(scores);
    if (turn + 1 == end && LaneIndex() == 0) shared.queries_free.Arrive();
    if (visible < kTileEntries) MaskScores(scores, visible, visible);
    float decay[2];
    softmax.Advance(scores, scale, decay, [&] { ScaleRows(out, decay); });
    uint32_t weights[kWeightSteps][4];
    PackOperands(scores, weights);
#pragma unroll
    for (int i = 0; i < kWeightSteps; ++i) {
      shared.weights[i][ConsumerThread()] = {weights[i][0], weights[i][1], weights[i][2],
                                             weights[i][3]};
    }
    if (LaneIndex() % 4 == 0) shared.decays[ConsumerThread() / 4] = {decay[0], decay[1]};
    ArriveNamed(kWeightsReady, kConsumerThreads);
    StartValues(out, weights, shared.stages[turn % kStages]);
  };
  if constexpr (Kind::kPacked) {
    for (const int first = turn; turn < end; ++turn, visible -= kTileEntries) {
      start_scores();
      turn > first ? SyncNamed(kWeightsTaken, kConsumerThreads) : await_scales();
      AwaitWgmma<0>();
      start_values();
      AwaitWgmma<0>();
      PinRegisters(out);
      if (turn + 1 < end) shared.halves[0].Release(turn);
    }
  } else {
    // This producer leaves enough registers to start the next scores right behind the values. Only
    // their first panel comes before the release, which the next copies wait for.
    start_scores();
    await_scales();
    AwaitWgmma<0>();
    for (; turn + 1 < end; ++turn, visible -= kTileEntries) {
      start_values();
      AwaitHalf(shared, turn + 1, 0);
      StartHalfScores(scores, shared, turn + 1, 0, 0, 1);
      AwaitWgmma<1>();
      shared.halves[0].Release(turn);
      StartHalfScores(scores, shared, turn + 1, 0, 1);
      AwaitHalf(shared, turn + 1, 1);
      StartHalfScores(scores, shared, turn + 1, 1);
      SyncNamed(kWeightsTaken, kConsumerThreads);
      AwaitWgmma<0>();
      PinRegisters(out);
    }
    start_values();
    AwaitWgmma<0>();
    PinRegisters(out);
  }

  float normalizer[2];
  float log_sum[2];
  softmax.Finish(normalizer, log_sum);
  if (LaneIndex() % 4 == 0) {
    shared.normalizers[parity][ConsumerThread() / 4] = {normalizer[0], normalizer[1]};
    task.piece.StoreLogSum(splits, task.first_row + row, log_sum[0]);
    task.piece.StoreLogSum(splits, task.first_row + row + 8, log_sum[1]);
  }
  SyncNamed(kNormalizersReady, kConsumerThreads);
  ScaleRows(out, normalizer);
  StoreHalf(out, shared, splits, task, end - 1, 0);
}

template <typename Kind>
__device__ void Follow(Shared<Kind>& shared, const SharedKvArgs& args, const Splits& splits,
                       int parity, int turn, int end) {
  const Task& task = shared.tasks[parity];
  if constexpr (!Kind::kMla) {
    FindScales(shared, args);
    ArriveNamed(kScalesReady, kConsumerThreads);
  }
  if (LaneIndex() == 0) shared.queries_free.Arrive();  // And so is the task before this.
  const Turn own_turn = Kind::kMla ? Turn{} : TurnOf(args.rope, task.last_position, LaneIndex());
  float out[kHalfDim / 2] = {};
  for (; turn < end; ++turn) {
    SyncNamed(kWeightsReady, kConsumerThreads);  // The leader has also seen the tile arrive.
    uint32_t weights[kWeightSteps][4];
#pragma unroll
    for (int i = 0; i < kWeightSteps; ++i) {
      reinterpret_cast<uint4&>(weights[i]) = shared.weights[i][ConsumerThread()];
    }
    const float2 decay = shared.decays[ConsumerThread() / 4];
    DecayRows(out, {decay.x, decay.y});
    if (turn + 1 < end) SyncNamed(kWeightsTaken, kConsumerThreads);
    StartValues(out, weights, shared.stages[turn % kStages] + kHalfPanels);
    AwaitWgmma<0>();
    PinRegisters(out);
    if (turn + 1 < end) shared.halves[1].Release(turn);
  }

  if constexpr (!Kind::kMla) {
#pragma unroll
    for (int j = 0; j < kRopeDim / 8; ++j) {
      const Turn turn = ShuffleTurn(own_turn, 4 * j + LaneIndex() % 4).Inverse();
      float(&block)[4] = ColumnBlock(out, (kHalfDim - kRopeDim) / 8 + j);
      turn.Apply(block[0], block[1]);
      turn.Apply(block[2], block[3]);
    }
  }
  SyncNamed(kNormalizersReady, kConsumerThreads);
  const float2 normalizer = shared.normalizers[parity][ConsumerThread() / 4];
  ScaleRows(out, {normalizer.x, normalizer.y});
  StoreHalf(out, shared, splits, task, end - 1, 1);
}

// Calls run(parity, first turn, end) for each task.
template <typename Kind, typename Run>
__device__ void Consume(Shared<Kind>& shared, const SharedKvArgs& args, Run run) {
  AwaitInputs();
  shared.task_ready.Wait(0);
  if (Uniform(shared.tasks[0].num_tiles) == 0) return;
  constexpr int kCount = kRows * kWarpSize / kConsumerThreads;
  const int first_row = (WarpIndex() - kWarpgroupWarps) * kCount;
  StartQueries<kCount>(shared, args, shared.tasks[0], first_row);
  FinishQueries<kCount, 0>(shared, args, shared.tasks[0], first_row);
  SyncNamed(kFirstQueriesReady, kConsumerThreads);
  for (int parity = 0, turn = 0;;) {
    const int tiles = Uniform(shared.tasks[parity].num_tiles);
    if (tiles == 0) return;
    run(parity, turn, turn + tiles);
    turn += tiles;
    parity ^= 1;
    shared.task_ready.Wait(parity);
  }
}

__device__ int LastToken(const SharedKvArgs& args, const Splits& splits, int unit) {
  return min((unit + 1) * splits.unit_tokens, args.rows.count) - 1;
}

// The producer warpgroup.
template <typename Kind>
class Producer {
 public:
  __device__ Producer(Shared<Kind>& shared, const SharedKvArgs& args, const Splits& splits,
                      const Tasks& tasks)
      : shared_(shared), args_(args), splits_(splits), tasks_(tasks) {}

  __device__ void Run() {
    for (int index = blockIdx.x, draws = 0; index < tasks_.count; ++draws) {
      Take(index / tasks_.row_tiles, index % tasks_.row_tiles * kRows);
      if (tasks_.count == gridDim.x) break;
      int& ticket = shared_.tickets[draws % 2];
      if (threadIdx.x == 0) ticket = ticket_;
      SyncNamed(kTicketDrawn, kWarpgroupThreads);
      index = gridDim.x + ticket;
    }
    AwaitRoom();
    if (threadIdx.x == 0) shared_.tasks[round_ % 2].num_tiles = 0;
    shared_.task_ready.Arrive();
    CommitCopies();
    AwaitCopies<0>();
  }

 private:
  static constexpr int kWarpRows = kRows / kWarpgroupWarps;

  __device__ void AwaitRoom() { shared_.queries_free.Wait((round_ + 1) % 2); }

  // The blocks of a unit read the same entries at about the same time. If each asked for all of
  // those in BF16, L2 would bound the speed. A lone block that reads in order needs no help.
  __device__ bool Prefetches(int first_row) const {
    if (Kind::kPacked) return LaneIndex() < kWarpRows;
    const bool pays = tasks_.reuse == Reuse::kRare || (tasks_.boxed && tasks_.row_tiles > 1);
    return pays && LaneIndex() * tasks_.row_tiles / kWarpRows == first_row / kRows;
  }

  __device__ void DrawTicket() {
    if (threadIdx.x == 0 && tasks_.count > gridDim.x)
      ticket_ = atomicInc(tasks_.tickets, tasks_.count - 1);
  }

  // Also draws the next ticket, early enough to hide the wait for it.
  __device__ void Take(int piece_id, int first_row) {
    Piece piece(splits_, piece_id, [&](int unit) -> int { return shared_.unit_tiles[unit]; });
    const int last_token = LastToken(args_, splits_, piece.unit());
    const EntryList<Kind> list(args_, last_token);
    if (!piece.Claim(CeilDiv(list.size(), kTileEntries))) {
      AwaitInputs();
      return DrawTicket();
    }
    const Task task = {.piece = piece,
                       .first_row = first_row,
                       .first_token = piece.unit() * splits_.unit_tokens,
                       .last_token = last_token,
                       .last_position = list.position(),
                       .num_entries = list.size(),
                       .num_tiles = piece.end_tile() - piece.first_tile()};
    if (round_ == 0) {
      Publish(task);
      if (const int index = piece.first_tile() * kTileEntries + threadIdx.x;
          index < piece.end_tile() * kTileEntries && !list.IsSelected(index)) {
        PrefetchEntry<Kind>(list.Entry(args_, index));
      }
      AwaitInputs();
    } else if (!Kind::kPacked) {
      StartLoading(task);
    } else if (threadIdx.x < kRows) {  // Unpacking the first tile must not wait for room.
      const int token = task.Token(args_, threadIdx.x);
      const int head = task.Head(args_, threadIdx.x);
      PrefetchBulk(args_.q.Row<Bf16>(token) + head * kLatentDim, kLatentDim * sizeof(Bf16));
      if (Kind::kMla) Prefetch(args_.q_rope.Row<Bf16>(token) + head * (kNopeDim + kRopeDim));
    }
    piece.Announce(splits_);
    TileGatherer<Kind> gatherer(args_, list, tasks_.reuse, Prefetches(first_row),
                                piece.first_tile(), piece.end_tile());
#pragma unroll 1
    for (bool needs_queries = round_ > 0; !gatherer.done(); needs_queries = false) {
      if (gatherer.at_last()) DrawTicket();
      gatherer.GatherNext(shared_.stages, shared_.halves, turn_++,
                          tasks_.boxed ? &tasks_.entries : nullptr);
      if (!needs_queries) continue;
      if (Kind::kPacked) StartLoading(task);
      CommitCopies();
      FinishQueries<kWarpRows, 1>(shared_, args_, task, FirstWarpRow());
      Publish(task);
    }
    ++round_;
  }

  __device__ void StartLoading(const Task& task) {
    AwaitRoom();
    StartQueries<kWarpRows>(shared_, args_, task, FirstWarpRow());
  }

  __device__ void Publish(const Task& task) {
    if (threadIdx.x == 0) shared_.tasks[round_ % 2] = task;
    shared_.task_ready.Arrive();
  }

  Shared<Kind>& shared_;
  const SharedKvArgs& args_;
  const Splits& splits_;
  const Tasks& tasks_;
  int round_ = 0;  // The tasks and the tiles so far.
  int turn_ = 0;
  int ticket_ = 0;  // In the first thread.
};

template <typename Kind>
__global__ void __launch_bounds__(kThreads, 1)
    WideKernel(const __grid_constant__ SharedKvArgs args, const __grid_constant__ Splits splits,
               const __grid_constant__ Tasks tasks) {
  extern __shared__ Panel<kRows> memory[];
  auto& shared = reinterpret_cast<Shared<Kind>&>(memory);
  AdmitNextKernel();
  if (threadIdx.x < kConsumers) shared.halves[threadIdx.x].Init(kWarpgroupThreads, 1);
  if (threadIdx.x == kWarpSize) {
    shared.task_ready.Init(kWarpgroupThreads);
    shared.queries_free.Init(kConsumerThreads / kWarpSize);
  }
  for (int unit = threadIdx.x; splits.even_pieces == 0 && unit < splits.units; unit += kThreads) {
    const int entries = EntryList<Kind>(args, LastToken(args, splits, unit)).size();
    shared.unit_tiles[unit] = min(CeilDiv(entries, kTileEntries), UINT16_MAX);
  }
  __syncthreads();
  if (const int warpgroup = WarpgroupIndex(); warpgroup == 0) {
    ShrinkRegisters<Kind::kPacked ? 128 : 112>();
    Producer<Kind>(shared, args, splits, tasks).Run();
  } else if (warpgroup == 1) {
    GrowRegisters<Kind::kPacked ? 200 : 216>();
    Consume(shared, args,
            [&](int parity, int turn, int end) { Lead(shared, args, splits, parity, turn, end); });
  } else {
    GrowRegisters<176>();
    Consume(shared, args, [&](int parity, int turn, int end) {
      Follow(shared, args, splits, parity, turn, end);
    });
  }
}

// Only in dense MLA is a token's list the start of the next token's.
int UnitTokens(const SharedKvArgs& args) {
  if (!args.is_mla() || !args.selection.absent() || args.heads >= kRows) return 1;
  const bool one_sequence = args.rows_per_sequence >= args.rows.count;
  return one_sequence ? std::min(args.rows.count, kRows / args.heads) : args.rows_per_sequence;
}

Reuse ReuseOf(const SharedKvArgs& args, int row_tiles) {
  // V4's unpacked entries are compressed, and so few enough to stay in L2.
  if (!args.selection.absent() && (args.is_mla() || !args.unpacked)) return Reuse::kRare;
  if (args.unpacked) return Reuse::kLikely;
  const bool has_one_reader =
      args.is_mla() && row_tiles == 1 && UnitTokens(args) == args.rows_per_sequence;
  return has_one_reader ? Reuse::kNone : Reuse::kLikely;
}

}  // namespace

bool PrefersWideTiles(const Stream& stream, const SharedKvArgs& args) {
  // Below this many products of a row and an entry for each SM, starting sooner counts for more.
  constexpr int64_t kMinPairsPerSm = 2048;
  // Where memory bounds a batch, most of a tile's rows may be empty.
  const bool streams = args.is_mla() && args.format == CacheFormat::kBf16 && args.rows.count > 4;
  const int least_rows = streams ? kRows / 4 : kRows / 2;
  if (args.heads % 16 != 0 || UnitTokens(args) * args.heads < least_rows) return false;
  return int64_t{args.rows.count} * args.heads * args.MaxEntries() >
         kMinPairsPerSm * stream.num_sms();
}

void AttendWide(Stream& stream, const SharedKvArgs& args) {
  Scratch scratch(stream);
  const int unit_tokens = UnitTokens(args);
  const int row_tiles = CeilDiv(unit_tokens * args.heads, kRows);
  const Splits splits = PlanSplits(scratch, {.out = args.out,
                                             .heads = args.heads,
                                             .unit_tokens = unit_tokens,
                                             .max_tiles = CeilDiv(args.MaxEntries(), kTileEntries),
                                             .blocks_per_piece = row_tiles,
                                             .resident_blocks = stream.num_sms()});
  HADAL_CHECK(splits.even_pieces > 0 || splits.units <= kMaxDealtUnits);
  // Chained products watch the first counters before they wait.
  Tasks tasks = {
      .boxed = args.is_mla() && args.format == CacheFormat::kBf16 && args.selection.absent(),
      .row_tiles = row_tiles,
      .count = splits.num_pieces * row_tiles,
      .reuse = ReuseOf(args, row_tiles),
      .tickets = reinterpret_cast<uint32_t*>(stream.counters()) + Stream::kNumCounters - 1};
  if (tasks.boxed && !stream.measuring()) {
    // The page table may name any page.
    tasks.entries = MapSwizzledBoxes(
        Tensor::Dense(args.paged.data, DType::kBf16, INT32_MAX, kLatentDim + kRopeDim),
        kTileEntries);
  }
  WithEntryKind(args, [&]<typename Kind>(Kind) {
    static_assert(sizeof(Shared<Kind>) <= 227 << 10);
    stream.Launch(WideKernel<Kind>,
                  {.grid = std::min(tasks.count, stream.num_sms()),
                   .block = kThreads,
                   .shared_bytes = sizeof(Shared<Kind>),
                   .stage = OpStage::kAttention},
                  args, splits, tasks);
  });
  MergeSplits(stream, splits);
}

}  // namespace hadal::gpu::sm90
