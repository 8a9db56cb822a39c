// All that pages travel to and from, as the options ask for it. Any thread may call it.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "cache/weights_digest.h"
#include "engine/engine.h"
#include "engine/run/memory_plan.h"
#include "engine/transfer/page_routes.h"

namespace hadal {

class DecodeSide;
class DiskCache;
class PrefillSide;

class PageTraffic {
 public:
  // The model was opened at `opened` and is planned; its files are hashed while it loads. Throws
  // Error if the folder or the address cannot be used.
  PageTraffic(const EngineOptions& options, const Model& model, const MemoryPlan& plan,
              std::chrono::system_clock::time_point opened);
  ~PageTraffic();

  // Once the model has loaded. Logs what is in use, and fills in where other servers find this one.
  void Announce(EngineInfo& info);
  // It may wait for the disk.
  PageRoutes RoutesFor(const Request& request);
  void ObservePrefill(int tokens, double seconds);
  TransferStats Stats() const;

 private:
  // All that decides a page's bytes but its tokens, a line each. Nothing until the weights are
  // hashed.
  std::optional<std::string> Identity() const;

  TransferOptions options_;
  std::string beside_weights_;
  std::optional<WeightsDigest> weights_;
  std::unique_ptr<DiskCache> disk_;
  std::unique_ptr<PrefillSide> prefill_;
  std::unique_ptr<DecodeSide> decode_;
};

}  // namespace hadal
