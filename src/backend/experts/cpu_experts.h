// Runs experts on the CPU's threads, from weights in the GPU's layout. One thread at a time uses
// it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "backend/dense_ops.h"
#include "backend/experts/mailbox.h"
#include "backend/experts/phases.h"
#include "backend/experts/products.h"

namespace hadal::experts {

// A group is the place of an expert.
struct PackedFfn {
  PackedMatrix gate;
  PackedMatrix up;
  PackedMatrix down;

  // The slots of a store, given the matrices that an expert at place 0 would have.
  static PackedFfn OfSlots(const Ffn& at_zero, int64_t far_bytes);

  int64_t ExpertBytes() const;  // Without FP8's few scales.
  // A view of some hidden channels. The outputs of such parts add up to the whole's. `first` is a
  // multiple of 128, and so is `count` unless it reaches the end.
  PackedFfn Channels(int first, int count) const;
};

// Row r of a tile is its expert's FFN of token row_tokens[r].
struct ExpertJob {
  const PackedFfn* ffn = nullptr;
  float swiglu_limit = 0;
  std::span<const Tile> tiles;
  const int32_t* row_tokens = nullptr;
  int num_tokens = 0;
  const uint16_t* x = nullptr;           // [num_tokens, d], BF16
  uint16_t* out = nullptr;               // [rows, d], BF16
  int matrix_unit_rows = kNoMatrixUnit;  // As in TileCosts.
};

class CpuExperts final : private Phases::Work {
 public:
  // Makes room for jobs of these layers and sizes. The caller of Run is one of the threads.
  CpuExperts(std::span<const PackedFfn> layers, int max_tokens, int max_rows, int num_threads,
             const Products& products);

  std::string_view instruction_set() const { return products_.instruction_set; }

  bool TakesMatrixUnit(const PackedFfn& ffn) const;

  // Does not allocate or throw.
  void Run(const ExpertJob& job);
  // Its threads sleep until the next job.
  void Rest() { phases_.Rest(); }

 private:
  // Prepared inputs, on cache lines of their own.
  class Inputs {
   public:
    void Fit(const PackedMatrix& matrix, int rows);
    std::byte* Row(int row) { return lines_[row * row_lines_].bytes; }

   private:
    struct alignas(64) Line {
      std::byte bytes[64];
    };
    size_t row_lines_ = 0;
    std::vector<Line> lines_;
  };

  // Up to kMaxStripTokens rows of a tile.
  struct Block {
    int expert;
    int first_row;
    int rows;
    TileUnit* tokens;  // These two are null unless it goes to the matrix unit.
    TileUnit* hidden;
  };
  using BlockInputs = std::array<const std::byte*, kMaxStripTokens>;

  struct Sums;

  enum Phase { kPrepare, kGateAndUp, kDown };

  int NumTasks(int phase) const override;
  void RunTask(int phase, int task) override;
  std::span<const std::byte> FirstBytes(int phase, int task) const override;
  int TasksPerItem(int phase) const;

  void CutIntoBlocks();
  void PrepareToken(int token, int first_col);
  void PrepareBlock(const Block& block, int first_col);
  void GateAndUp(const Block& block, int first_strip);
  void Down(const Block& block, int first_strip);
  void Prepare(Element element, const float* values, int first, int count, std::byte* input) const;
  // One or two strips. `next` is what this thread reads after them.
  void Multiply(const PackedMatrix& matrix, int first_strip, int num_strips, const std::byte* next,
                const Block& block, const BlockInputs& inputs, Sums& sums) const;

  const Products& products_;
  Inputs tokens_;
  Inputs up_tokens_;  // Only if `up` takes them in another form than the gate.
  Inputs hidden_;
  ExpertJob job_;
  std::vector<Block> blocks_;
  // What the job's first phase prepares: tokens for vectors, then blocks for the matrix unit.
  int tokens_to_prepare_ = 0;
  int blocks_to_prepare_ = 0;
  std::unique_ptr<TileUnit[]> tile_units_;  // Blocks that find no room here take vectors.
  size_t num_tile_units_ = 0;
  Phases phases_;
};

// Bytes per second at which these threads read the memory, or up to 4 GiB of it.
double MeasureReadBandwidth(std::span<const std::byte> memory, int num_threads);

}  // namespace hadal::experts
