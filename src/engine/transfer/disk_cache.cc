#include "engine/transfer/disk_cache.h"

#include <unistd.h>

#include <algorithm>
#include <future>
#include <memory>
#include <mutex>
#include <utility>

#include "base/log.h"
#include "cache/key_chain.h"

namespace hadal {
namespace {

// Loads take turns, and this many threads share one. Each asks the disk for a whole parcel at once.
constexpr int kThreadsOfALoad = 4;
constexpr int64_t kReadParcelBytes = int64_t{16} << 20;

// Until there are measurements: 1 GB/s, and a slow 1,000 tokens a second.
constexpr double kGuessedReadBytes = 256e6;
constexpr double kGuessedReadSeconds = 0.256;
constexpr double kGuessedPrefillTokens = 1;
constexpr double kGuessedPrefillSeconds = 1e-3;
// A read may take this much longer than computing would.
constexpr std::chrono::seconds kGraceOfARead{5};

// A record counts as used a little before those that it needs, so a prefix is deleted from its end.
FileTime UseOf(FileTime used, int page, RecordKind kind) {
  return used - std::chrono::microseconds(2 * page + (kind == RecordKind::kSnapshot ? 1 : 0));
}

}  // namespace

// One request's part of the folder.
struct DiskCache::Prefix {
  explicit Prefix(const KeyChain& of_prompt) : prompt_keys(of_prompt.keys()), chain(of_prompt) {}

  const std::vector<Digest> prompt_keys;
  std::atomic<int> stored_pages = 0;  // Lowered if one proves unreadable.
  std::atomic<bool> had_fault = false;
  std::atomic<bool> is_refused = false;  // A write failed, so later pages would be of no use.

  // Of the thread that writes.
  KeyChain chain;
  FileTime used;
  int written_pages = 0;
  int snapshot_pages = 0;  // Of its latest snapshot.
};

class DiskCache::Source final : public PageSource {
 public:
  Source(DiskCache& disk, std::shared_ptr<Prefix> prefix, const Facts& facts)
      : PageSource(facts), disk_(disk), prefix_(std::move(prefix)) {}

  bool Start(const std::shared_ptr<Load>& load) override {
    const int num_pages = load->end_page() - load->first_page();
    const int64_t bytes = disk_.layout_.BytesOf({.num_pages = num_pages}) +
                          disk_.layout_.BytesOf({.first_page = load->end_page()});
    const std::chrono::duration<double> computing(
        disk_.computing_.SecondsFor(num_pages * kPageTokens));
    if (prefix_->had_fault ||
        disk_.reading_.SecondsFor(static_cast<double>(bytes)) >= computing.count()) {
      return false;
    }
    load->SetDeadline(std::chrono::steady_clock::now() + kGraceOfARead +
                      std::chrono::ceil<std::chrono::milliseconds>(computing));
    disk_.reads_.Post([&disk = disk_, prefix = prefix_, load] {
      try {
        disk.Read(*prefix, *load);
      } catch (const std::exception& error) {
        disk.NoteFault(error);
      }
      load->End();
    });
    return true;
  }

 private:
  DiskCache& disk_;
  std::shared_ptr<Prefix> prefix_;
};

class DiskCache::Sink final : public PageSink {
 public:
  Sink(DiskCache& disk, std::shared_ptr<Prefix> prefix, size_t num_tokens)
      : PageSink({.lane = Lane::kToDisk, .takes_every_snapshot = true}),
        disk_(disk),
        prefix_(std::move(prefix)),
        num_tokens_(num_tokens) {}

  Demand demand() override {
    return {prefix_->is_refused ? Demand::kOver : Demand::kNow, prefix_->stored_pages};
  }

  void Follow(std::span<const int32_t> tokens) override {
    const auto added = tokens.subspan(std::exchange(num_tokens_, tokens.size()));
    if (added.empty()) return;
    disk_.writes_.Post([prefix = prefix_, added = std::vector(added.begin(), added.end())] {
      prefix->chain.Append(added);
    });
  }

  void Take(std::shared_ptr<const Shipment> shipment) override {
    disk_.writes_.Post([&disk = disk_, prefix = prefix_, shipment = std::move(shipment)] {
      try {
        if (!prefix->is_refused) disk.Write(*prefix, *shipment);
      } catch (const std::exception& error) {
        prefix->is_refused = true;
        disk.NoteFault(error);
      }
    });
  }

  void End() override {
    disk_.writes_.Post([&disk = disk_, prefix = prefix_] {
      disk.Touch(*prefix, std::max<int>(prefix->stored_pages, prefix->written_pages));
    });
  }

 private:
  DiskCache& disk_;
  std::shared_ptr<Prefix> prefix_;
  size_t num_tokens_;
};

DiskCache::DiskCache(const std::filesystem::path& folder, int64_t limit_bytes,
                     PortableLayout layout)
    : layout_(std::move(layout)),
      reading_(kGuessedReadBytes, kGuessedReadSeconds),
      computing_(kGuessedPrefillTokens, kGuessedPrefillSeconds),
      writer_(folder, limit_bytes, stop_.get_token()) {
  writes_.Post([this] {
    try {
      writer_.Tidy();
    } catch (const std::exception& error) {
      if (!stop_.stop_requested()) NoteFault(error);
    }
  });
}

DiskCache::~DiskCache() { stop_.request_stop(); }

bool DiskCache::Has(const Record& record) const {
  return access((folder() / record.FileName()).c_str(), F_OK) == 0;
}

void DiskCache::NoteFault(const std::exception& error) {
  ++num_faults_;
  Log(LogLevel::kWarning, "disk cache: {}", error.what());
}

PageRoutes DiskCache::RoutesFor(const Request& request, const Digest& model) {
  KeyChain chain(model, layout_.lookahead, request.cache_salt, request.images);
  chain.Append(request.prompt);
  const auto prefix = std::make_shared<Prefix>(chain);
  const std::vector<Digest>& keys = prefix->prompt_keys;
  int stored = 0;
  while (stored < std::ssize(keys) && Has({keys[stored]})) ++stored;
  prefix->stored_pages = stored;
  // Only eviction and faults leave a gap, and eviction takes a prefix from its end.
  if (stored < std::ssize(keys) &&
      (Has({keys[stored], RecordKind::kSnapshot}) ||
       (stored + 1 < std::ssize(keys) && Has({keys[stored + 1]}))) &&
      !Has({keys[stored]})) {
    NoteFault(Error(ErrorCode::kNotFound,
                    (folder() / Record{keys[stored]}.FileName()).string() + ": is missing"));
  }

  // The prompt's last token is always computed.
  const int matched = std::min<int>(stored, (std::ssize(request.prompt) - 1) / kPageTokens);
  int reach = matched;
  if (layout_.has_snapshots()) {
    while (reach > 0 && !Has({keys[reach - 1], RecordKind::kSnapshot})) --reach;
    prefix->snapshot_pages = reach;
    if (reach < matched) {
      Log(LogLevel::kInfo, "disk cache: has {} tokens of a prompt, but a snapshot only after {}",
          matched * kPageTokens, reach * kPageTokens);
    }
  }
  return {std::make_shared<Source>(*this, prefix, PageSource::Facts{reach, matched, true}),
          {std::make_shared<Sink>(*this, prefix, request.prompt.size())}};
}

// Returns the first page that it could not read.
int DiskCache::ReadPages(const Prefix& prefix, Load& load) {
  const int64_t page_bytes = layout_.BytesOf({.num_pages = 1});
  const int parcel_pages = static_cast<int>(std::clamp<int64_t>(
      kReadParcelBytes / std::max<int64_t>(page_bytes, 1), 1, kMostParcelPages));
  std::atomic<int> next = load.first_page();
  std::atomic<int> end = load.end_page();
  std::mutex lowering;

  // Returns the seconds for which it read.
  const auto work = [&] {
    std::chrono::duration<double> reading{};
    std::vector<std::byte> room;
    for (int first = 0; (first = next.fetch_add(parcel_pages)) < end && !load.cancelled();) {
      const auto began = std::chrono::steady_clock::now();
      const auto keys = std::span(prefix.prompt_keys)
                            .subspan(first, std::min(parcel_pages, load.end_page() - first));
      for (const Digest& key : keys) PrefetchRecord(folder(), {key});
      room.resize(keys.size() * page_bytes);
      int count = 0;
      try {
        for (; count < std::ssize(keys); ++count) {
          ReadRecord(folder(), {keys[count]},
                     std::span(room).subspan(count * page_bytes, page_bytes));
        }
      } catch (const Error& error) {
        NoteFault(error);
        const std::lock_guard lock(lowering);
        end = std::min<int>(end, first + count);
      }
      reading += std::chrono::steady_clock::now() - began;
      read_bytes_ += count * page_bytes;
      if (count > 0) load.Put({first, count}, std::span(room).first(count * page_bytes));
    }
    return reading.count();
  };

  const int64_t bytes_before = read_bytes_;
  std::vector<std::future<double>> others(
      std::min(kThreadsOfALoad, CeilDiv(load.end_page() - load.first_page(), parcel_pages)) - 1);
  for (std::future<double>& other : others) other = std::async(std::launch::async, work);
  double seconds = work();
  for (std::future<double>& other : others) seconds = std::max(seconds, other.get());
  reading_.Observe(static_cast<double>(read_bytes_ - bytes_before), seconds);
  return end;
}

void DiskCache::Read(Prefix& prefix, Load& load) {
  int num_pages = ReadPages(prefix, load);
  if (num_pages < load.end_page()) {
    prefix.had_fault = true;
    prefix.stored_pages = num_pages;
  }
  if (!layout_.has_snapshots()) return;
  for (; num_pages > load.first_page() && !load.cancelled(); --num_pages) {
    const Record record = {prefix.prompt_keys[num_pages - 1], RecordKind::kSnapshot};
    if (num_pages < load.end_page() && !Has(record)) continue;
    std::vector<std::byte> snapshot(layout_.BytesOf({.first_page = num_pages}));
    try {
      ReadRecord(folder(), record, snapshot);
    } catch (const Error& error) {
      NoteFault(error);
      prefix.had_fault = true;
      continue;
    }
    read_bytes_ += std::ssize(snapshot);
    return load.Put({.first_page = num_pages}, snapshot);
  }
}

// Earlier snapshots are left to age, since a conversation seldom goes back.
void DiskCache::Touch(Prefix& prefix, int num_pages) const {
  prefix.used = FileTime::clock::now();
  const auto touch = [&](int page, RecordKind kind) {
    SetModified(folder() / Record{prefix.chain.keys()[page], kind}.FileName(),
                UseOf(prefix.used, page, kind));
  };
  for (int page = 0; page < num_pages; ++page) touch(page, RecordKind::kPage);
  if (prefix.snapshot_pages > 0) touch(prefix.snapshot_pages - 1, RecordKind::kSnapshot);
}

void DiskCache::Write(Prefix& prefix, const Shipment& shipment) {
  const Parcel parcel = shipment.parcel();
  if (prefix.used == FileTime()) Touch(prefix, prefix.stored_pages);
  const RecordKind kind = parcel.is_snapshot() ? RecordKind::kSnapshot : RecordKind::kPage;
  const int first = parcel.is_snapshot() ? parcel.first_page - 1 : parcel.first_page;
  std::span<const std::byte> contents;
  std::vector<FolderWriter::Item> items;
  for (int page = first; page < parcel.end_page(); ++page) {
    const Record record = {prefix.chain.keys().at(page), kind};
    // After a fault, those that were not read may be damaged too.
    if (!prefix.had_fault && Has(record)) continue;
    if (contents.empty()) contents = shipment.Read(write_room_);
    const size_t bytes = contents.size() / (parcel.end_page() - first);
    items.push_back(
        {record, contents.subspan((page - first) * bytes, bytes), UseOf(prefix.used, page, kind)});
  }
  (parcel.is_snapshot() ? prefix.snapshot_pages : prefix.written_pages) = parcel.end_page();
  if (items.empty()) return;
  const int count = writer_.Write(items);
  written_bytes_ += count * std::ssize(items.front().contents);
  if (count == std::ssize(items)) return;
  prefix.is_refused = true;
  Log(LogLevel::kInfo, "disk cache: no room for a prefix of {} tokens; see --disk-cache-size",
      parcel.end_page() * kPageTokens);
}

void DiskCache::AddStats(TransferStats& stats) const {
  stats.disk_bytes = writer_.used_bytes();
  stats.disk_read_bytes = read_bytes_;
  stats.disk_written_bytes = written_bytes_;
  stats.disk_evictions = writer_.num_evicted();
  stats.disk_faults = num_faults_;
}

}  // namespace hadal
