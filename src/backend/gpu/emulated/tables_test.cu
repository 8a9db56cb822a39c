// The tables of chips that we do not have: their check at start-up, and their plans.
#include <gtest/gtest.h>

#include <string>

#include "backend/gpu/gemm/cdna/kernels.h"
#include "backend/gpu/gemm/self_check.h"
#include "backend/gpu/gemm/tile_plan.h"

namespace hadal::gpu {
namespace {

struct Checked {
  ChipKernels kept;
  std::string log;
};

Checked Check(const ChipKernels& table) {
  Stream stream(PlannedDevice(), table);
  stream.Open();
  testing::internal::CaptureStderr();
  CheckChipKernels(stream);
  return {stream.chip(), testing::internal::GetCapturedStderr()};
}

Gemm ShortOfColumns(Gemm gemm) {
  gemm.weight.cols -= 8;
  return gemm;
}

TEST(SelfCheck, TakesOutOnlyTheKernelsThatDisagreeAndNamesThem) {
  ChipKernels table = sm89::kKernels;
  table.mxfp4_tiles = [](Stream& stream, const Gemm& gemm) {
    sm89::kKernels.mxfp4_tiles(stream, ShortOfColumns(gemm));
  };
  const auto [kept, log] = Check(table);
  EXPECT_EQ(kept.fp8_tiles, table.fp8_tiles);
  EXPECT_EQ(kept.mxfp4_tiles, nullptr);
  EXPECT_NE(log.find("kernel for MXFP4 got"), std::string::npos) << log;
}

TEST(SelfCheck, KeepsAmdsKernelsWithTheMatrixInstructionAsDocumented) {
  const auto [kept, log] = Check(cdna::kKernels);
  EXPECT_EQ(kept.run_gemms, cdna::kKernels.run_gemms);
  EXPECT_EQ(log, "");
}

TEST(SelfCheck, GivesAllProductsBackIfAmdsKernelsDisagree) {
  ChipKernels table = cdna::kKernels;
  table.run_gemms = [](Stream& stream, std::span<const Gemm> gemms) {
    const Gemm wrong = ShortOfColumns(gemms.front());
    cdna::kKernels.run_gemms(stream, {&wrong, 1});
  };
  const auto [kept, log] = Check(table);
  EXPECT_EQ(kept.takes_gemm, nullptr);
  EXPECT_EQ(kept.run_gemms, nullptr);
  EXPECT_NE(log.find("kernel for BF16 got"), std::string::npos) << log;
}

TEST(TilePlan, FitsAndFillsEachCard) {
  for (const tiles::Card card :
       {tiles::Card{48, 99 << 10}, {108, 163 << 10}, {132, 227 << 10}, {188, 99 << 10}}) {
    for (const WeightFormat format : {WeightFormat::kFp8Block, WeightFormat::kQ8Zero}) {
      for (const int rows : {512, 1024, 4096, 32768}) {
        const Gemm gemm = {.weight = Packed({{format, 1, rows, 4096}, nullptr}),
                           .x = Tensor::Dense(nullptr, DType::kBf16, 1024, 4096)};
        const tiles::Plan plan = tiles::PlanTiles(card, gemm, {.input_bytes = 256, .max_runs = 16});
        EXPECT_LE(plan.ring_bytes + plan.book_bytes, card.shared_bytes);
        EXPECT_GE(plan.token_tiles * plan.tokens, 1024);
        EXPECT_GE(plan.row_tiles * plan.warps * 2 * kStripRows, rows);
        EXPECT_GE(2 * plan.token_tiles * plan.row_tiles, card.num_sms) << rows;
        if (rows == 32768) EXPECT_EQ(plan.warps, tiles::kMaxWarps);
      }
    }
  }
}

}  // namespace
}  // namespace hadal::gpu
