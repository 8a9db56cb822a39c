// Decides which experts of one size change tiers. It knows chances and slots, and no device.
#pragma once

#include <vector>

#include "backend/experts/directory.h"

namespace hadal::experts {

struct MoveLimits {
  int up = 0;  // How many more copies may start in each direction.
  int down = 0;
  bool churn = false;
};

// Updates the directory, and appends the copies that the caller must start.
void PlaceExperts(Directory& directory, const MoveLimits& limits,
                  std::vector<Directory::Move>& moves);

}  // namespace hadal::experts
