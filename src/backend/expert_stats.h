// Where the routed experts that tokens chose were found, and what was copied between the tiers.
#pragma once

#include <cstdint>

namespace hadal {

// Totals since the start. All are 0 while every expert is on the device.
struct ExpertStats {
  // One for each expert that a token chose, in each layer.
  int64_t device_hits = 0;
  int64_t host_hits = 0;
  int64_t disk_hits = 0;

  int64_t bytes_to_device = 0;
  int64_t bytes_to_host = 0;
  int64_t bytes_from_disk = 0;
};

}  // namespace hadal
