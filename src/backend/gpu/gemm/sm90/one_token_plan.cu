#include <algorithm>
#include <utility>

#include "backend/gpu/gemm/sm90/one_token.h"
#include "backend/gpu/gemm/sm90/one_token_input.cuh"
#include "backend/gpu/gemm/unlike_pair.h"
#include "base/error.h"

namespace hadal::gpu::sm90 {
namespace {

using namespace one_token;

bool IsPlainExpert(const Gemm& gemm) {
  return gemm.weight.element != Element::kSplitF32 && gemm.weight.row_scales == nullptr &&
         !IsUnlikePair(gemm);
}

Layout LayoutFor(const PackedMatrix& weight) {
  if (weight.element == Element::kBlocks) {
    const bool translated = blocks::TypeOf(weight.format).table != blocks::Table::kNone;
    return translated ? Layout::kShuffledBytes : Layout::kBytes;
  }
  const bool is_bf16 = weight.element == Element::kBf16 || weight.element == Element::kE2m1;
  return is_bf16 ? Layout::kBf16 : Layout::kF16;
}

int ItemsOf(const Gemm& gemm) {
  return (gemm.routed() ? gemm.routing.count : gemm.weight.groups) * gemm.weight.strips();
}

// The jobs' extra items go to different blocks.
void AddJobs(std::span<const Gemm> gemms, int blocks, Job* jobs) {
  constexpr int kMostUnits = 4;
  int next_block = 0;
  for (const Gemm& gemm : gemms) {
    const PackedMatrix& weight = gemm.weight;
    const int strip_units = CeilDiv(weight.cols, UnitCols(weight.element));
    const int slices = CeilDiv(strip_units, std::min(kMostUnits, kSlotBytes / weight.unit_bytes));
    // Units of 64 columns come in twos, so no slice starts inside a record.
    *jobs = {.gemm = gemm,
             .strip_units = strip_units,
             .slice_units = CeilDiv(strip_units, slices),
             .strip_slices = Divisor::Of(slices),
             .strips = Divisor::Of(weight.strips()),
             .fewest = ItemsOf(gemm) / blocks,
             .extra = ItemsOf(gemm) % blocks,
             .first_extra = next_block,
             .book = BookRange::Of(weight)};
    next_block = (next_block + jobs++->extra) % blocks;
  }
}

int InputStride(const Gemm& gemm) {
  if (gemm.routed()) return gemm.routing.x_rows != nullptr ? 0 : static_cast<int>(gemm.x.stride);
  return gemm.weight.groups > 1 ? gemm.x_group_stride : 0;
}

// A block that leaves part of its SM free is not held up by the small kernels before and after it,
// nor they by it. With still fewer warps, decoding cannot hide the memory's latency.
constexpr int kBestWarps = 16;

class Planner {
 public:
  Planner(const Stream& stream, std::span<const Gemm> gemms)
      : plan_{.num_jobs = static_cast<int>(gemms.size())}, blocks_(stream.num_sms()) {
    HADAL_CHECK(gemms.size() <= kMaxJobs);
    AddJobs(gemms, blocks_, plan_.jobs);
    int most_slices = 0;
    int most_items = 0;
    for (int block = 0; block < blocks_; ++block) {
      int slices = 0;
      int items = 0;
      for (const Job& job : std::span(plan_.jobs, plan_.num_jobs)) {
        items += job.ShareOf(block, blocks_).count;
        slices += job.ShareOf(block, blocks_).count * job.item_slices();
      }
      most_slices = std::max(most_slices, slices);
      most_items = std::max(most_items, items);
    }

    // The slots get the room that the rest leaves.
    constexpr int kFewestWarps = 8;
    constexpr int kStaticBytes = sizeof(Plan) + 256;
    const Plan unplaced = plan_;
    Place(0, most_slices);
    const int room = static_cast<int>(stream.max_shared_bytes()) - kStaticBytes - shared_bytes_;
    // Each thread describes a slice, converts a few pieces of the input, and stores an output.
    const int fewest_threads =
        std::max({most_slices, CeilDiv(input_threads_, kInputPieces), most_items * kStripRows});
    const int fewest_warps = std::max(CeilDiv(fewest_threads, kWarpSize), kFewestWarps);
    warps_ =
        std::min({std::max(kBestWarps, fewest_warps), kMaxWarps, room / (kStages * kSlotBytes)});
    fits_ = warps_ >= fewest_warps;
    plan_ = unplaced;
    Place(warps_ * kStages * kSlotBytes, most_slices);
  }

  bool fits() const { return fits_; }

  void Run(Stream& stream) const {
    Launch(stream,
           {.grid = dim3(blocks_),
            .block = dim3(warps_ * kWarpSize),
            .shared_bytes = static_cast<size_t>(shared_bytes_),
            .stage = OpStage::kExperts},
           plan_);
  }

 private:
  int Take(size_t bytes) {
    return std::exchange(shared_bytes_, shared_bytes_ + RoundUp(static_cast<int>(bytes), 128));
  }

  // Lays out the shared memory that follows the slots.
  void Place(int slots_bytes, int most_slices) {
    shared_bytes_ = slots_bytes;
    input_threads_ = 0;
    plan_.sums_offset = Take(most_slices * kStripRows * sizeof(float));
    for (int i = 0; i < plan_.num_jobs; ++i) {
      PlaceInput(i);
      plan_.jobs[i].book_offset = Take(plan_.jobs[i].book.size * sizeof(uint32_t));
    }
  }

  // Jobs with the same single vector share its conversions.
  void PlaceInput(int index) {
    Job& job = plan_.jobs[index];
    const Input wanted = {
        .x = job.gemm.x.Row<Bf16>(0),
        .stride = InputStride(job.gemm),
        .cols = job.gemm.weight.cols,
        .vector_pieces = Divisor::Of(CeilDiv(job.gemm.weight.cols, kRecordCols) * kRecordPieces),
        .job = index};
    const Input& first = plan_.inputs[0];
    int vectors = 1;
    for (int block = 0; block < blocks_ && wanted.stride != 0; ++block) {
      vectors = std::max(vectors, job.ExpertsOf(block, blocks_).count);
    }
    if (index == 0 || first.x != wanted.x || first.stride + wanted.stride != 0) {
      plan_.inputs[plan_.num_inputs++] = wanted;
      input_threads_ += InputThreads(vectors, wanted.cols);
    }
    job.vector_bytes = wanted.stride != 0 ? VectorBytes(wanted.cols) : 0;
    Input& input = plan_.inputs[plan_.num_inputs - 1];
    int& offset = input.offsets[static_cast<int>(LayoutFor(job.gemm.weight))];
    if (offset == 0) offset = Take(vectors * VectorBytes(wanted.cols));
    job.input_offset = offset;
  }

  Plan plan_;
  int blocks_;
  int warps_ = 0;
  int input_threads_ = 0;
  int shared_bytes_ = 0;
  bool fits_ = false;
};

}  // namespace

bool RunOneToken(Stream& stream, std::span<const Gemm> first, std::span<const Gemm> second) {
  if (!std::ranges::all_of(first, IsPlainExpert) || !std::ranges::all_of(second, IsPlainExpert)) {
    return false;
  }
  const Planner gate_up(stream, first);
  const Planner down(stream, second);
  if (!gate_up.fits() || !down.fits()) return false;
  gate_up.Run(stream);
  down.Run(stream);
  return true;
}

}  // namespace hadal::gpu::sm90
