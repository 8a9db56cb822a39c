// Estimates the chance that the next step needs each expert, from the steps so far.
//
// A score is a fading mean of an expert's use. How well scores foretell use is measured for each
// layer, and estimates are drawn towards the layer's mean by as much as they do not. So nothing
// stands out in a layer that routes evenly or by token ids, and a drafter that rests fades away.
#pragma once

#include <span>
#include <vector>

namespace hadal::experts {

class Popularity {
 public:
  struct Layer {
    int first = 0;  // Experts are numbered across the layers.
    int count = 0;
    float chance = 0;  // Of each of its experts, if routing is even.
    bool by_token_ids = false;
  };

  Popularity(std::span<const Layer> layers, int num_experts);

  // `weight` is 1 for a step that needed the expert.
  void Use(int expert, float weight);
  void Advance(int steps);

  void Estimate(std::span<float> chances) const;

  // What is worth keeping between runs. The second takes as many values, each from 0 to 1.
  std::span<const float> lasting() const { return lasting_; }
  void Restore(std::span<const float> lasting);

 private:
  struct Fit : Layer {
    float mean = 0;  // Of the scores.
    // Fading sums, over steps and experts, of a score's lead times its use, and times itself.
    float with_use = 0;
    float with_itself = 0;
  };

  float Score(int expert) const;

  std::vector<Fit> layers_;
  std::vector<int> layer_of_;
  std::vector<float> recent_;
  std::vector<float> lasting_;
};

}  // namespace hadal::experts
