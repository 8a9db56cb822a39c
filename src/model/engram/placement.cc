#include "model/engram/placement.h"

#include <fmt/core.h>

#include <algorithm>
#include <system_error>

#include "checkpoint/row_table.h"

namespace hadal {
namespace {

constexpr int64_t kUsualStandInBytes = int64_t{4} << 30;

std::string TableSize(int64_t bytes) {
  return fmt::format("{:.1f} GiB", 0x1p-30 * static_cast<double>(bytes));
}

// As many as the spare memory has room for, after `kept_bytes`. Returns the new total.
int64_t KeepPlanes(std::span<const std::shared_ptr<RowTable>> tables, RowTable::Plane plane,
                   int64_t kept_bytes, int64_t spare_bytes) {
  for (const auto& table : tables) {
    if (kept_bytes + table->bytes(plane) > spare_bytes) continue;
    table->KeepInMemory(plane);
    kept_bytes += table->bytes(plane);
  }
  return kept_bytes;
}

// Random weights have no files, so the tables get smaller ones to make the reads real. Their scales
// are in memory where those of the whole tables would be.
std::string StandInForTables(std::span<const std::shared_ptr<RowTable>> tables, int64_t whole_bytes,
                             const TablePlacement& placement) {
  const bool would_fit = whole_bytes <= placement.spare_bytes;
  int64_t bytes = placement.stand_in_bytes.value_or(would_fit ? 0 : kUsualStandInBytes);
  if (bytes == 0) return "made up, with no read from the disk";
  std::error_code error;
  std::filesystem::create_directories(placement.folder, error);
  const std::filesystem::space_info space = std::filesystem::space(placement.folder, error);
  if (!error) bytes = std::min<int64_t>(bytes, space.available / 2);
  for (const auto& table : tables)
    table->WriteStandIn(placement.folder, bytes / std::ssize(tables));
  const bool keeps_scales = KeepPlanes(tables, RowTable::kScales, 0, placement.spare_bytes) > 0;
  return fmt::format("made up, cut from {} to {}, and read from the disk{}", TableSize(whole_bytes),
                     TableSize(std::min(bytes, whole_bytes)),
                     keeps_scales ? ", with scales in spare memory" : "");
}

}  // namespace

// Scales come first: they are a small part of the bytes, and half of the reads. Among values, the
// first table's do, since the fewest layers hide its reads.
std::string PlaceRowTables(std::span<const std::shared_ptr<RowTable>> tables,
                           const TablePlacement& placement) {
  int64_t whole_bytes = 0;
  for (const auto& table : tables) whole_bytes += table->bytes();
  if (tables.front()->is_made_up()) return StandInForTables(tables, whole_bytes, placement);
  int64_t kept_bytes = 0;
  for (const RowTable::Plane plane : {RowTable::kScales, RowTable::kValues})
    kept_bytes = KeepPlanes(tables, plane, kept_bytes, placement.spare_bytes);
  return fmt::format("{} in spare memory, {} read from the disk", TableSize(kept_bytes),
                     TableSize(whole_bytes - kept_bytes));
}

}  // namespace hadal
