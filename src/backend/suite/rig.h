// One back end under test, with the memory of one case.
//
// A case is a function of a Rig. It runs twice with the same random data: on the reference, where
// Expect() records results, and then on the subject, where Expect() compares them.
#pragma once

#include <any>
#include <functional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/suite/compare.h"
#include "backend/suite/random.h"

namespace hadal::suite {

// What the two runs of a case share.
struct Trial {
  BackendInfo subject_info;
  uint64_t seed = 0;
  std::function<void(const std::string& label, const Verdict&)> report;
  std::vector<std::any> recorded;
};

enum class Layout {
  kAny,  // Rows on 16-byte boundaries, sometimes with gaps between them.
  kContiguous,
  kUnaligned,
};

struct TensorOptions {
  bool f32 = false;  // Rather than the activation type.
  Layout layout = Layout::kAny;
  float deviation = 1;  // A power of two keeps the values exact in BF16.
  bool writable = false;
};

class Rig {
 public:
  enum class Role { kReference, kSubject };
  Rig(Backend& backend, Role role, Trial& trial);

  Backend* operator->() const { return &backend_; }
  bool is_reference() const { return role_ == Role::kReference; }
  const BackendInfo& subject_info() const { return trial_.subject_info; }
  Random& random() { return random_; }

  // Makes inputs repeat after `period` rows, so that the reference needs to compute no more than
  // that. Rows() is how many of a batch's rows this back end should take.
  void RepeatRowsAfter(int period) { period_ = period; }
  int Rows(int num_tokens) const;

  // Tensors lie among NaN bits, which also fill an output. Run() checks that nothing but outputs
  // and writable inputs changes.
  Tensor Input(int64_t rows, int64_t cols, const TensorOptions& options = {});
  Tensor Input(const Values& values, const TensorOptions& options = {});
  Tensor Output(int64_t rows, int64_t cols, const TensorOptions& options = {});
  Tensor IntOutput(int64_t rows, int64_t cols, Layout layout = Layout::kContiguous);
  Tensor Ints(int64_t cols, const std::vector<int32_t>& values);  // Contiguous and writable.

  void* Poisoned(size_t bytes);
  const float* Floats(int64_t count, float mean, float deviation);
  Norm RandomNorm(int width) { return {Floats(width, 1, 0.25F), 1e-6F}; }
  // By default its outputs are as large as its inputs.
  Matrix RandomMatrix(const MatrixShape& shape, float gain = 1);
  Matrix EmptyMatrix(const MatrixShape& shape);

  template <typename T>
  T* Upload(const std::vector<T>& values) {
    void* data = Poisoned(values.size() * sizeof(T));
    backend_.Copy(data, values.data(), values.size() * sizeof(T));
    return static_cast<T*>(data);
  }

  // Measures and reserves the step's scratch, runs it, and waits. Returns the scratch bytes.
  enum class Launch { kDirect, kSometimesAsGraph };
  size_t Run(std::string label, const std::function<void()>& step,
             Launch launch = Launch::kSometimesAsGraph);

  Values Read(const Tensor& tensor);

  // The value that this call was given on the reference, whose memory is still there.
  template <typename T>
  T FromReference(T value) {
    if (!is_reference()) return std::any_cast<T>(trial_.recorded.at(num_replayed_++));
    trial_.recorded.emplace_back(value);
    return value;
  }

  // See CompareValues.
  void Expect(const std::string& name, const Tensor& result, double error,
              const std::vector<bool>& skipped_rows = {});
  void Report(const std::string& name, const Verdict& verdict) const;
  // A property that must hold on the reference too.
  void Require(bool holds, const std::string& problem) const;
  // For the steps of a case that have ever more rows.
  void ExpectScratchGrows(size_t bytes);

  // The subject's relative error after this many independent roundings of activations.
  double Roundings(double count) const;
  // The error of the narrower format, if any, in which the subject multiplies by such a matrix.
  double InputError(WeightFormat format, int num_tokens) const;

 private:
  struct Watched {
    Tensor view;
    std::byte* start;
    std::vector<std::byte> before;
    bool writable;
  };

  DType TypeOf(const TensorOptions& options) const;
  Tensor Place(DType dtype, int64_t rows, int64_t cols, const TensorOptions& options,
               const void* contents);
  void CheckWatchedMemory();

  Backend& backend_;
  Role role_;
  Trial& trial_;
  Random random_;
  int period_ = INT32_MAX;
  int num_runs_ = 0;
  size_t num_replayed_ = 0;
  size_t scratch_bytes_ = 0;
  std::string label_;
  std::vector<Buffer> buffers_;
  std::vector<Watched> watched_;
};

// Names what is running, for the message that follows a crash.
void NoteRunningStep(const std::string& label);

}  // namespace hadal::suite
