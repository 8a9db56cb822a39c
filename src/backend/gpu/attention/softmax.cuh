// The running softmax of flash attention, in base 2.
#pragma once

#include "backend/gpu/core/device.cuh"

namespace hadal::gpu {

inline constexpr float kLog2E = 1.4426950408889634F;

// The maximum before any key. It is finite, so a row whose keys are all masked yields no NaN.
inline constexpr float kNoScore = -1e30F;

// An accumulator is a row of MmaBf16 results: d[4j] to d[4j + 3] are columns 8j to 8j + 7.
template <int kCount>
__device__ inline auto& ColumnBlock(float (&d)[kCount], int j) {
  return reinterpret_cast<float(&)[4]>(d[4 * j]);
}

// Which of its two rows a thread's d[i] is in.
__device__ constexpr int RowHalf(int i) { return i / 2 % 2; }

// Hides the columns from visible[half] on.
template <int kCount>
__device__ inline void MaskScores(float (&scores)[kCount], int visible_upper, int visible_lower) {
  const int own = 2 * (LaneIndex() % 4);
  const int visible[2] = {visible_upper - own, visible_lower - own};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i / 4 * 8 + i % 2 >= visible[RowHalf(i)]) scores[i] = -kInfinity;
  }
}

template <int kCount>
__device__ inline void ScaleRows(float (&d)[kCount], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) d[i] *= factors[RowHalf(i)];
}

template <int kCount>
__device__ inline void DecayRows(float (&d)[kCount], const float (&decay)[2]) {
  if (__any_sync(kAllLanes, decay[0] != 1 || decay[1] != 1)) ScaleRows(d, decay);
}

// An accumulator as the A operands of the next product, one for each 16 columns.
template <int kCount>
__device__ inline void PackOperands(const float (&d)[kCount], uint32_t (&a)[kCount / 8][4]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) a[i / 4][i % 4] = PackBf16(d[2 * i], d[2 * i + 1]);
}

// The state of a thread's two rows. Each of the four lanes of a row sums only its own columns.
struct RunningSoftmax {
  // Scores may exceed `peak` by this much, so that it seldom moves.
  static constexpr float kSlack = 6;

  // Turns scores into weights. What was accumulated so far must then be scaled by `decay`, which
  // is 1 in the whole warp unless `on_raise` is called.
  template <int kCount, typename OnRaise>
  __device__ HADAL_INLINE void Advance(float (&scores)[kCount], const float (&scale)[2],
                                       float (&decay)[2], OnRaise on_raise) {
    float top[2][2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float& own = top[RowHalf(i)][i % 2];
      own = i < 4 ? scores[i] : fmaxf(own, scores[i]);
    }
    const float highest[2] = {fmaxf(top[0][0], top[0][1]) * scale[0],
                              fmaxf(top[1][0], top[1][1]) * scale[1]};
    decay[0] = decay[1] = 1;
    if (__any_sync(kAllLanes, highest[0] > peak[0] + kSlack || highest[1] > peak[1] + kSlack)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float raised = fmaxf(WarpMax<4>(highest[half]), peak[half]);
        decay[half] = Exp2(peak[half] - raised);
        peak[half] = raised;
        sum[half] *= decay[half];
      }
      on_raise();
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = Exp2(fmaf(scores[i], scale[RowHalf(i)], -peak[RowHalf(i)]));
      sum[RowHalf(i)] += scores[i];
    }
  }

  __device__ void Finish(float (&normalizer)[2], float (&log_sum)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = WarpSum<4>(sum[half]);
      normalizer[half] = total > 0 ? __fdividef(1, total) : 0;
      log_sum[half] = peak[half] + __log2f(total);
    }
  }

  float peak[2] = {kNoScore, kNoScore};
  float sum[2] = {0, 0};
};

}  // namespace hadal::gpu
