// Adds records to a folder, and deletes those that were used least recently to keep it under its
// size. One thread uses it, and any may call the const methods.
//
// Servers that share the folder take turns, by a lock on a ledger that holds its size. A record is
// entered there before it is written and struck after it is deleted, so a kill can only leave the
// figure too high. Each search for old records counts the folder anew.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "cache/disk/private_file.h"
#include "cache/disk/record.h"

namespace hadal {

class FolderWriter {
 public:
  struct Item {
    Record record;
    std::span<const std::byte> contents;
    FileTime used;
  };

  // Makes the folder for this version of the format, inside `root`, and reads nothing. Throws Error
  // if it cannot be written. Once `stop` is requested, whatever would take long throws.
  FolderWriter(const std::filesystem::path& root, int64_t limit_bytes, std::stop_token stop = {});

  const std::filesystem::path& folder() const { return folder_; }
  // When it last had its turn.
  int64_t used_bytes() const { return used_bytes_; }
  int64_t num_evicted() const { return num_evicted_; }

  // Counts the folder, and deletes what a kill has left and what is beyond the size.
  void Tidy();
  // Writes them in their order, in place of any that are there. Returns how many: it stops where
  // only more recently used records could make room. Throws Error.
  int Write(std::span<const Item> items);

 private:
  struct Candidate {
    FileTime used;
    std::string name;
  };

  // Holds the ledger's lock.
  class Turn;

  void Count();
  void Delete(const std::string& name, std::optional<FileTime> if_used = std::nullopt);
  bool ShrinkTo(int64_t bytes, FileTime used);
  bool WriteOne(const Item& item, const Turn& turn);

  std::filesystem::path folder_;
  int64_t limit_bytes_;
  std::stop_token stop_;
  std::atomic<int64_t> used_bytes_ = 0;
  std::atomic<int64_t> num_evicted_ = 0;
  std::vector<Candidate> candidates_;  // The oldest records of the latest count, the oldest last.
};

}  // namespace hadal
