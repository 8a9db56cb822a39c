#include "model/model.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "checkpoint/metadata.h"
#include "checkpoint/row_table.h"
#include "model/engram/placement.h"
#include "model/network.h"
#include "model/routing_tape.h"

namespace hadal {
namespace {

void KeepFirstLayers(int num_layers, ModelConfig& config) {
  if (num_layers < 1 || num_layers > config.num_hidden_layers) {
    Fail(ErrorCode::kInvalidArgument, "cannot keep {} layers: the model has {}", num_layers,
         config.num_hidden_layers);
  }
  config.num_hidden_layers = num_layers;
  if (!config.v4.compress_ratios.empty()) config.v4.compress_ratios.resize(num_layers);
  for (int& layer : config.dspark.target_layer_ids) layer = std::min(layer, num_layers - 1);
}

}  // namespace

struct Model::State {
  Backend& backend;
  ModelOptions options;
  ModelConfig config;
  int stored_layers = 0;
  std::unique_ptr<WeightSource> source;
  Buffer weights, host_weights, activations;
  std::optional<RoutingTape> tape;
  std::unique_ptr<ExpertStore> store;
  std::optional<Builder> builder;
  Network network;
  ModelPlan plan;  // Apart from the network's, so that references to it outlast Load.
  bool count_experts = false;

  void Build() {
    builder.emplace(
        backend, config, options, *source,
        Builder::Memory{Arena(weights.get()), Arena(host_weights.get()), Arena(activations.get())},
        weights != nullptr ? options.communicator : nullptr);
    builder->set_tape(tape ? &*tape : nullptr);
    network = BuildNetwork(*builder, stored_layers);
  }

  void CheckRows(int64_t rows) const {
    HADAL_CHECK(rows <= options.max_tokens, "{} rows, planned for {}", rows, options.max_tokens);
  }

  Pass Begin(const Batch& batch, const int32_t* tokens, std::span<const int> group_rows) const {
    CheckRows(batch.num_tokens);
    return {.backend = backend,
            .batch = batch,
            .tokens = tokens,
            .count_experts = count_experts,
            .groups = {group_rows}};
  }
};

Model::Model(Backend& backend, const ModelOptions& options) : state_(new State{backend, options}) {
  HADAL_CHECK(options.max_tokens > 0);
  const ModelMetadata metadata(options.path);
  ModelConfig& config = state_->config = ReadModelConfig(metadata);
  state_->stored_layers = config.num_hidden_layers;
  if (options.num_layers != 0) KeepFirstLayers(options.num_layers, config);
  state_->source = OpenWeights(metadata, config, options.load_format);
  if (!options.use_vision || !state_->source->HasPrefix("vision.").value_or(true)) {
    config.vision.reset();
  }
  if (config.vision && options.image_max_tokens) {
    config.vision->geometry.max_image_tokens = *options.image_max_tokens;
  }
  if (!options.routing_traces.empty()) state_->tape.emplace(options.routing_traces, config);
  state_->Build();
  state_->plan = state_->network.plan;
}

Model::~Model() = default;

const ModelConfig& Model::config() const { return state_->config; }

const ModelPlan& Model::plan() const { return state_->plan; }

const ModelOptions& Model::options() const { return state_->options; }

std::vector<std::filesystem::path> Model::Files() const {
  std::vector<std::filesystem::path> files = state_->source->Files();
  const std::filesystem::path& path = state_->options.path;
  // Engram's classes come from the tokenizer.
  for (const std::filesystem::path& other :
       {path, path / "config.json", path / "hf_quant_config.json", path / "tokenizer.json"}) {
    std::error_code error;
    if (std::filesystem::is_regular_file(other, error) && std::ranges::count(files, other) == 0) {
      files.push_back(other);
    }
  }
  return files;
}

const RoutingTape* Model::tape() const { return state_->tape ? &*state_->tape : nullptr; }

void Model::Replan(const ModelOptions& options) {
  HADAL_CHECK(state_->weights == nullptr, "the model is already loaded");
  state_->options = options;
  state_->Build();
  state_->plan = state_->network.plan;
}

void Model::Load(const LoadProgress& progress) {
  HADAL_CHECK(state_->weights == nullptr, "the model is already loaded");
  HADAL_CHECK(state_->options.sharding.tp_size == 1 || state_->options.communicator != nullptr);
  state_->weights = state_->backend.Allocate(plan().weight_bytes, MemoryKind::kDevice);
  state_->activations = state_->backend.Allocate(plan().activation_bytes, MemoryKind::kDevice);
  if (plan().host_weight_bytes > 0) {
    state_->host_weights = state_->backend.Allocate(plan().host_weight_bytes, MemoryKind::kMapped);
  }
  state_->Build();
  state_->builder->weights().Load(progress);
  if (const EngramConfig& engram = config().v41.engram; plan().disk_table_bytes > 0) {
    state_->backend.ReserveNgramRows(
        int64_t{options().max_tokens} * engram.tables.front().hash.columns(), engram.head_dim);
  }
}

std::vector<std::span<std::byte>> Model::ActivationsBeyond(int rows) const {
  return state_->builder->ActivationsBeyond(rows);
}

void Model::OpenStore(ExpertStoreSpec spec, const std::filesystem::path& folder) {
  HADAL_CHECK(state_->weights != nullptr, "the model is not loaded yet");
  spec.layers = state_->network.plan.stored_layers;
  spec.max_tokens = state_->options.max_tokens * state_->options.sharding.dp_size;
  state_->source->LocateExperts(state_->builder->stored_weights(), folder, spec);
  state_->store = state_->backend.OpenExpertStore(spec);
  state_->builder->set_store(state_->store.get());
}

ExpertStore* Model::store() const { return state_->store.get(); }

std::string Model::PlaceTables(const TablePlacement& placement) {
  return PlaceRowTables(state_->builder->weights().tables(), placement);
}

void Model::BindCache(std::span<void* const> pools, std::span<void* const> rings) {
  HADAL_CHECK(state_->weights != nullptr, "the model is not loaded yet");
  state_->builder->caches().Bind(pools, rings);
}

void Model::Forward(const Batch& batch, const int32_t* tokens, std::span<const int> group_rows,
                    const RowNotes& notes) {
  Pass pass = state_->Begin(batch, tokens, group_rows);
  pass.notes = notes;
  const Network& network = state_->network;
  pass.backend.Embed({.table = network.vocabulary.embedding,
                      .tokens = tokens,
                      .out = pass.Rows(network.backbone->residual())});
  for (const ImageRows& rows : notes.images) {
    network.tower->Fill(pass.backend, rows, network.backbone->residual());
  }
  network.backbone->Forward(pass);
}

void Model::EncodeImage(const Image& image) {
  state_->network.tower->Show(state_->backend, image);
  state_->backend.Synchronize();
}

size_t Model::MeasureImageScratch() const {
  const auto& tower = state_->network.tower;
  return tower != nullptr ? tower->MeasureScratch(state_->backend) : 0;
}

void Model::Logits(const int32_t* rows, const Tensor& out) {
  state_->CheckRows(out.rows);
  const Network& network = state_->network;
  const Tensor gathered = network.gathered_rows.Rows(0, out.rows);
  state_->backend.CopyRows({.x = network.backbone->hidden(),
                            .out = gathered,
                            .count = static_cast<int>(out.rows),
                            .x_rows = rows});
  network.vocabulary.Logits(state_->backend, gathered, out);
}

void Model::LogitsOfRange(int first_row, const Tensor& out) {
  state_->CheckRows(first_row + out.rows);
  const Network& network = state_->network;
  network.vocabulary.Logits(state_->backend, network.backbone->hidden().Rows(first_row, out.rows),
                            out);
}

void Model::ExtendDrafter(const Batch& batch, const int32_t* next_tokens,
                          std::span<const int> group_rows) {
  HADAL_CHECK(state_->network.drafter != nullptr);
  state_->network.drafter->Extend(state_->Begin(batch, next_tokens, group_rows));
}

void Model::Draft(const DraftArgs& args) {
  const DrafterPlan& drafter = plan().drafter;
  HADAL_CHECK(args.num_drafts >= 1 && args.num_drafts <= drafter.max_drafts, "{} of {} drafts",
              args.num_drafts, drafter.max_drafts);
  HADAL_CHECK(args.logits.rows >= args.num_sequences * args.num_drafts);
  state_->CheckRows(args.num_sequences * drafter.rows_per_sequence);
  state_->network.drafter->Draft(state_->backend, args);
}

std::optional<std::string> Model::TakeReadFailure() {
  return state_->builder->weights().TakeReadFailure();
}

int64_t Model::TableBytesRead() const {
  int64_t bytes = 0;
  for (const auto& table : state_->builder->weights().tables()) bytes += table->bytes_read();
  return bytes;
}

void Model::StopKeepingTableRows() {
  for (const auto& table : state_->builder->weights().tables()) table->StopKeepingRows();
}

void Model::CountExperts(bool enabled) { state_->count_experts = enabled; }

std::vector<std::vector<int32_t>> Model::TakeExpertCounts() {
  HADAL_CHECK(state_->weights != nullptr, "the model is not loaded yet");
  const std::vector<int32_t*>& counters = state_->builder->expert_counters();
  std::vector<std::vector<int32_t>> counts(counters.size());
  for (size_t layer = 0; layer < counters.size(); ++layer) {
    if (counters[layer] == nullptr) continue;
    counts[layer].resize(plan().layers[layer].n_routed_experts);
    const size_t bytes = counts[layer].size() * sizeof(int32_t);
    state_->backend.Copy(counts[layer].data(), counters[layer], bytes);
    state_->backend.Zero(counters[layer], bytes);
  }
  state_->backend.Synchronize();
  return counts;
}

}  // namespace hadal
