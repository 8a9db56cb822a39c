// The thread that reads rows of Engram's tables when a kernel asks, while the GPU runs the layers
// before theirs. The GPU back end owns it.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

#include "backend/backend.h"
#include "backend/experts/mailbox.h"

namespace hadal::gpu {

struct RowRequest {
  RowTable* table;
  int32_t num_tokens;
  int32_t columns;
};

// In host memory. It has one request at a time.
struct RowMailbox {
  experts::Correspondence<RowRequest>* header = nullptr;
  int32_t* rows = nullptr;     // [num_tokens, columns]
  uint16_t* values = nullptr;  // [num_tokens, columns * table->width()], BF16
  int64_t max_rows = 0;
};

class RowService {
 public:
  RowService(Backend& backend, int64_t max_rows, int width);

  const RowMailbox& mailbox() const { return mailbox_; }
  // From now on other threads need every core.
  void ShareCores() { shares_cores_ = true; }

 private:
  void Serve(const std::stop_token& stop) const;

  Buffer header_, rows_, values_;
  RowMailbox mailbox_;
  std::atomic<bool> shares_cores_ = false;
  std::jthread thread_;
};

}  // namespace hadal::gpu
