#include "checkpoint/checkpoint.h"

#include <gtest/gtest.h>

#include <deque>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/testing/errors.h"
#include "base/testing/temp_folder.h"
#include "checkpoint/row_table.h"
#include "checkpoint/shards.h"
#include "checkpoint/testing/write_safetensors.h"

namespace hadal {
namespace {

using enum DType;

constexpr uint8_t kE4m3Two = 0x40;

class CheckpointTest : public testing::Test {
 protected:
  // A tensor that repeats `pattern`.
  template <typename T = uint8_t>
  StoredTensor Make(std::string name, DType dtype, Shape shape, std::vector<T> pattern = {0}) {
    int64_t size = ElementBytes(dtype);
    for (const int64_t extent : shape) size *= extent;
    const auto source = std::as_bytes(std::span(pattern));
    std::vector<std::byte>& bytes = storage.emplace_back(size);
    for (int64_t i = 0; i < size; ++i) bytes[i] = source[i % source.size()];
    return {std::move(name), dtype, std::move(shape), bytes};
  }

  Checkpoint Open() const { return Checkpoint(folder.path()); }

  Checkpoint Open(const std::vector<StoredTensor>& tensors) const {
    WriteSafetensors(file, tensors);
    return Open();
  }

  void WriteRaw(const std::string& header, size_t data_bytes) const {
    const uint64_t length = header.size();
    WriteFile(file, std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header +
                        std::string(data_bytes, '\0'));
  }

  void WriteIndex(std::string_view weight_map) const {
    WriteFile(folder.path() / kShardIndexFile, fmt::format(R"({{"weight_map": {}}})", weight_map));
  }

  TempFolder folder;
  std::filesystem::path file = folder.path() / "model.safetensors";
  std::deque<std::vector<std::byte>> storage;
};

float At(const StoredMatrix& matrix, int64_t row, int64_t col) {
  std::vector<float> values(matrix.cols);
  matrix.DecodeRow(row, values.data());
  return values[col];
}

TEST_F(CheckpointTest, ReadsEachFloatTypeAtAnyAlignment) {
  Checkpoint checkpoint = Open({Make("odd", kU8, {1}), Make<float>("f32", kF32, {1, 2}, {1.5F, -2}),
                                Make<uint16_t>("bf16", kBf16, {1, 2}, {0x3fc0, 0xc000}),
                                Make<uint16_t>("f16", kF16, {1, 2}, {0x3e00, 0xc000})});
  for (const char* name : {"f32", "bf16", "f16"}) {
    EXPECT_EQ(checkpoint.GetFloats(name, {1, 2}).ToFloats(), (std::vector<float>{1.5F, -2}));
    EXPECT_EQ(At(checkpoint.GetMatrix(name, 1, 2), 0, 1), -2) << name;
  }
  EXPECT_TRUE(FailsWith("odd: expected F32", [&] { checkpoint.GetFloats("odd", {1}); }));
}

TEST_F(CheckpointTest, IndicesAreRangeChecked) {
  Checkpoint checkpoint = Open({Make<int64_t>("wide", kI64, {2}, {3, 11}),
                                Make<int64_t>("huge", kI64, {1}, {int64_t{1} << 32}),
                                Make<int32_t>("negative", kI32, {2}, {0, -1})});
  const StoredTensor& wide = checkpoint.GetTensor("wide", {2});
  EXPECT_EQ(wide.ToIndices(12), (std::vector<int32_t>{3, 11}));
  EXPECT_TRUE(FailsWith("wide: element 1 is 11", [&] { wide.ToIndices(11); }));
  EXPECT_TRUE(FailsWith("huge: element 0", [&] { checkpoint.Find("huge")->ToIndices(12); }));
  EXPECT_TRUE(FailsWith("is -1", [&] { checkpoint.Find("negative")->ToIndices(12); }));
}

TEST_F(CheckpointTest, Fp8BlocksMultiplyByTheirScalesUpToPartialEdges) {
  Checkpoint checkpoint = Open({Make("v3.weight", kE4m3, {130, 136}, {kE4m3Two}),
                                Make<float>("v3.weight_scale_inv", kF32, {2, 2}, {1, 2, 4, 8}),
                                Make("v4.weight", kE4m3, {130, 136}, {kE4m3Two}),
                                Make("v4.scale", kE8m0, {2, 2}, {127, 128, 129, 130})});
  for (const char* name : {"v3.weight", "v4.weight"}) {
    const StoredMatrix matrix = checkpoint.GetMatrix(name, 130, 136);
    EXPECT_EQ(matrix.format, WeightFormat::kFp8Block);
    EXPECT_EQ(At(matrix, 127, 127), 2);
    EXPECT_EQ(At(matrix, 127, 128), 4);
    EXPECT_EQ(At(matrix, 128, 127), 8);
    EXPECT_EQ(At(matrix.Rows(128, 2).Cols(128, 8), 1, 7), 16);
  }
  checkpoint.CheckAllUsed();
}

TEST_F(CheckpointTest, Fp8ChannelsTakeAVectorOrAColumnOfScales) {
  for (const Shape& shape : {Shape{2}, Shape{2, 1}}) {
    Checkpoint checkpoint = Open({Make("w.weight", kE4m3, {2, 200}, {kE4m3Two}),
                                  Make<float>("w.weight_scale", kF32, shape, {3, 5})});
    const StoredMatrix matrix = checkpoint.GetMatrix("w.weight", 2, 200);
    EXPECT_EQ(matrix.format, WeightFormat::kFp8Channel);
    EXPECT_EQ(At(matrix, 0, 199), 6);
    EXPECT_EQ(At(matrix, 1, 0), 10);
  }
}

TEST_F(CheckpointTest, Mxfp4HasTheEvenColumnInTheLowNibble) {
  Checkpoint checkpoint =
      Open({Make("v4.weight", kI8, {1, 32}, {0xa1}), Make("v4.scale", kE8m0, {1, 2}, {128, 129}),
            Make("quark.weight", kU8, {1, 32}, {0xa1}),
            Make("quark.weight_scale", kU8, {1, 2}, {128, 129})});
  for (const char* name : {"v4.weight", "quark.weight"}) {
    const StoredMatrix matrix = checkpoint.GetMatrix(name, 1, 64);
    EXPECT_EQ(matrix.format, WeightFormat::kMxfp4);
    EXPECT_EQ(At(matrix, 0, 0), 1);
    EXPECT_EQ(At(matrix, 0, 1), -2);
    EXPECT_EQ(At(matrix.Cols(32, 32), 0, 1), -4);
  }
}

TEST_F(CheckpointTest, Nvfp4HasAScaleFor16ColumnsAndOneForTheTensor) {
  Checkpoint checkpoint = Open({Make("w.weight", kU8, {1, 32}, {0xa1}),
                                Make("w.weight_scale", kE4m3, {1, 4}, {kE4m3Two, 0x44, 0x01, 0x7e}),
                                Make<float>("w.weight_scale_2", kF32, {}, {0.25F}),
                                Make("w.input_scale", kF32, {}), Make("k_proj.k_scale", kF32, {})});
  const StoredMatrix matrix = checkpoint.GetMatrix("w.weight", 1, 64);
  EXPECT_EQ(At(matrix, 0, 0), 0.25);
  EXPECT_EQ(At(matrix, 0, 17), -0.75);
  EXPECT_EQ(At(matrix.Cols(32, 32), 0, 1), -0x1p-11);
  EXPECT_EQ(At(matrix, 0, 62), 56);
  EXPECT_NO_THROW(checkpoint.CheckAllUsed());
}

TEST_F(CheckpointTest, Fp8BlocksMayBe32Wide) {
  Checkpoint checkpoint = Open({Make("w.weight", kE4m3, {40, 64}, {kE4m3Two}),
                                Make("w.scale", kE8m0, {2, 2}, {127, 128, 129, 130})});
  const StoredMatrix matrix = checkpoint.GetMatrix("w.weight", 40, 64);
  EXPECT_EQ(matrix.format, WeightFormat::kFp8SmallBlock);
  EXPECT_EQ(At(matrix, 31, 31), 2);
  EXPECT_EQ(At(matrix, 31, 32), 4);
  EXPECT_EQ(At(matrix, 32, 31), 8);
  EXPECT_EQ(At(matrix.Rows(32, 8).Cols(32, 32), 7, 31), 16);
}

TEST_F(CheckpointTest, ATableIsReadRowByRowAndReportsAFileThatWasCut) {
  Checkpoint checkpoint = Open({Make("t.scale", kE8m0, {3, 2}, {127, 128, 129, 130, 131, 132}),
                                Make("t.weight", kE4m3, {3, 64}, {kE4m3Two})});
  RowTable table(checkpoint.GetRowTable("t.weight", 3, 64), 3, 64);
  checkpoint.CheckAllUsed();
  table.Open();
  std::vector<float> out(128);
  table.Read(std::vector{2, 0}, Tensor::Dense(out.data(), kF32, 1, 128));
  EXPECT_FALSE(table.TakeFailure());
  EXPECT_EQ((std::vector{out[0], out[63], out[64], out[127]}), (std::vector<float>{32, 64, 2, 4}));

  std::filesystem::resize_file(file, std::filesystem::file_size(file) - 1);
  table.StopKeepingRows();
  table.Read(std::vector{0, 2}, Tensor::Dense(out.data(), kF32, 1, 128));
  EXPECT_TRUE(
      table.TakeFailure().value_or("").ends_with("row 2 of a table: the file has been cut short"));
  EXPECT_FALSE(table.TakeFailure());
}

TEST_F(CheckpointTest, OtherFormatsAndShapesAreRefusedByName) {
  const StoredTensor fp8 = Make("w.weight", kE4m3, {64, 64});
  const StoredTensor fp4 = Make("w.weight", kU8, {64, 32});
  const std::vector<std::pair<std::string, std::vector<StoredTensor>>> cases = {
      {"w.weight: this tensor is missing", {Make("other", kF32, {1})}},
      {"w.weight: expected shape [64, 64], found [64, 8]", {Make("w.weight", kBf16, {64, 8})}},
      {"has no scale", {fp8}},
      {"yet has the scales", {Make("w.weight", kBf16, {64, 64}), Make("w.scale", kF32, {1, 1})}},
      {"w.scale: expected shape [1, 1]", {fp8, Make("w.scale", kF32, {3, 1})}},
      {"w.scale: expected shape [64, 2]", {fp4, Make("w.scale", kE8m0, {64, 1})}},
      {"no weight_scale_2", {fp4, Make("w.weight_scale", kE4m3, {64, 4})}},
      {"only NVFP4 has",
       {fp4, Make("w.scale", kE8m0, {64, 2}), Make("w.weight_scale_2", kF32, {})}},
      {"compressed-tensors' NVFP4", {fp4, Make("w.weight_global_scale", kF32, {})}},
      {"integer weights", {Make("w.weight", kI8, {64, 64}), Make("w.weight_scale", kF32, {64})}},
      {"AWQ or GPTQ", {Make("w.qweight", kI32, {64, 8})}},
  };
  for (const auto& refusal : cases) {
    EXPECT_TRUE(
        FailsWith(refusal.first, [&] { Open(refusal.second).GetMatrix("w.weight", 64, 64); }));
  }
}

TEST_F(CheckpointTest, ReportsTensorsThatNobodyAskedFor) {
  Checkpoint checkpoint = Open({Make("layers.6.a", kF32, {1}), Make("layers.61.a", kF32, {1})});
  checkpoint.Ignore("layers.6.");
  EXPECT_TRUE(checkpoint.Contains("layers.61.a"));
  EXPECT_TRUE(checkpoint.ContainsPrefix("layers.61."));
  EXPECT_FALSE(checkpoint.ContainsPrefix("layers.60."));
  EXPECT_TRUE(FailsWith("layers.61.a: the model has no use", [&] { checkpoint.CheckAllUsed(); }));
  checkpoint.GetTensor("layers.61.a", {1});
  checkpoint.CheckAllUsed();
}

TEST_F(CheckpointTest, FollowsTheIndexToScalesInAnotherShard) {
  WriteIndex(R"({"w.weight": "a.safetensors", "w.scale": "b.safetensors"})");
  WriteFile(folder.path() / "unlisted.safetensors", "ignored");
  const std::vector weight = {Make("w.weight", kE4m3, {8, 8}, {kE4m3Two})};
  WriteSafetensors(folder.path() / "a.safetensors", weight);
  EXPECT_TRUE(FailsWith("b.safetensors: this shard is missing", [&] { Open(); }));
  WriteSafetensors(folder.path() / "b.safetensors", weight);
  EXPECT_TRUE(FailsWith("w.weight is also in an earlier shard", [&] { Open(); }));
  WriteSafetensors(folder.path() / "b.safetensors",
                   std::vector{Make("w.scale", kE8m0, {1, 1}, {128})});
  EXPECT_EQ(At(Open().GetMatrix("w.weight", 8, 8), 7, 7), 4);
}

TEST_F(CheckpointTest, IndexCannotNameFilesOutsideTheFolder) {
  for (const char* entry : {R"("../x")", R"("/x")", R"("a/../../x")", R"("")", "7"}) {
    WriteIndex(fmt::format(R"({{"w": {}}})", entry));
    EXPECT_TRUE(FailsWith("inside the model's folder", [&] { Open(); })) << entry;
  }
}

TEST_F(CheckpointTest, OtherContainersAreRefusedByName) {
  EXPECT_TRUE(FailsWith("has no .safetensors files", [&] { Open(); }));
  WriteFile(folder.path() / "pytorch_model.bin", "");
  EXPECT_TRUE(FailsWith("PyTorch pickle", [&] { Open(); }));
  WriteFile(folder.path() / "model.onnx", "");
  EXPECT_TRUE(FailsWith("ONNX", [&] { Open(); }));
  WriteFile(file, "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_TRUE(FailsWith("model.safetensors: is a Git LFS pointer", [&] { Open(); }));
  WriteFile(file, "<html>Not found</html>");
  EXPECT_TRUE(FailsWith("is not a safetensors file", [&] { Open(); }));
}

TEST_F(CheckpointTest, MalformedHeadersAreRefused) {
  const auto entry = [](const char* name, const char* shape, const char* offsets) {
    return fmt::format(R"("{}": {{"dtype": "F32", "shape": [{}], "data_offsets": [{}]}})", name,
                       shape, offsets);
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"model.safetensors: has a gap of 4 bytes before a", entry("a", "3", "4, 16")},
      {"a gap of 4 bytes before b", entry("a", "1", "0, 4") + "," + entry("b", "2", "8, 16")},
      {"model.safetensors: has 8 trailing bytes", entry("a", "2", "0, 8")},
      {"has 16 trailing bytes", ""},
      {"a and b overlap", entry("a", "2", "0, 8") + "," + entry("b", "2", "4, 12")},
      {"a ends 4 bytes past the end", entry("a", "1", "16, 20")},
      {"does not match its 4 bytes", entry("a", "2", "0, 4")},
      {"does not match its 0 bytes", entry("a", "4294967296, 4294967296", "0, 0")},
      {"a start and an end", entry("a", "1", "4, 0")},
      {"'data_offsets' must be", entry("a", "1", "-4, 0")},
      {"'data_offsets' must be", entry("a", "1", "18446744073709551612, 0")},
      {"'shape' must be", entry("a", "1.5", "0, 4")},
      {"'dtype' must be", R"("a": null)"},
      {"a: has type F8_E5M2", R"("a": {"dtype": "F8_E5M2"})"},
      {"is not valid JSON", R"("a")"},
  };
  for (const auto& [message, entries] : cases) {
    WriteRaw("{" + entries + "}", 16);
    EXPECT_TRUE(FailsWith(message, [&] { Open(); }));
  }
  WriteRaw(R"({"__metadata__": {"format": "pt"}, )" + entry("empty", "0", "0, 0") + "}   ", 0);
  EXPECT_TRUE(Open().Contains("empty"));
}

TEST_F(CheckpointTest, EveryTruncationIsRefused) {
  Open({Make("a", kF32, {3}), Make("b", kBf16, {2, 2})});
  for (auto size = std::filesystem::file_size(file); size-- > 0;) {
    std::filesystem::resize_file(file, size);
    EXPECT_TRUE(FailsWith("model.safetensors: is truncated", [&] { Open(); })) << size;
  }
}

TEST_F(CheckpointTest, DamagedHeaderIsRefusedOrStaysReadable) {
  Open({Make("w.weight", kE4m3, {8, 8}), Make("w.scale", kF32, {1, 1})});
  const std::string good = ReadTextFile(file);
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 300; ++round) {
    std::string bytes = good;
    bytes[random() % good.rfind('}')] = "0189-,[]{}\""[random() % 11];
    WriteFile(file, bytes);
    try {
      At(Open().GetMatrix("w.weight", 8, 8), 7, 7);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 250);
}

// The resident part of the mapping of `path`.
int64_t ResidentKibibytes(const std::filesystem::path& path) {
  std::ifstream maps("/proc/self/smaps");
  std::string line;
  while (std::getline(maps, line) && !line.ends_with(path.native())) continue;
  while (std::getline(maps, line) && !line.starts_with("Rss:")) continue;
  return std::stoll(line.substr(4));
}

TEST_F(CheckpointTest, ReleaseFreesPagesAndKeepsTheDataReadable) {
  Checkpoint checkpoint = Open({Make<float>("w", kF32, {256, 1024}, {3})});
  const StoredMatrix matrix = checkpoint.GetMatrix("w", 256, 1024);
  for (int row = 0; row < matrix.rows; ++row) ASSERT_EQ(At(matrix, row, 0), 3);
  EXPECT_GE(ResidentKibibytes(file), 1024);
  checkpoint.Release(matrix);
  EXPECT_EQ(ResidentKibibytes(file), 0);
  EXPECT_EQ(At(matrix, 255, 1023), 3);
}

TEST_F(CheckpointTest, ReleaseLeavesOtherMemoryAlone) {
  const StoredTensor borrowed = Make<float>("w", kF32, {1 << 16}, {3});
  Open({borrowed}).Release(borrowed);
  EXPECT_EQ(borrowed.ToFloats(), std::vector<float>(1 << 16, 3));
}

}  // namespace
}  // namespace hadal
