// One block for each SM multiplies its share of a token's experts.
//
// Speed: bound by reading weights, or for the smallest formats by decoding them. While the router
// works, the warps fetch the shared experts one after another, no faster than memory delivers: in
// a burst, the small kernels ahead would find their own loads queued behind it.
#include "backend/gpu/gemm/epilogue.cuh"
#include "backend/gpu/gemm/sm90/one_token_slices.cuh"

namespace hadal::gpu::sm90::one_token {
namespace {

// About 5 TB/s, in the SM's clock. Some blocks start late, so memory sees less.
constexpr float kCyclesPerByte = 1.98F / 5000;

// False, in all lanes, if the inputs are ready sooner.
__device__ bool SleepUntil(uint32_t start, float cycles, const volatile int* ready) {
  while (*ready == 0 && static_cast<uint32_t>(clock64()) - start < cycles) {
    __nanosleep(100);
  }
  return __shfl_sync(kAllLanes, *ready, 0) == 0;
}

// One row of an item, which a thread adds up and stores.
class Output {
 public:
  __device__ Output(const Plan& plan, int index) {
    int item = index / kStripRows;
#pragma unroll 1
    for (int i = 0; i < plan.num_jobs && item >= 0; ++i) {
      const Job& job = plan.jobs[i];
      const Share share = job.ShareOf(blockIdx.x, gridDim.x);
      first_sum_ += min(item, share.count) * job.item_slices() * kStripRows;
      if (item < share.count) Describe(job, share.first + item, index % kStripRows);
      item -= share.count;
    }
  }

  __device__ void Store(const float* sums, float swiglu_limit) const {
    if (target_ == nullptr) return;
    float gate = 0;
    float up = 0;
#pragma unroll 4
    for (int slice = 0; slice < slices_; ++slice) {
      gate += sums[first_sum_ + slice * kStripRows];
      if (gated_) up += sums[first_sum_ + (slices_ + slice) * kStripRows];
    }
    *target_ = __float2bfloat16(gated_ ? SwiGlu(float4{gate}, float4{up}, swiglu_limit).x : gate);
  }

 private:
  __device__ void Describe(const Job& job, int item, int strip_row) {
    const Gemm& gemm = job.gemm;
    const int expert = job.strips.Quotient(item);
    const int row = (item - expert * job.strips.value) * kStripRows + strip_row;
    if (row >= gemm.weight.rows) return;
    target_ = gemm.out.Row<Bf16>(0) + row +
              expert * (gemm.routed() ? gemm.out.stride : gemm.out_group_stride);
    first_sum_ += strip_row;
    slices_ = job.strip_slices.value;
    gated_ = gemm.gated();
  }

  Bf16* target_ = nullptr;
  int first_sum_ = 0;
  int slices_ = 0;
  bool gated_ = false;
};

// With fewer registers it spills, which costs a microsecond. With more, small kernels find no room.
__global__ void __maxnreg__(88) OneTokenKernel(const __grid_constant__ Plan given) {
  std::byte* const shared = DynamicShared<std::byte>();
  // The first read of each line of the parameters is slow, so all are read at once.
  __shared__ __align__(16) uint32_t plan_copy[sizeof(Plan) / 4];
  __shared__ int ready;
  for (int word = threadIdx.x; word < sizeof(Plan) / 4; word += blockDim.x)
    plan_copy[word] = reinterpret_cast<const uint32_t*>(&given)[word];
  if (threadIdx.x == 0) ready = 0;
  __syncthreads();
  const Plan& plan = *reinterpret_cast<const Plan*>(plan_copy);
  const int warps = blockDim.x / kWarpSize;
  const bool follows_router = !plan.jobs[plan.num_jobs - 1].gemm.routing.awaited;

#pragma unroll 1
  for (int index = 0; index < plan.num_jobs; ++index) {
    const Job& job = plan.jobs[index];
    job.book.CopyTo(reinterpret_cast<uint32_t*>(shared + job.book_offset));
  }
  CommitCopies();
  WarpSlices slices(plan, shared);
  // The first warp does not sleep, so that it can tell the others when the inputs are there.
  const uint32_t start = clock64();
  int fetched = 0;
#pragma unroll 1
  for (; fetched < min(slices.known(), kStages); ++fetched) {
    const int bytes_ahead = (fetched * warps + WarpIndex()) * gridDim.x * kSlotBytes;
    if (follows_router && WarpIndex() > 0 &&
        !SleepUntil(start, bytes_ahead * kCyclesPerByte, &ready))
      break;
    slices.Fetch(fetched, fetched);
  }
  const Output output(plan, threadIdx.x);
  InputPiece pieces[kInputPieces];
#pragma unroll
  for (int i = 0; i < kInputPieces; ++i) pieces[i] = InputPiece(plan, i * blockDim.x + threadIdx.x);
  AwaitInputs();
  if (threadIdx.x == 0) *static_cast<volatile int*>(&ready) = 1;
  // Admitting the next kernel only now is what lets it read the tiles at once.
  if (follows_router) AdmitNextKernel();

  const int4 tile = slices.LoadTile();
#pragma unroll
  for (InputPiece& piece : pieces) piece.Load();
  slices.ResolveTheRest(tile);
#pragma unroll 1
  for (int stage = fetched; stage < kStages; ++stage) slices.Fetch(stage, stage);
#pragma unroll 1
  while (!pieces[0].absent()) {
    pieces[0].Store(plan, shared);
#pragma unroll
    for (int i = 0; i < kInputPieces; ++i)
      pieces[i] = i + 1 < kInputPieces ? pieces[i + 1] : InputPiece();
  }
  AwaitCopies<kStages>();  // The books.
  __syncthreads();
  if (!follows_router) AdmitNextKernel();

  auto* sums = reinterpret_cast<float*>(shared + plan.sums_offset);
#pragma unroll 1
  for (int index = 0; index < slices.count(); ++index) {
    AwaitCopies<kStages - 1>();
    __syncwarp();  // Lanes read what other lanes copied.
    slices.Multiply(index, index % kStages, shared,
                    sums + (index * warps + WarpIndex()) * kStripRows);
    __syncwarp();
    slices.Fetch(index + kStages, index % kStages);
  }
  __syncthreads();
  output.Store(sums, plan.jobs[0].gemm.swiglu_limit);
}

}  // namespace

void Launch(Stream& stream, const LaunchShape& shape, const Plan& plan) {
  stream.Launch(OneTokenKernel, shape, plan);
}

}  // namespace hadal::gpu::sm90::one_token
