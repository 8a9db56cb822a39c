// What a layer's constructor declares its weights, caches and activations to.
//
// A network is built twice by the same code: first over arenas without memory, which checks the
// checkpoint and gives the plan, and then over the allocations that the plan asked for.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "backend/backend.h"
#include "model/architectures/family.h"
#include "model/arena.h"
#include "model/cache_table.h"
#include "model/config.h"
#include "model/exchange.h"
#include "model/model.h"
#include "model/weights/weight_table.h"

namespace hadal {

// What the layers need to enqueue one pass over a batch.
struct Pass {
  Backend& backend;
  const Batch& batch;
  const int32_t* tokens = nullptr;  // [batch.num_tokens]
  bool count_experts = false;
  GroupRows groups;
  RowNotes notes;
  int first_row = 0;  // Of the activations.

  // The part of an activation that this batch uses. An absent one stays absent.
  Tensor Rows(const Tensor& activation) const {
    return activation.Rows(first_row, batch.num_tokens);
  }
};

class Builder {
 public:
  struct Memory {
    Arena weights;
    Arena host_weights;
    Arena activations;
  };

  // Borrows all but `memory`.
  Builder(Backend& backend, const ModelConfig& config, const ModelOptions& options,
          WeightSource& source, const Memory& memory, Communicator* communicator = nullptr);

  const Backend& backend() const { return backend_; }
  const ModelConfig& config() const { return config_; }
  const Family& family() const { return FamilyOf(config_.architecture); }
  const ModelOptions& options() const { return options_; }
  WeightTable& weights() { return weights_; }
  CacheTable& caches() { return caches_; }
  const Exchange& exchange() const { return exchange_; }

  // `module`.weight as the gain of an RMS norm.
  Norm RmsNorm(const std::string& module, int width);
  Rope Rotary(const RopeConfig& rope, int width);

  // Whether values are to be rounded to the formats that the model was trained with.
  bool RoundsAsInTraining() const;
  // `packed`, or the plain format, as the options ask and the back end allows.
  CacheFormat ChooseCacheFormat(CacheFormat packed) const;
  CacheFormat PlainCacheFormat() const;

  // [max_tokens, cols]. Declarations with the same name, width and type share their memory, so a
  // layer's temporaries cost nothing after the first layer.
  Tensor Activation(std::string_view name, int cols);
  Tensor Activation(std::string_view name, int cols, DType dtype);
  // [max_tokens] of i32, shared likewise.
  int32_t* RowValues(std::string_view name);
  // Memory that is not shared.
  Tensor Rows(int64_t rows, int cols, DType dtype);
  std::vector<std::span<std::byte>> ActivationsBeyond(int rows) const;
  int64_t activation_bytes() const { return activations_.used_bytes(); }

  // Starts the plan's entry for a layer; its parts fill in layer_plan().
  void BeginLayer(const LayerSpec& layer);
  LayerPlan& layer_plan() { return layer_plans_.back(); }
  const std::vector<LayerPlan>& layer_plans() const { return layer_plans_; }
  // Of the current layer.
  const MoeConfig& moe() const {
    return layer_plans_.back().drafter ? config_.drafter_moe : config_.moe;
  }
  // Declares a projection of the current layer's attention, and notes its format in the plan.
  Matrix AttentionLinear(const std::string& module, int rows, int cols,
                         MatrixRole role = MatrixRole::kLinear);
  // Likewise for one that is cut by heads: by its rows, or by its columns if it is kBranchOutput.
  Matrix AttentionLinear(const MatrixPart& whole, Slice slice,
                         MatrixRole role = MatrixRole::kLinear);

  // The finest cut among the ranks of a group that `allows` takes. `limit` names what may forbid
  // one.
  HeadCut CutHeads(std::string_view limit, const std::function<bool(int ways)>& allows);
  // Adds to the plan's sharding_notes, once.
  void NoteSharding(const std::string& note);
  const std::vector<std::string>& sharding_notes() const { return sharding_notes_; }

  // [n_routed_experts] zeros for the current layer.
  int32_t* ExpertCounters();
  // For each layer; null for a dense one.
  const std::vector<int32_t*>& expert_counters() const { return expert_counters_; }

  // Gives routed experts to the store, and returns their layer's number there.
  int StoreExperts(StoredLayer layer, FfnWeights weights);
  const std::vector<StoredLayer>& stored_layers() const { return stored_layers_; }
  const std::vector<FfnWeights>& stored_weights() const { return stored_weights_; }
  ExpertStore* store() const { return store_; }  // Null until it is opened.
  void set_store(ExpertStore* store) { store_ = store; }

  const RoutingTape* tape() const { return tape_; }
  void set_tape(const RoutingTape* tape) { tape_ = tape; }

 private:
  Backend& backend_;
  const ModelConfig& config_;
  const ModelOptions& options_;
  WeightTable weights_;
  CacheTable caches_;
  Arena activations_;
  std::map<std::tuple<std::string, int, DType>, Tensor> named_activations_;
  std::vector<LayerPlan> layer_plans_;
  std::vector<int32_t*> expert_counters_;
  std::vector<StoredLayer> stored_layers_;
  std::vector<FfnWeights> stored_weights_;
  ExpertStore* store_ = nullptr;
  const RoutingTape* tape_ = nullptr;
  std::vector<std::string> sharding_notes_;
  Exchange exchange_;  // Last, since it declares activations.
};

// Adds the matrix's format to a list of distinct ones.
void NoteFormat(const Matrix& matrix, std::vector<WeightFormat>& formats);

}  // namespace hadal
