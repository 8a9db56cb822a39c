#include "engine/run/rank.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "backend/host/machine.h"
#include "backend/host/socket_communicator.h"
#include "backend/nccl_communicator.h"
#include "base/log.h"
#include "engine/run/start_up.h"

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
      "CUDA graphs {}\nshared-expert fusion {}\nprefix cache {}",
      HADAL_VERSION, backend.name, options.parallel.dp_size, options.parallel.ep_size,
      options.load_format == LoadFormat::kDummy ? "dummy" : "auto",
      OrDefault(options.chunked_prefill_size), OrDefault(options.max_running_requests),
      OrDefault(options.speculative_num_steps), OrDefault(options.cuda_graph_max_bs),
      options.cuda_graph, options.shared_experts_fusion, options.radix_cache);
}

std::string DescribeModel(const Model& model) {
  const ModelConfig& config = model.config();
  const ModelPlan& plan = model.plan();
  std::string text = fmt::format(
      "architecture {}\n{} layers\nhidden size {}\nvocabulary {}\ndrafter {}\n{} bytes in a page",
      NameOf(config.architecture), config.num_hidden_layers, config.hidden_size, config.vocab_size,
      NameOf(plan.drafter.kind), plan.PageBytes());
  for (const LayerPlan& layer : plan.layers) {
    if (layer.n_routed_experts == 0) continue;
    text += fmt::format("\n{} experts in {} in {}", layer.n_routed_experts,
                        TraitsOf(layer.expert_formats.front()).name, layer.name);
  }
  return text;
}

}  // namespace

std::unique_ptr<Backend> RankDevices::NewBackend(const BackendOptions& options) const {
  return CreateBackend(options);
}

std::unique_ptr<Communicator> RankDevices::NewCommunicator(Backend& backend,
                                                           const RankLinks& links) const {
  const std::vector<const Socket*> sockets = links.Sockets(kDataChannel);
  if (dynamic_cast<StreamOwner*>(&backend) == nullptr) {
    return CreateSocketCommunicator(links.rank(), links.num_ranks(), sockets);
  }
  // The first machine's ranks take the interface on which rank 0 met the last one.
  const std::string own = sockets.back()->LocalInterface();
  const std::string first = links.Share(own.empty() ? "lo" : own).front();
  const auto share_id = [&](const NcclId& id) {
    WireWriter writer;
    writer.Put(id);
    return WireReader(links.Share(writer.bytes()).front()).Next<NcclId>();
  };
  return CreateNcclCommunicator(backend, {.rank = links.rank(),
                                          .num_ranks = links.num_ranks(),
                                          .network_interface = own.empty() ? first : own,
                                          .share_id = share_id});
}

BackendOptions BackendOptionsOfRank(const EngineOptions& options, int local_rank) {
  BackendOptions backend = options.backend;
  backend.gpu_index = local_rank;
  if (backend.num_threads == 0) {
    backend.num_threads = std::max(UsableCores() / options.parallel.ranks_per_node(), 1);
  }
  return backend;
}

Rank::Rank(std::unique_ptr<Backend> backend, const RankLinks& links)
    : links_(links), backend_(std::move(backend)) {}

Rank::~Rank() { FinishQueuedWork(*backend_); }

void Rank::Start(const EngineOptions& options, const RankDevices& devices) {
  ModelOptions model_options = ModelOptionsFor(options, backend_->info());
  RequireAlike(DescribeFlags(options, backend_->info()));
  communicator_ = devices.NewCommunicator(*backend_, links_);
  TryCommunicator();

  model_options.sharding.rank = links_.rank();
  model_options.communicator = communicator_.get();
  leads_group_ = model_options.sharding.rank_in_group() == 0;
  model_.emplace(*backend_, model_options);
  RequireAlike(DescribeModel(*model_));
  plan_ = PlanMemory(options, *backend_, *model_);
  AgreeOnLimits();
  if (links_.rank() == 0) {
    for (const std::string& note : model_->plan().sharding_notes) LogLine(LogLevel::kInfo, note);
    Log(LogLevel::kInfo, "memory of rank 0: {}", DescribeMemory(plan_));
  }

  store_.emplace(*backend_, plan_.layout, plan_.cache.num_pages + kReservedPages,
                 plan_.limits.max_sequences + 1);
  runner_.emplace(*backend_, *model_, plan_.limits,
                  MaxGraphSequences(options, backend_->info(), plan_.limits));
  backend_->ReserveScratch(plan_.scratch_bytes);
  model_->Load([this, log = LogLoadProgress()](int64_t loaded_bytes, int64_t total_bytes) {
    if (links_.failed()) throw ConnectionLost();
    if (links_.rank() == 0) log(loaded_bytes, total_bytes);
  });
  model_->BindCache(store_->pools(), store_->rings());
  backend_->Synchronize();
  links_.Share();
}

void Rank::RequireAlike(const std::string& settings) const {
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

// So that a broken network shows before the weights are read.
void Rank::TryCommunicator() {
  const Buffer buffer = backend_->Allocate(sizeof(int32_t), MemoryKind::kDevice);
  const Buffer result = backend_->Allocate(sizeof(int32_t), MemoryKind::kStaging);
  const int32_t one = 1;
  backend_->Copy(buffer.get(), &one, sizeof(one));
  communicator_->AllReduce(Tensor::Dense(buffer.get(), DType::kI32, 1, 1));
  backend_->Copy(result.get(), buffer.get(), sizeof(int32_t));
  backend_->Synchronize();
  if (const int32_t sum = *reinterpret_cast<int32_t*>(result.get()); sum != links_.num_ranks()) {
    Fail(ErrorCode::kUnavailable, "a trial sum counted {} of {} ranks", sum, links_.num_ranks());
  }
}

// Each rank has planned for itself, and less of anything still fits.
void Rank::AgreeOnLimits() {
  const std::array limits = {&plan_.limits.context_length,  &plan_.limits.max_sequences,
                             &plan_.limits.max_decode_rows, &plan_.cache.num_pages,
                             &plan_.cache.num_host_pages,   &plan_.cache.num_snapshots};
  WireWriter own;
  for (const int* limit : limits) own.Put(*limit);
  for (const std::string& message : links_.Share(own.bytes())) {
    WireReader other(message);
    for (int* limit : limits) *limit = std::min(*limit, other.Next<int>());
  }
  plan_.page_bytes = (plan_.cache.num_pages + kReservedPages) * plan_.layout.PageBytes();
}

std::optional<std::string> Rank::Obey(const std::string& order) {
  WireReader reader(order);
  const auto kind = reader.Next<OrderKind>();
  MoveRecorder::Replay(reader, *store_);
  switch (kind) {
    case OrderKind::kLaunch: {
      const Step step = steps_.Read(reader);
      in_flight_.push_back(OutputSizes::Of(step));
      runner_->Launch(step);
      break;
    }
    case OrderKind::kResume: {
      SampleMasks masks = runner_->BlankMasks();
      ReadMasks(reader, masks);
      runner_->Resume(masks);
      break;
    }
    case OrderKind::kWait:
      return Reply();
    case OrderKind::kStop:
      backend_->Synchronize();
      stopped_ = true;
      break;
  }
  return std::nullopt;
}

std::string Rank::Reply() {
  const StepOutput output = runner_->Wait();
  WireWriter reply;
  if (leads_group_) {
    WriteOutput(output, in_flight_.front(), plan_.limits.max_sequences + 1, reply);
  } else {
    WriteSamples(output, in_flight_.front(), reply);
  }
  in_flight_.pop_front();
  return reply.bytes();
}

}  // namespace hadal
