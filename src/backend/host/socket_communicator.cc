#include "backend/host/socket_communicator.h"

#include <cstdint>
#include <utility>

namespace hadal {
namespace {

// Rank 0 collects, in the order of the ranks, and hands out the result.
class SocketCommunicator final : public Communicator {
 public:
  SocketCommunicator(int rank, int num_ranks, std::vector<const Socket*> sockets)
      : rank_(rank), num_ranks_(num_ranks), sockets_(std::move(sockets)) {}

  void AllReduce(const Tensor& x) override {
    HADAL_CHECK(x.stride == x.cols && (x.dtype == DType::kF32 || x.dtype == DType::kI32));
    const size_t count = x.rows * x.cols;
    const size_t bytes = count * ElementBytes(x.dtype);
    if (rank_ != 0) {
      sockets_.front()->Send(x.data, bytes);
    } else if (x.dtype == DType::kF32) {
      AddOthers(x.Row<float>(0), count, floats_);
    } else {
      AddOthers(x.Row<int32_t>(0), count, integers_);
    }
    HandOut(x.data, bytes);
  }

  void AllGather(void* blocks, size_t block_bytes) override {
    const auto block = [&](int rank) {
      return static_cast<std::byte*>(blocks) + rank * block_bytes;
    };
    if (rank_ != 0) sockets_.front()->Send(block(rank_), block_bytes);
    for (int rank = 1; rank_ == 0 && rank < num_ranks_; ++rank) {
      sockets_[rank - 1]->Receive(block(rank), block_bytes);
    }
    HandOut(blocks, num_ranks_ * block_bytes);
  }

 private:
  template <typename T>
  void AddOthers(T* sums, size_t count, std::vector<T>& received) const {
    if (received.size() < count) received.resize(count);
    for (const Socket* socket : sockets_) {
      socket->Receive(received.data(), count * sizeof(T));
      for (size_t i = 0; i < count; ++i) sums[i] += received[i];
    }
  }

  void HandOut(void* data, size_t bytes) const {
    if (rank_ != 0) return sockets_.front()->Receive(data, bytes);
    for (const Socket* socket : sockets_) socket->Send(data, bytes);
  }

  int rank_;
  int num_ranks_;
  std::vector<const Socket*> sockets_;
  std::vector<float> floats_;
  std::vector<int32_t> integers_;
};

}  // namespace

std::unique_ptr<Communicator> CreateSocketCommunicator(int rank, int num_ranks,
                                                       std::vector<const Socket*> sockets) {
  return std::make_unique<SocketCommunicator>(rank, num_ranks, std::move(sockets));
}

}  // namespace hadal
