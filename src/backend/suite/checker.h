// Runs cases on the reference and on one subject, and prints on standard output where they differ.
// Only one Checker may exist at a time, because it reports crashes from a signal handler.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/create.h"
#include "backend/suite/rig.h"

namespace hadal::suite {

class Checker {
 public:
  // Throws kUnavailable if the device is not there.
  explicit Checker(const BackendOptions& subject);
  ~Checker();
  Checker(const Checker&) = delete;
  Checker& operator=(const Checker&) = delete;

  // The description seeds the case's data. An Error from the subject is rethrown with its place.
  void Check(const std::string& description, const std::function<void(Rig&)>& run_case);

  // The subject's plain format, BF16, and those of these that it has.
  std::vector<CacheFormat> CacheFormats(std::vector<CacheFormat> packed = {}) const;

  const BackendInfo& subject_info() const { return subject_->info(); }
  // These cover the cases since the latest Reset().
  int num_failures() const { return num_failures_; }
  double largest_share_of_tolerance() const { return largest_share_; }
  void Reset();

 private:
  std::unique_ptr<Backend> subject_;
  int num_failures_ = 0;
  double largest_share_ = 0;
};

std::string Describe(const MatrixShape& shape);
std::string Describe(CacheFormat format);

}  // namespace hadal::suite
