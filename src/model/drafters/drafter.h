// A small network that guesses the tokens after the next one. It keeps a cache of its own, and
// shares the backbone's embedding and head.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "model/builder.h"
#include "model/layers/stack.h"
#include "model/model.h"

namespace hadal {

class Drafter {
 public:
  virtual ~Drafter() = default;

  virtual DrafterPlan plan() const = 0;
  // As Model::ExtendDrafter; the pass's tokens are the next tokens.
  virtual void Extend(const Pass& pass) const = 0;
  virtual void Draft(Backend& backend, const DraftArgs& args) const = 0;
};

struct Vocabulary {
  Matrix embedding;
  Matrix head;  // Or this rank's rows of it.
  const Exchange* exchange = nullptr;

  void Logits(Backend& backend, const Tensor& hidden, const Tensor& out) const {
    exchange->Logits(backend, head, hidden, out);
  }
};

// MTP around the layer in `stack`, whose tensors start with `name`. The first projects the
// embedding and the state side by side; the second projects the embedding and each stream apart.
std::unique_ptr<Drafter> BuildJoinedMtp(Builder& builder, const std::string& name,
                                        const Vocabulary& vocabulary, const Stack& backbone,
                                        std::unique_ptr<Stack> stack);
std::unique_ptr<Drafter> BuildStreamMtp(Builder& builder, const std::string& name,
                                        const Vocabulary& vocabulary, const Stack& backbone,
                                        std::unique_ptr<Stack> stack);
std::unique_ptr<Drafter> BuildDspark(Builder& builder, const Vocabulary& vocabulary,
                                     Stack& backbone, const std::vector<LayerSpec>& stages);

// The decode rows that a drafter runs, and the tokens that it picks.
class DraftRows {
 public:
  explicit DraftRows(Builder& builder);

  struct Shape {
    int rows_per_sequence = 1;  // These are as in BuildRowsArgs.
    int first = 0;
    int position_shift = 0;
  };
  // Fills tokens() and the rest of the batch.
  Batch Build(Backend& backend, const DraftArgs& args, const Shape& shape) const;

  // Makes the best tokens of LogitsOf(args, draft) pending, and leaves them in picked().
  void Pick(Backend& backend, const DraftArgs& args, int draft) const;

  int32_t* tokens() const { return tokens_; }
  int32_t* picked() const { return picked_; }

 private:
  int32_t* tokens_;
  int32_t* slots_;
  int32_t* positions_;
  int32_t* offsets_;
  int32_t* picked_;
};

// The rows of args.logits that belong to one draft of every sequence.
Tensor LogitsOf(const DraftArgs& args, int draft);

}  // namespace hadal
