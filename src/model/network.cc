#include "model/network.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"

namespace hadal {
namespace {

LayerSpec Described(const Builder& builder, LayerSpec layer) {
  builder.family().describe_layer(builder.config(), layer);
  return layer;
}

// Groups score different numbers of rows, so with several of them each rank needs the whole head.
Matrix DeclareHead(Builder& builder) {
  const ModelConfig& config = builder.config();
  const Sharding& sharding = builder.options().sharding;
  const MatrixPart whole = {builder.family().names.head, config.vocab_size, config.hidden_size};
  const WeightFormat format = builder.weights().source().FormatOf(whole, MatrixRole::kUnquantized);
  // No op takes the head's outputs in tiles, so only scale blocks and alignment limit its cut.
  const int granule = std::max(TraitsOf(format).scale_rows, 8);
  Slice rows = {0, config.vocab_size};
  if (sharding.tp_size > 1 && sharding.dp_size == 1) {
    if (config.vocab_size % (sharding.tp_size * granule) == 0) {
      rows = SliceOf(config.vocab_size, sharding.tp_size, sharding.rank);
    } else {
      builder.NoteSharding(
          fmt::format("a vocabulary of {} in blocks of {} cannot be cut {} ways, so the ranks "
                      "replicate the head",
                      config.vocab_size, granule, sharding.tp_size));
    }
  }
  return builder.weights().Sliced(whole, rows, MatrixRole::kUnquantized);
}

Vocabulary DeclareVocabulary(Builder& builder) {
  const ModelConfig& config = builder.config();
  const TensorNames& names = builder.family().names;
  WeightTable& weights = builder.weights();
  // A token reads one row of it, so it is the first thing to leave a device that is full.
  const bool on_host = builder.options().stores_experts && !config.tie_word_embeddings &&
                       !builder.backend().info().shares_host_memory;
  const MatrixPart table = {names.embedding, config.vocab_size, config.hidden_size};
  const Matrix embedding = on_host ? weights.LookupOnHost(table)
                                   : weights.Linear(table.module, config.vocab_size,
                                                    config.hidden_size, MatrixRole::kLookup);
  if (config.tie_word_embeddings) {
    weights.source().Skip(fmt::format("{}.", names.head));
    return {embedding, embedding, &builder.exchange()};
  }
  return {embedding, DeclareHead(builder), &builder.exchange()};
}

StackSpec BackboneSpec(Builder& builder, int stored_layers) {
  const ModelConfig& config = builder.config();
  const TensorNames& names = builder.family().names;
  StackSpec spec = {.final_norm = names.final_norm, .hc_head = "hc_head"};
  for (int index = 0; index < stored_layers; ++index) {
    const std::string name = fmt::format("{}.{}", names.layers, index);
    if (index < config.num_hidden_layers) {
      spec.layers.push_back(Described(builder, {.name = name, .index = index}));
    } else {
      builder.weights().source().Skip(name + ".");
    }
  }
  return spec;
}

// The drafter's layers that are to run. Derivatives drop these layers and keep announcing them, and
// DSpark's are not counted in the config, so the tensors decide where there are any.
std::vector<LayerSpec> DraftLayers(Builder& builder, int stored_layers) {
  const ModelConfig& config = builder.config();
  WeightSource& source = builder.weights().source();
  const bool dspark = config.dspark.block_size > 0;
  const int announced = dspark ? config.dspark.num_stages : config.num_nextn_predict_layers;
  std::vector<LayerSpec> layers;
  const auto name_layer = builder.family().name_drafter_layer;
  for (int i = 0; name_layer != nullptr; ++i) {
    const int index = stored_layers + i;
    const auto [name, proof] = name_layer(i, index, i < announced);
    if (!source.HasPrefix(proof).value_or(i < announced)) break;
    // The first MTP layer makes every draft.
    if (builder.options().use_drafter && announced > 0 && (dspark || i == 0)) {
      layers.push_back(Described(builder, {.name = name, .index = index, .drafter = true}));
    } else {
      source.Skip(name + ".");
    }
  }
  return layers;
}

// Call it once the backbone is declared, and before the drafter is.
int64_t StepWeightBytes(Builder& builder, const Vocabulary& vocabulary) {
  int64_t bytes = builder.weights().streamed_bytes();
  for (const LayerPlan& layer : builder.layer_plans()) {
    if (!builder.options().stores_experts) bytes -= layer.held_experts * layer.expert_bytes;
  }
  if (builder.config().tie_word_embeddings) {
    bytes += builder.backend().MatrixBytes(vocabulary.head.shape);
  }
  return bytes;
}

}  // namespace

Network BuildNetwork(Builder& builder, int stored_layers) {
  const ModelConfig& config = builder.config();
  Network network = {.vocabulary = DeclareVocabulary(builder),
                     .gathered_rows = builder.Activation("gathered rows", config.hidden_size)};
  const Family& family = builder.family();
  StackSpec spec = BackboneSpec(builder, stored_layers);
  network.backbone = family.build_stack(builder, spec);
  ModelPlan& plan = network.plan;
  plan.head_elements = int64_t{network.vocabulary.head.shape.rows} * config.hidden_size;
  plan.tail_tokens = network.backbone->tail_tokens();
  plan.step_weight_bytes = StepWeightBytes(builder, network.vocabulary);

  if (const std::vector<LayerSpec> layers = DraftLayers(builder, stored_layers); !layers.empty()) {
    network.drafter = family.build_drafter(builder, network.vocabulary, *network.backbone, layers);
    plan.drafter = network.drafter->plan();
    spec.layers.insert(spec.layers.end(), layers.begin(), layers.end());
  }
  if (config.vision) network.tower = std::make_unique<VisionTower>(builder);
  if (family.skip_unused != nullptr) {
    family.skip_unused(config, spec.layers, builder.weights().source());
  }
  builder.weights().source().CheckAllClaimed();

  plan.weight_bytes = builder.weights().bytes();
  plan.host_weight_bytes = builder.weights().host_bytes();
  plan.disk_table_bytes = builder.weights().disk_bytes();
  plan.activation_bytes = builder.activation_bytes();
  plan.pools = builder.caches().pool_plans();
  plan.rings = builder.caches().ring_plans();
  plan.layers = builder.layer_plans();
  plan.stored_layers = builder.stored_layers();
  plan.sharding_notes = builder.sharding_notes();
  return network;
}

}  // namespace hadal
