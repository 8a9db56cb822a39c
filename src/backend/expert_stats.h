// Where the routed experts that tokens chose were found, and what was copied between the tiers.
#pragma once

#include <cstdint>
#include <initializer_list>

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
  int64_t moves = 0;  // Experts that came to the device to stay.

  // Of the host's experts in decode: what the CPU computed, and the device read over the link.
  int64_t cpu_bytes = 0;
  double cpu_seconds = 0;
  int64_t link_bytes = 0;

  ExpertStats& Add(const ExpertStats& other, int sign) {
    for (int64_t ExpertStats::* const count :
         {&ExpertStats::device_hits, &ExpertStats::host_hits, &ExpertStats::disk_hits,
          &ExpertStats::bytes_to_device, &ExpertStats::bytes_to_host, &ExpertStats::bytes_from_disk,
          &ExpertStats::moves, &ExpertStats::cpu_bytes, &ExpertStats::link_bytes}) {
      this->*count += sign * (other.*count);
    }
    cpu_seconds += sign * other.cpu_seconds;
    return *this;
  }
  ExpertStats& operator+=(const ExpertStats& other) { return Add(other, 1); }
  ExpertStats& operator-=(const ExpertStats& other) { return Add(other, -1); }
};

}  // namespace hadal
