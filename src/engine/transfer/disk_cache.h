// Prefixes in a folder, as a source and a sink of pages. Its own threads read and write, and any
// thread may call it. Whatever goes wrong there costs a miss and a log line.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <stop_token>
#include <vector>

#include "cache/digest.h"
#include "cache/disk/folder_writer.h"
#include "cache/portable_layout.h"
#include "engine/engine.h"
#include "engine/transfer/pace.h"
#include "engine/transfer/page_routes.h"
#include "engine/transfer/task_queue.h"

namespace hadal {

class DiskCache {
 public:
  // Throws Error if the folder cannot be written. It must outlive the use of its routes.
  DiskCache(const std::filesystem::path& folder, int64_t limit_bytes, PortableLayout layout);
  // Finishes the writes that it has been given.
  ~DiskCache();

  const std::filesystem::path& folder() const { return writer_.folder(); }

  // Hashes the prompt and looks its pages up, which may wait for the disk. `model` is as in
  // KeyChain.
  PageRoutes RoutesFor(const Request& request, const Digest& model);
  // What reading must beat.
  void ObservePrefill(int tokens, double seconds) { computing_.Observe(tokens, seconds); }
  void AddStats(TransferStats& stats) const;

 private:
  struct Prefix;
  class Source;
  class Sink;

  bool Has(const Record& record) const;
  void NoteFault(const std::exception& error);
  int ReadPages(const Prefix& prefix, Load& load);
  void Read(Prefix& prefix, Load& load);
  void Touch(Prefix& prefix, int num_pages) const;
  void Write(Prefix& prefix, const Shipment& shipment);

  PortableLayout layout_;
  Pace reading_;
  Pace computing_;
  std::atomic<int64_t> read_bytes_ = 0;
  std::atomic<int64_t> written_bytes_ = 0;
  std::atomic<int64_t> num_faults_ = 0;
  std::stop_source stop_;
  FolderWriter writer_;
  std::vector<std::byte> write_room_;
  TaskQueue writes_{1};
  TaskQueue reads_{1};
};

}  // namespace hadal
