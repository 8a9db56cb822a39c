#include "engine/ranks/peers.h"

#include <algorithm>
#include <sstream>

#include "engine/ranks/wire.h"

namespace hadal {
namespace {

template <typename T>
std::string OrDefault(const std::optional<T>& value) {
  return value ? std::to_string(*value) : "left out";
}

// These two list, a line each, what ranks must share to enqueue the same collectives.
std::string DescribeFlags(const EngineOptions& options, const BackendInfo& backend) {
  return fmt::format(
      "version {}\n--device {}\n--dp {}\n--ep {}\n--load-format {}\n--chunked-prefill-size {}\n"
      "--max-running-requests {}\n--speculative-num-steps {}\n--cuda-graph-max-bs {}\n"
      "CUDA graphs {}\nshared-expert fusion {}\nprefix cache {}\n--simulate-acceptance {}\n{} "
      "routing traces\n--disk-cache {}\n--disaggregation-mode {}",
      HADAL_VERSION, backend.name, options.parallel.dp_size, options.parallel.ep_size,
      options.load_format == LoadFormat::kDummy ? "dummy" : "auto",
      OrDefault(options.chunked_prefill_size), OrDefault(options.max_running_requests),
      OrDefault(options.speculative_num_steps), OrDefault(options.cuda_graph_max_bs),
      options.cuda_graph, options.shared_experts_fusion, options.radix_cache,
      OrDefault(options.simulate_acceptance), options.routing_traces.size(),
      options.transfer.disk_cache.empty() ? "left out" : "given", NameOf(options.transfer.mode));
}

std::string DescribeModel(const Model& model) {
  const ModelConfig& config = model.config();
  const ModelPlan& plan = model.plan();
  std::string text = fmt::format(
      "architecture {}\n{} layers\nhidden size {}\nvocabulary {}\ndrafter {}\n{} bytes in a page",
      NameOf(config.architecture), config.num_hidden_layers, config.hidden_size, config.vocab_size,
      NameOf(plan.drafter.kind), plan.PageBytes());
  text += fmt::format("\nimages of up to {} tokens",
                      config.vision ? config.vision->geometry.max_image_tokens : 0);
  for (const LayerPlan& layer : plan.layers) {
    if (layer.n_routed_experts == 0) continue;
    text += fmt::format("\n{} experts in {} in {}", layer.n_routed_experts,
                        TraitsOf(layer.expert_formats.front()).name, layer.name);
  }
  return text;
}

// So that a broken network shows before the weights are read.
void TryCommunicator(Backend& backend, Communicator& communicator, int num_ranks) {
  const Buffer buffer = backend.Allocate(sizeof(int32_t), MemoryKind::kDevice);
  const Buffer result = backend.Allocate(sizeof(int32_t), MemoryKind::kStaging);
  const int32_t one = 1;
  backend.Copy(buffer.get(), &one, sizeof(one));
  communicator.AllReduce(Tensor::Dense(buffer.get(), DType::kI32, 1, 1));
  backend.Copy(result.get(), buffer.get(), sizeof(int32_t));
  backend.Synchronize();
  if (const int32_t sum = *reinterpret_cast<int32_t*>(result.get()); sum != num_ranks) {
    Fail(ErrorCode::kUnavailable, "a trial sum counted {} of {} ranks", sum, num_ranks);
  }
}

}  // namespace

std::unique_ptr<Communicator> LinkedPeers::Connect(const EngineOptions& options, Backend& backend) {
  RequireAlike(DescribeFlags(options, backend.info()));
  const RankLinks::TimeLimit limit(links_, "the first exchange between the ranks",
                                   options.parallel.connect_limit);
  std::unique_ptr<Communicator> communicator = devices_.NewCommunicator(backend, links_);
  TryCommunicator(backend, *communicator, links_.num_ranks());
  return communicator;
}

void LinkedPeers::RequireSameModel(const Model& model) { RequireAlike(DescribeModel(model)); }

void LinkedPeers::RequireAlike(const std::string& settings) const {
  const std::vector<std::string> all = links_.Share(settings);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all.front()) continue;
    std::istringstream first(all.front()), other(all[rank]);
    std::string wanted, found;
    while (std::getline(first, wanted) && std::getline(other, found) && wanted == found) {
    }
    Fail(ErrorCode::kInvalidArgument,
         "rank {} has {}, but rank 0 has {}; give every machine the same model and flags", rank,
         found, wanted);
  }
}

void LinkedPeers::AgreeOnLeast(std::span<int* const> values) {
  WireWriter own;
  for (const int* value : values) own.Put(*value);
  for (const std::string& message : links_.Share(own.bytes())) {
    WireReader other(message);
    for (int* value : values) *value = std::min(*value, other.Next<int>());
  }
}

std::vector<RankShare> LinkedPeers::GatherShares(const RankShare& own) {
  WireWriter writer;
  writer.Put(own.order);
  writer.PutArray(own.parts);
  std::vector<RankShare> shares;
  for (const std::string& message : links_.Share(writer.bytes())) {
    WireReader reader(message);
    reader.Get(shares.emplace_back().order);
    reader.GetArray(shares.back().parts);
  }
  return shares;
}

void LinkedPeers::CheckAlive() {
  if (links_.failed()) throw ConnectionLost();
}

}  // namespace hadal
