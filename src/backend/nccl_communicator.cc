#include "backend/nccl_communicator.h"

#include <dlfcn.h>

#include <cstdlib>
#include <string_view>

#include "base/error.h"

namespace hadal {
namespace {

// Values of nccl.h that have been fixed since NCCL 2.10.
constexpr int kNcclSuccess = 0;
constexpr int kNcclSum = 0;
constexpr int kNcclInt8 = 0;
constexpr int kNcclInt32 = 2;
constexpr int kNcclFloat32 = 7;
constexpr int kNcclBfloat16 = 9;

// The library stays open, since its threads may outlive a communicator.
class Nccl {
 public:
  explicit Nccl(const char* file) : library_(dlopen(file, RTLD_NOW | RTLD_LOCAL)) {
    if (library_ == nullptr) {
      Fail(ErrorCode::kUnavailable,
           "several GPUs need {}; install it, or add its folder to LD_LIBRARY_PATH ({})", file,
           dlerror());
    }
    Find(get_unique_id, "ncclGetUniqueId");
    Find(comm_init_rank, "ncclCommInitRank");
    Find(comm_abort, "ncclCommAbort");
    Find(all_reduce, "ncclAllReduce");
    Find(all_gather, "ncclAllGather");
    Find(get_error_string_, "ncclGetErrorString");
  }

  void Check(int result, std::string_view action) const {
    if (result == kNcclSuccess) return;
    Fail(ErrorCode::kUnavailable, "NCCL failed to {}: {}; NCCL_DEBUG=WARN shows more", action,
         get_error_string_(result));
  }

  int (*get_unique_id)(NcclId* id) = nullptr;
  int (*comm_init_rank)(void** comm, int num_ranks, NcclId id, int rank) = nullptr;
  int (*comm_abort)(void* comm) = nullptr;
  int (*all_reduce)(const void* in, void* out, size_t count, int type, int op, void* comm,
                    void* stream) = nullptr;
  int (*all_gather)(const void* in, void* out, size_t count, int type, void* comm,
                    void* stream) = nullptr;

 private:
  template <typename Function>
  void Find(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(dlsym(library_, name));
    if (function == nullptr) Fail(ErrorCode::kUnavailable, "{}", dlerror());
  }

  void* library_;
  const char* (*get_error_string_)(int result) = nullptr;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Backend& backend, const NcclOptions& options)
      : nccl_(backend.info().name == "hip" ? "librccl.so.1" : "libnccl.so.2"),
        stream_(dynamic_cast<StreamOwner&>(backend).native_stream()),
        rank_(options.rank) {
    NcclId id;
    if (rank_ == 0) nccl_.Check(nccl_.get_unique_id(&id), "start");
    nccl_.Check(nccl_.comm_init_rank(&comm_, options.num_ranks, options.share_id(id), rank_),
                "connect the GPUs");
  }

  // Unlike ncclCommDestroy, this waits for no other rank.
  ~NcclCommunicator() override { nccl_.comm_abort(comm_); }

  void AllReduce(const Tensor& x) override {
    HADAL_CHECK(x.stride == x.cols);
    const int type = x.dtype == DType::kBf16  ? kNcclBfloat16
                     : x.dtype == DType::kI32 ? kNcclInt32
                                              : kNcclFloat32;
    nccl_.Check(nccl_.all_reduce(x.data, x.data, x.rows * x.cols, type, kNcclSum, comm_, stream_),
                "sum");
  }

  void AllGather(void* blocks, size_t block_bytes) override {
    const std::byte* own = static_cast<std::byte*>(blocks) + rank_ * block_bytes;
    nccl_.Check(nccl_.all_gather(own, blocks, block_bytes, kNcclInt8, comm_, stream_), "gather");
  }

 private:
  Nccl nccl_;
  void* stream_;
  int rank_;
  void* comm_ = nullptr;
};

}  // namespace

std::unique_ptr<Communicator> CreateNcclCommunicator(Backend& backend, const NcclOptions& options) {
  constexpr int kKeepUsersValue = 0;
  if (!options.network_interface.empty()) {
    setenv("NCCL_SOCKET_IFNAME", ("=" + options.network_interface).c_str(), kKeepUsersValue);
  }
  // Its monitoring service would listen on a port of its own.
  setenv("NCCL_RAS_ENABLE", "0", kKeepUsersValue);
  // Its buffers must be there before memory is planned, and no step should wait for a connection.
  setenv("NCCL_RUNTIME_CONNECT", "0", kKeepUsersValue);
  return std::make_unique<NcclCommunicator>(backend, options);
}

}  // namespace hadal
