// Recorded routing, for measurements with random weights. The router still runs, but each token
// takes the experts of one row of a tape.
//
// A trace file is four bytes (first layer, layers, experts per token, wide), and then an expert for
// each token, layer and choice: one byte, or with `wide` 1 two, the low one first. The files, in
// order, make one lap. Playing that lap again would flatter any placement, so every further lap
// renumbers the experts. Prompts have laps of their own, so they tell nothing about the replies.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "model/config.h"

namespace hadal {

class RoutingTape {
 public:
  // Throws Error, naming the file, if one does not suit the model.
  RoutingTape(std::span<const std::filesystem::path> paths, const ModelConfig& config);

  int lap_tokens() const { return lap_tokens_; }
  // The first rows, which replies play in order.
  int decode_rows() const { return num_laps_ * lap_tokens_; }
  // The row of a prompt's token. Each prompt loops one lap, from a start of its own.
  int PromptRow(int64_t prompt_number, int position) const;

  // Whether any trace has the layer. The others route as their random routers do, evenly.
  bool Covers(int layer) const;
  int64_t table_values() const { return int64_t{2} * decode_rows() * top_k_; }
  // [rows, top_k]. A token whose own trace lacks the layer gets random experts.
  std::vector<int32_t> Table(int layer) const;

 private:
  struct Trace {
    int first_layer = 0;
    int num_layers = 0;
    int num_tokens = 0;
    std::vector<uint16_t> experts;

    bool Covers(int layer) const {
      return layer >= first_layer && layer < first_layer + num_layers;
    }
  };

  std::vector<Trace> traces_;
  int num_experts_;
  int top_k_;
  int lap_tokens_ = 0;
  int num_laps_ = 0;
};

}  // namespace hadal
