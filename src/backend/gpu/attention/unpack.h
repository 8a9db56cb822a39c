// Widens a prompt's packed entries to BF16 once, where its rows would each do so again and the
// tensor cores would wait for that.
#pragma once

#include "backend/gpu/attention/shared_kv.h"

namespace hadal::gpu {

class Unpacker {
 public:
  // `args` covers all of the batch's prompts. Scratch goes by the size of the batch alone.
  Unpacker(Stream& stream, Scratch& scratch, const Batch& batch, const SharedKvArgs& args);

  bool Pays(const SharedKvArgs& args, const Segment& prompt) const;

  // `args` has the prompt's rows, whose entries are stored or staged. The result holds until the
  // next call.
  SharedKvArgs Unpack(SharedKvArgs args, const Segment& prompt) const;

 private:
  Stream& stream_;
  std::byte* entries_ = nullptr;
  bool enabled_;
};

}  // namespace hadal::gpu
