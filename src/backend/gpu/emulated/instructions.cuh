// The emulated GPU's twins of nvidia/instructions.cuh, which says what each does.
#pragma once

#include <array>
#include <cstring>

#include "backend/gpu/emulated/intrinsics.cuh"
#include "backend/gpu/emulated/matrices.h"

namespace hadal::gpu {

// Kernels do not overlap.
inline void AwaitInputs() { emulated::NoteAwaitedInputs(); }
inline void AdmitNextKernel() {}
inline void IncrementReleasing(uint32_t* counter) { ++*counter; }
inline uint32_t LoadAcquiring(const uint32_t* counter) {
  AwaitInputs();
  return *static_cast<const volatile uint32_t*>(counter);
}

inline uint32_t PickBytes(uint32_t low, uint32_t high, uint32_t selector) {
  if ((selector & 0x8888) != 0) __builtin_trap();
  return __byte_perm(low, high, selector);
}

inline float Exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float FastReciprocal(float value) { return 1 / value; }

// Its callers may rely on an earlier kernel's wait.
inline int4 LoadInOrder(const void* address) {
  AwaitInputs();
  return *static_cast<const int4*>(address);
}
inline void Prefetch(const void*) {}

template <typename T>
T* DynamicShared() {
  return reinterpret_cast<T*>(emulated::DynamicSharedBytes());
}

inline void Mma(emulated::Finish finish, float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                uint32_t b1, emulated::Site site) {
  emulated::MmaSlot slot = {std::to_array(d), std::to_array(a), {b0, b1}};
  emulated::MeetWarp(&slot, finish, site);
  std::memcpy(d, &slot.d, sizeof(d));
}
inline void MmaBf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, HADAL_SITE) {
  Mma(emulated::FinishMmaBf16, d, a, b0, b1, site);
}
inline void MmaF16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, HADAL_SITE) {
  Mma(emulated::FinishMmaF16, d, a, b0, b1, site);
}

inline void LoadSquares(emulated::Finish finish, uint32_t (&out)[4], const void* row,
                        emulated::Site site) {
  emulated::RequireShared(row, 16, site);
  emulated::LoadSlot slot = {row};
  emulated::MeetWarp(&slot, finish, site);
  std::memcpy(out, &slot.out, sizeof(out));
}
inline void LoadMatrices(uint32_t (&out)[4], const void* row, HADAL_SITE) {
  LoadSquares(emulated::FinishLoad, out, row, site);
}
inline void LoadMatricesTransposed(uint32_t (&out)[4], const void* row, HADAL_SITE) {
  LoadSquares(emulated::FinishTransposedLoad, out, row, site);
}

inline uint32_t TransposeFragment(uint32_t fragment, HADAL_SITE) {
  emulated::MeetWarp(&fragment, emulated::FinishTranspose, site);
  return fragment;
}

inline void CopyAsync16(void* shared, const void* global, bool valid = true, HADAL_SITE) {
  emulated::StartCopy(shared, valid ? global : nullptr, 16, site);
}
inline uint64_t CachePolicy(bool) { return 0; }
inline void CopyAsync16With(uint64_t, void* shared, const void* global, HADAL_SITE) {
  emulated::StartCopy(shared, global, 16, site);
}
inline std::byte* HideFromAssembler(std::byte* shared) { return shared; }
inline void CopyAsync4(void* shared, const void* global, HADAL_SITE) {
  emulated::StartCopy(shared, global, 4, site);
}
inline void CommitCopies() { emulated::CloseCopyGroup(); }

template <int kStillPending>
void AwaitCopies() {
  emulated::LandCopies(kStillPending);
}

}  // namespace hadal::gpu
