// What the sources whose weights lie in mapped files share: loading from those, and telling the
// expert store where to read them.
#pragma once

#include <vector>

#include "checkpoint/mapped_file.h"
#include "model/weights/weight_source.h"

namespace hadal {

class MappedWeights : public WeightSource {
 public:
  std::vector<std::filesystem::path> Files() const override;
  void Load(const MatrixWeight& weight, Backend& backend) override;
  void LocateExperts(std::span<const FfnWeights> weights, const std::filesystem::path& folder,
                     ExpertStoreSpec& spec) override;

 private:
  virtual std::vector<const MappedFile*> Mappings() const = 0;
  // `count` whole rows, from the part's first.
  virtual StoredMatrix RowsOf(const MatrixPart& part, int count) = 0;
  // Gives back the memory that reading them took.
  virtual void Release(const StoredMatrix& rows) const = 0;
};

}  // namespace hadal
