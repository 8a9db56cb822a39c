// Judges an op's result against the reference's. A verdict is empty if all is well, and otherwise
// says enough to find the fault without running again.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace hadal::suite {

// The root mean square of the relative error that one rounding leaves.
inline constexpr double kF32Error = 5e-6;     // Of a whole sum of up to 20,000 terms.
inline constexpr double kBf16Error = 0.0017;  // Steps of 2^-7 in [1, 2), over sqrt(12).
inline constexpr double kE4m3Error = 16 * kBf16Error;
inline constexpr double kInt8Error = 0.007;  // Steps of 1/127 of the largest of 32 values.

// A result on the host. Integers are held as floats too.
struct Values {
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<float> data;

  std::span<const float> operator[](int64_t row) const {
    return std::span(data).subspan(row * cols, cols);
  }
};

struct Verdict {
  std::string problem;
  double share_of_tolerance = 0;
};

// `error` is the relative error that the number formats should leave; 0 asks for equality. The
// whole may be off by twice that in the L2 norm, a row by 4 times and a single value by 20 times.
// Row r is compared with row r % expected.rows, unless skipped[r] is set.
Verdict CompareValues(const Values& actual, const Values& expected, double error,
                      const std::vector<bool>& skipped = {});

struct SelectionSlack {
  double error = 0;        // Of a score, relative to the row's root mean square.
  int num_misrounded = 0;  // Entries in a row that may be further off, by up to 1/4 of that.
};

// Each row of `selection` must start with the best entries by that row's `scores`, in ascending
// order. Rows without scores are skipped.
Verdict CompareSelection(const Values& selection, const std::vector<std::vector<float>>& scores,
                         const SelectionSlack& slack);

}  // namespace hadal::suite
