// Stands in for the sm90/ folders, in a build that is not for Hopper. Stream::hopper_kernels() is
// then false, so their kernels are never asked for.
#include "backend/gpu/attention/sm90/kernels.h"
#include "backend/gpu/gemm/sm90/fp8.h"
#include "backend/gpu/gemm/sm90/tiled.h"
#include "backend/gpu/indexer/scores.cuh"
#include "base/error.h"

namespace hadal::gpu::sm90 {
namespace {

[[noreturn]] void Absent() { Fail(ErrorCode::kInternal, "this build has no Hopper kernels"); }

}  // namespace

Fp8Input ConvertToFp8(Stream&, Scratch&, const Gemm&) { Absent(); }
void SkinnyGemm(Stream&, const Gemm&, const Fp8Input&) { Absent(); }
void ScaledGemm(Stream&, const Gemm&, const Fp8Input&) { Absent(); }
void TiledGemm(Stream&, const Gemm&) { Absent(); }

void MlaPrefill(Stream&, const FlashArgs&, const SegmentTable&) { Absent(); }
bool PrefersWideTiles(const Stream&, const SharedKvArgs&) { Absent(); }
void AttendWide(Stream&, const SharedKvArgs&) { Absent(); }

GatheredKeys TakeGatheredKeys(Scratch&, int64_t) { return {}; }
void ScorePrompt(Stream&, const int32_t*, int, const SelectEntriesArgs&, const GatheredKeys&,
                 RoundedQuery*, const Scores&) {
  Absent();
}

}  // namespace hadal::gpu::sm90
