// Decides which parts of Engram's tables are kept in memory.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "model/model.h"

namespace hadal {

// The tables are open. Returns what it did, for the log.
std::string PlaceRowTables(std::span<const std::shared_ptr<RowTable>> tables,
                           const TablePlacement& placement);

}  // namespace hadal
