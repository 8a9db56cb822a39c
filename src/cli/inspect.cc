#include "cli/inspect.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/create.h"
#include "base/error.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/metadata.h"
#include "checkpoint/shards.h"
#include "engine/run/decode_estimate.h"
#include "engine/run/memory_plan.h"
#include "model/model.h"

namespace hadal {
namespace {

void PrintFact(std::string_view name, std::string_view value) {
  fmt::print("{:<17}{}\n", name, value);
}

std::string NamesOf(const std::vector<WeightFormat>& formats) {
  std::vector<std::string> names;
  names.reserve(formats.size());
  for (const WeightFormat format : formats) names.emplace_back(TraitsOf(format).name);
  return fmt::format("{}", fmt::join(names, " and "));
}

std::string_view NameOf(CacheFormat format) {
  switch (format) {
    case CacheFormat::kF32:
      return "F32";
    case CacheFormat::kBf16:
      return "BF16";
    case CacheFormat::kIndexFp8:
      return "FP8 index keys";
    case CacheFormat::kIndexFp4:
    case CacheFormat::kKeyFp4:
      return "FP4 index keys";
    case CacheFormat::kEntryFp4:
      return "FP4 entries";
    case CacheFormat::kWindowFp8:
    case CacheFormat::kLatentFp8:
    case CacheFormat::kEntryFp8:
      break;
  }
  return "FP8 entries";
}

std::string Describe(const LayerPlan& layer) {
  const std::string attention =
      fmt::format("{} attention in {}", NameOf(layer.kind), NamesOf(layer.attention_formats));
  if (layer.n_routed_experts == 0) {
    return fmt::format("{}; dense in {}", attention, NamesOf(layer.shared_formats));
  }
  std::string text = fmt::format("{}; {} experts in {}", attention, layer.n_routed_experts,
                                 NamesOf(layer.expert_formats));
  if (layer.shared_formats.empty()) return text;
  return fmt::format("{}; shared experts in {}, {}", text, NamesOf(layer.shared_formats),
                     layer.fused ? "fused" : "not fused: " + layer.unfused_reason);
}

// Such as "0-2, 5, 7".
std::string Ranges(const std::vector<int>& numbers) {
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(numbers[first])
                                   : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return fmt::format("{}", fmt::join(ranges, ", "));
}

// Layers that are alike share an entry.
void PrintLayers(const std::vector<LayerPlan>& layers) {
  using Group = std::pair<std::string, std::vector<int>>;
  std::vector<Group> groups;
  for (int i = 0; i < std::ssize(layers); ++i) {
    const std::string text = (layers[i].drafter ? "drafter: " : "") + Describe(layers[i]);
    auto group = std::ranges::find(groups, text, &Group::first);
    if (group == groups.end()) group = groups.insert(group, {text, {}});
    group->second.push_back(i);
  }
  for (const auto& [text, numbers] : groups) {
    fmt::print("{} {}\n  {}\n", numbers.size() == 1 ? "layer" : "layers", Ranges(numbers), text);
  }
}

void PrintModel(const Model& model, std::string_view chat_format) {
  const ModelConfig& config = model.config();
  const DrafterPlan& drafter = model.plan().drafter;
  PrintFact("architecture",
            fmt::format("{}, {} layers, hidden size {}, {} heads, vocabulary {}",
                        NameOf(config.architecture), config.num_hidden_layers, config.hidden_size,
                        config.num_attention_heads, config.vocab_size));
  if (!config.v41.release.empty()) PrintFact("release", config.v41.release);
  PrintFact("trained context", fmt::format("{} tokens", config.max_position_embeddings));
  PrintFact("prompt format", chat_format);
  PrintFact("drafter", drafter.kind == DrafterKind::kNone
                           ? "none"
                           : fmt::format("{}, up to {} tokens a step", NameOf(drafter.kind),
                                         drafter.max_drafts));
}

std::string CacheFormatsOf(const ModelPlan& model) {
  std::vector<std::string> names;
  for (const PoolPlan& pool : model.pools) {
    const std::string name(NameOf(pool.format));
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

// With --gpu-memory or a GPU, the device is not the host.
int64_t HostBytesOf(const MemoryPlan& plan, const BackendInfo& backend) {
  return plan.host_weight_bytes + (backend.asynchronous ? 0 : plan.TotalBytes());
}

void PrintMemory(const MemoryPlan& plan, const ModelPlan& model, const BackendInfo& backend) {
  const TierPlan& tiers = plan.tiers;
  const auto experts = [&](int64_t bytes) {
    return fmt::format("{}, {:.1f}% of the routed experts", FormatBytes(bytes),
                       100.0 * std::min(bytes, tiers.ExpertBytes()) / tiers.ExpertBytes());
  };
  PrintFact("memory", fmt::format("{} planned, of {} free", FormatBytes(plan.TotalBytes()),
                                  FormatBytes(plan.free_bytes)));
  PrintFact("  weights", FormatBytes(plan.weight_bytes));
  if (plan.economy.stores_experts) PrintFact("  experts", experts(plan.expert_bytes));
  PrintFact("  activations",
            fmt::format("{}, for {} prompt tokens a step", FormatBytes(plan.activation_bytes),
                        plan.limits.max_prefill_tokens));
  PrintFact("  scratch", FormatBytes(plan.scratch_bytes + tiers.staging_bytes));
  PrintFact("  cache",
            fmt::format("{}, for {} tokens ({})", FormatBytes(plan.page_bytes),
                        int64_t{plan.cache.num_pages} * kPageTokens, CacheFormatsOf(model)));
  if (plan.ring_bytes > 0)
    PrintFact("  recent tokens", FormatBytes(plan.ring_bytes) + ", for all requests");
  if (backend.asynchronous) {
    PrintFact("RAM", fmt::format("{} planned, of {} free", FormatBytes(plan.host_weight_bytes),
                                 FormatBytes(plan.host_free_bytes)));
  }
  if (plan.host_weight_bytes > 0) PrintFact("host experts", experts(tiers.HostBytes()));
  if (plan.HostBytes() > 0) {
    PrintFact("host cache", fmt::format("up to {} more, for earlier conversations",
                                        FormatBytes(plan.HostBytes())));
  }
  if (tiers.UsesDisk()) PrintFact("left on the disk", experts(tiers.DiskBytes()));
  if (model.disk_table_bytes > 0) {
    PrintFact("Engram tables", FormatBytes(model.disk_table_bytes) + ", read from the disk");
  }
  PrintFact("requests at once", std::to_string(plan.limits.max_sequences));
  PrintFact("longest context", fmt::format("{} tokens", plan.limits.context_length));
}

void PrintEstimate(const DecodeEstimate& estimate, const MachineSpeeds& speeds, bool stored) {
  PrintFact("one token reads", fmt::format("{} of weights", FormatBytes(estimate.bytes_per_token)));
  PrintFact("decode", fmt::format("about {:.3g} tokens/s, estimated for one request without drafts",
                                  estimate.tokens_per_second));
  PrintFact("  assuming", speeds.source);
  if (!stored) return;
  PrintFact("",
            fmt::format("routing like V4-Flash's: {:.0f}% of choices in RAM, {:.1f}% on the disk",
                        100 * estimate.host_share, 100 * estimate.disk_share));
}

// Such as a lone config, or a Hub model that has not been downloaded.
bool LacksWeights(const std::filesystem::path& model) {
  if (FindGguf(model)) return false;
  if (!std::filesystem::is_directory(model)) return true;
  const std::vector<std::string> files = ListFolder(model);
  RefuseOtherContainers(model.string(), files);
  return std::ranges::none_of(
      files, [](const std::string& file) { return file.ends_with(".safetensors"); });
}

// The rank with the most weights sets the limits of all.
ModelOptions FullestRank(Backend& backend, ModelOptions options) {
  if (options.sharding.tp_size == 1) return options;
  std::vector<int64_t> bytes;
  for (int& rank = options.sharding.rank; rank < options.sharding.tp_size; ++rank) {
    bytes.push_back(Model(backend, options).plan().weight_bytes);
  }
  options.sharding.rank = std::ranges::max_element(bytes) - bytes.begin();
  return options;
}

void PrintRanks(const Sharding& sharding, const Model& model) {
  const ModelPlan& plan = model.plan();
  PrintFact(
      "ranks",
      fmt::format(
          "{}{}; the figures below are for one of the fullest", sharding.tp_size,
          sharding.dp_size > 1 ? fmt::format(" in {} attention groups", sharding.dp_size) : ""));
  for (const std::string& note : plan.sharding_notes) PrintFact("", note);
}

// What is known whether the model fits or not, and then the plan or why there is none.
struct Findings {
  const InspectOptions& options;
  const Backend& backend;
  const Model& model;
  std::optional<MemoryPlan> plan;
  std::string obstacle;
  MachineSpeeds speeds;
  DecodeEstimate estimate;

  void PrintText() const {
    PrintModel(model, options.chat_format);
    const ModelMetadata metadata(model.options().path);
    for (const std::string& note : metadata.Notes()) PrintFact("files", note);
    if (model.options().load_format == LoadFormat::kDummy && !metadata.gguf())
      PrintFact("weight formats", "as the config announces");
    if (options.download_bytes > 0) PrintFact("to download", FormatBytes(options.download_bytes));
    fmt::print("\n");
    PrintLayers(model.plan().layers);
    fmt::print("\n");
    PrintFact("device", backend.info().description);
    if (model.options().sharding.tp_size > 1) PrintRanks(model.options().sharding, model);
    if (!plan) return PrintFact("does not fit", obstacle);
    PrintMemory(*plan, model.plan(), backend.info());
    PrintEstimate(estimate, speeds, plan->economy.stores_experts);
  }

  // Bytes of the GPU are for each rank, and the others for the whole machine.
  void PrintJson() const {
    using Json = nlohmann::ordered_json;
    const int64_t ranks = options.engine.parallel.ranks_per_node();
    const auto planned = [&](const auto& value) { return plan ? Json(value()) : Json(); };
    const Json report = {
        {"fits", plan.has_value()},
        {"reason", plan ? Json() : Json(obstacle)},
        {"model_type", NameOf(model.config().architecture)},
        {"device", backend.info().description},
        {"context_length", planned([&] { return plan->limits.context_length; })},
        {"gpu_bytes",
         planned([&] { return backend.info().asynchronous ? plan->TotalBytes() : 0; })},
        {"host_bytes", planned([&] { return ranks * HostBytesOf(*plan, backend.info()); })},
        {"disk_bytes",
         planned([&] { return ranks * plan->tiers.DiskBytes() + model.plan().disk_table_bytes; })},
        {"download_bytes", options.download_bytes},
        {"decode_tokens_per_s", planned([&] { return estimate.tokens_per_second; })},
        {"decode_assumptions", planned([&] { return speeds.source; })},
        {"max_running_requests", planned([&] { return plan->limits.max_sequences; })},
        {"chunked_prefill_size", planned([&] { return plan->limits.max_prefill_tokens; })}};
    fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
  }
};

}  // namespace

void RunInspect(const InspectOptions& options) {
  EngineOptions engine = options.engine;
  engine.only_plans = true;
  if (LacksWeights(engine.model_path)) engine.load_format = LoadFormat::kDummy;
  const std::unique_ptr<Backend> backend = CreateBackend(engine.backend);
  Model model(*backend, FullestRank(*backend, ModelOptionsFor(engine, backend->info())));
  Findings findings = {options, *backend, model};
  try {
    findings.plan = PlanMemory(engine, *backend, model);
    findings.speeds = SpeedsOf(engine, *backend, *findings.plan);
    findings.estimate = EstimateDecode(model, *findings.plan, findings.speeds);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kOutOfMemory) throw;
    findings.plan.reset();
    findings.obstacle = error.what();
  }
  options.json ? findings.PrintJson() : findings.PrintText();
  if (!findings.plan) Fail(ErrorCode::kOutOfMemory, "the model does not fit");
}

}  // namespace hadal
