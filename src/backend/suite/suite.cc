#include "backend/suite/suite.h"

namespace hadal::suite {

std::vector<OpCheck> AllOpChecks() {
  std::vector<OpCheck> all;
  for (const auto list : {RowChecks, LinearChecks, FeedForwardChecks, AttentionChecks,
                          SharedEntryChecks, EngramChecks, VisionChecks, SamplingChecks}) {
    for (const OpCheck& check : list()) all.push_back(check);
  }
  return all;
}

}  // namespace hadal::suite
