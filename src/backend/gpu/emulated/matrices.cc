#include "backend/gpu/emulated/matrices.h"

#include <cstring>

#include "backend/gpu/emulated/threads.h"
#include "base/numeric.h"

namespace hadal::gpu::emulated {
namespace {

template <float (*kWiden)(uint16_t)>
void MultiplyFragments(void* const* slots) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const MmaSlot& slot = *static_cast<MmaSlot*>(slots[lane]);
    for (int half = 0; half < 2; ++half) {
      const int k = lane % 4 * 2 + half;
      for (int i = 0; i < 4; ++i) {
        a[lane / 4 + i % 2 * 8][k + i / 2 * 8] = kWiden(slot.a[i] >> 16 * half);
      }
      for (int i = 0; i < 2; ++i) b[k + i * 8][lane / 4] = kWiden(slot.b[i] >> 16 * half);
    }
  }
  using Floats = float __attribute__((vector_size(16)));
  for (int row = 0; row < 16; ++row) {
    for (int quad = 0; quad < 2; ++quad) {
      Floats sums = {};
      for (int k = 0; k < 16; ++k) {
        Floats columns;
        std::memcpy(&columns, &b[k][4 * quad], sizeof(columns));
        sums += a[row][k] * columns;
      }
      for (int i = 0; i < 4; ++i) {
        static_cast<MmaSlot*>(slots[row % 8 * 4 + quad * 2 + i / 2])->d[row / 8 * 2 + i % 2] +=
            sums[i];
      }
    }
  }
}

// Eight rows of eight values, which are four lanes' words each.
using Square = std::array<std::array<uint16_t, 8>, 8>;

uint32_t WordOf(const Square& square, int lane, bool transposed) {
  const int row = lane / 4;
  const int col = lane % 4 * 2;
  return transposed ? square[col][row] | uint32_t{square[col + 1][row]} << 16
                    : square[row][col] | uint32_t{square[row][col + 1]} << 16;
}

void LoadSquares(void* const* slots, bool transposed) {
  for (int i = 0; i < 4; ++i) {
    Square square;
    for (int row = 0; row < 8; ++row) {
      std::memcpy(&square[row], static_cast<LoadSlot*>(slots[8 * i + row])->row, 16);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      static_cast<LoadSlot*>(slots[lane])->out[i] = WordOf(square, lane, transposed);
    }
  }
}

}  // namespace

void FinishMmaBf16(void* const* slots) { MultiplyFragments<Bf16ToFloat>(slots); }
void FinishMmaF16(void* const* slots) { MultiplyFragments<F16ToFloat>(slots); }

void FinishLoad(void* const* slots) { LoadSquares(slots, false); }
void FinishTransposedLoad(void* const* slots) { LoadSquares(slots, true); }

void FinishTranspose(void* const* slots) {
  Square square;
  for (int lane = 0; lane < kLanes; ++lane) {
    std::memcpy(&square[lane / 4][lane % 4 * 2], slots[lane], 4);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    *static_cast<uint32_t*>(slots[lane]) = WordOf(square, lane, true);
  }
}

}  // namespace hadal::gpu::emulated
