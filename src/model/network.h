// The whole of a model's computation: embedding, backbone, head and drafter.
#pragma once

#include <memory>

#include "model/builder.h"
#include "model/drafters/drafter.h"
#include "model/layers/stack.h"
#include "model/vision_tower.h"

namespace hadal {

struct Network {
  Vocabulary vocabulary;
  std::unique_ptr<Stack> backbone;
  std::unique_ptr<Drafter> drafter;    // May be null.
  std::unique_ptr<VisionTower> tower;  // Likewise.
  Tensor gathered_rows;                // [max_tokens, d], act
  ModelPlan plan;
};

// Declares everything to the builder, which must outlive the network. The builder's config may keep
// fewer layers than the checkpoint's `stored_layers`.
Network BuildNetwork(Builder& builder, int stored_layers);

}  // namespace hadal
