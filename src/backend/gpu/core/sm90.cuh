// Hopper's barriers, bulk copies and warpgroup matrix instructions. Only kernels in the sm90/
// folders include this, and they are compiled only for sm_90a.
#pragma once

#include <cstdint>

#include "backend/gpu/core/device.cuh"

namespace hadal::gpu::sm90 {

inline constexpr int kWarpgroupThreads = 128;

// An mbarrier in shared memory. A phase ends when its arrivals and its expected bytes are in.
class Barrier {
 public:
  // Follow with FenceAsyncProxy() and a block-wide barrier.
  __device__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  __device__ void ArriveExpecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's earlier CopyAsync16() calls have landed.
  __device__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }
  // Until the phase of this parity has ended. Parity 1 passes at once on a new barrier.
  __device__ void Wait(uint32_t parity) {
    uint32_t done;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, "
          "0, p; }"
          : "=r"(done)
          : "r"(address()), "r"(parity)
          : "memory");
    } while (!done);
  }
  __device__ uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// A place in a ring of stages, and the parity of the phase that fills it.
template <int kStages>
struct Cursor {
  __device__ void Advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }

  int stage = 0;
  uint32_t parity = 0;
};

// Tells the compiler that all lanes agree. Unless it knows that of every branch around a wgmma, it
// moves the operands' addresses to uniform registers one by one, with the tensor cores waiting.
__device__ inline int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ inline int WarpgroupIndex() { return Uniform(threadIdx.x / kWarpgroupThreads); }

// True in one lane. A producer's warp stays whole, since a lane that waits alone at a Barrier keeps
// asking, which takes issue slots from the consumers.
__device__ inline bool Elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// Copies a multiple of 16 bytes and counts them on `barrier`.
__device__ inline void CopyBulk(void* shared, const void* global, uint32_t bytes,
                                Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(SharedAddress(shared)),
      "l"(global), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// Orders this thread's ordinary shared-memory writes before the reads of wgmma and bulk copies.
__device__ inline void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A barrier among `threads` threads. Id 0 is __syncthreads().
__device__ inline void SyncNamed(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ inline void ArriveNamed(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int kRegisters>
__device__ inline void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ inline void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// An operand in shared memory as rows of 128 bytes, where 16-byte piece p of row r is stored at
// p ^ (r % 8), and each 8 rows start on a 1024-byte boundary. If K runs along the rows, step
// through it by moving `start` 32 bytes. If it runs across them (a transposed B), step by 16 rows,
// and give the distance to the next 64 columns as `block_stride_bytes`.
__device__ inline uint64_t SwizzledOperand(const void* start, uint32_t block_stride_bytes = 16) {
  return (SharedAddress(start) & 0x3ffff) >> 4 | uint64_t{block_stride_bytes >> 4} << 16 |
         uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}

// Before the first wgmma that uses registers which other instructions have touched.
__device__ inline void BeginWgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void CommitWgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kStillPending>
__device__ inline void AwaitWgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across BeginWgmma() or AwaitWgmma().
template <int kCount>
__device__ inline void PinRegisters(float (&d)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// d = a * b + (accumulate ? d : 0) for 64 x N, with N twice the size of `d`. Warp w of the
// warpgroup holds rows 16w to 16w + 15, and d[4j] to d[4j + 3] are MmaBf16's result for columns 8j
// to 8j + 7. K is 32 bytes. An A operand in registers is laid out as for MmaBf16.

#define HADAL_D8(i)                                                                           \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define HADAL_D32(i) HADAL_D8(i), HADAL_D8(i + 8), HADAL_D8(i + 16), HADAL_D8(i + 24)
#define HADAL_TENS(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define HADAL_FIRST30 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" HADAL_TENS(1) HADAL_TENS(2)
#define HADAL_FIRST60 HADAL_FIRST30 HADAL_TENS(3) HADAL_TENS(4) HADAL_TENS(5)
#define HADAL_FIRST120                                                                 \
  HADAL_FIRST60 HADAL_TENS(6) HADAL_TENS(7) HADAL_TENS(8) HADAL_TENS(9) HADAL_TENS(10) \
      HADAL_TENS(11)

// `flag` and `operands` name the inputs, whose numbers follow those of the accumulator.
#define HADAL_WGMMA(shape, flag, registers, operands)                                              \
  "{ .reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned." shape " {" registers \
  "}, " operands "; }"

#define HADAL_DEFINE_WGMMA(n, registers, i0, i1, i2, i3, i4, i5, i6, ...)                          \
  template <int kTransposeB = 0>                                                                   \
  __device__ inline void WgmmaBf16(float(&d)[n / 2], uint64_t a, uint64_t b, bool accumulate) {    \
    asm volatile(                                                                                  \
        HADAL_WGMMA("m64n" #n "k16.f32.bf16.bf16", i0, registers, i1 ", " i2 ", p, 1, 1, 0, " i3)  \
        : __VA_ARGS__                                                                              \
        : "r"(int{accumulate}), "l"(a), "l"(b), "n"(kTransposeB));                                 \
  }                                                                                                \
  template <int kTransposeB = 0>                                                                   \
  __device__ inline void WgmmaBf16(float(&d)[n / 2], const uint32_t(&a)[4], uint64_t b,            \
                                   bool accumulate) {                                              \
    asm volatile(HADAL_WGMMA("m64n" #n "k16.f32.bf16.bf16", i0, registers,                         \
                             "{" i1 "," i2 "," i3 "," i4 "}, " i5 ", p, 1, 1, " i6)                \
                 : __VA_ARGS__                                                                     \
                 : "r"(int{accumulate}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),       \
                   "n"(kTransposeB));                                                              \
  }                                                                                                \
  __device__ inline void WgmmaF16(float(&d)[n / 2], uint64_t a, uint64_t b, bool accumulate) {     \
    asm volatile(                                                                                  \
        HADAL_WGMMA("m64n" #n "k16.f32.f16.f16", i0, registers, i1 ", " i2 ", p, 1, 1, 0, 0")      \
        : __VA_ARGS__                                                                              \
        : "r"(int{accumulate}), "l"(a), "l"(b));                                                   \
  }                                                                                                \
  __device__ inline void WgmmaE4m3(float(&d)[n / 2], uint64_t a, uint64_t b, bool accumulate) {    \
    asm volatile(HADAL_WGMMA("m64n" #n "k32.f32.e4m3.e4m3", i0, registers, i1 ", " i2 ", p, 1, 1") \
                 : __VA_ARGS__                                                                     \
                 : "r"(int{accumulate}), "l"(a), "l"(b));                                          \
  }

HADAL_DEFINE_WGMMA(16, "%0,%1,%2,%3,%4,%5,%6,%7", "%8", "%9", "%10", "%11", "%12", "%13", "%14",
                   HADAL_D8(0))
HADAL_DEFINE_WGMMA(32, "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15", "%16", "%17", "%18",
                   "%19", "%20", "%21", "%22", HADAL_D8(0), HADAL_D8(8))
HADAL_DEFINE_WGMMA(64, HADAL_FIRST30 ",%30,%31", "%32", "%33", "%34", "%35", "%36", "%37", "%38",
                   HADAL_D32(0))
HADAL_DEFINE_WGMMA(96, HADAL_FIRST30 HADAL_TENS(3) ",%40,%41,%42,%43,%44,%45,%46,%47", "%48", "%49",
                   "%50", "%51", "%52", "%53", "%54", HADAL_D32(0), HADAL_D8(32), HADAL_D8(40))
HADAL_DEFINE_WGMMA(128, HADAL_FIRST60 ",%60,%61,%62,%63", "%64", "%65", "%66", "%67", "%68", "%69",
                   "%70", HADAL_D32(0), HADAL_D32(32))
HADAL_DEFINE_WGMMA(256, HADAL_FIRST120 ",%120,%121,%122,%123,%124,%125,%126,%127", "%128", "%129",
                   "%130", "%131", "%132", "%133", "%134", HADAL_D32(0), HADAL_D32(32),
                   HADAL_D32(64), HADAL_D32(96))

}  // namespace hadal::gpu::sm90
