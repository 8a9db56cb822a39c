#include "backend/suite/compare.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

namespace hadal::suite {
namespace {

constexpr double kWholeMargin = 2;
constexpr double kRowMargin = 4;
constexpr double kValueMargin = 20;
constexpr double kScoreMargin = 8;
constexpr double kTiny = std::numeric_limits<float>::min();

double RootMeanSquare(std::span<const float> values) {
  double sum = 0;
  for (const float value : values) sum += std::isfinite(value) ? double{value} * value : 0;
  return std::sqrt(sum / std::max<size_t>(values.size(), 1));
}

// Such as "5 of 40 (0-3 7)".
std::string DescribeSet(const std::vector<bool>& members) {
  constexpr int kMaxRuns = 10;
  std::string runs;
  int num_runs = 0;
  for (size_t first = 0, end = 0; first < members.size(); first = end + 1) {
    for (end = first; end < members.size() && members[end];) ++end;
    if (end == first || ++num_runs > kMaxRuns) continue;
    runs += end == first + 1 ? fmt::format(" {}", first) : fmt::format(" {}-{}", first, end - 1);
  }
  return fmt::format("{} of {} [{}{} ]", std::count(members.begin(), members.end(), true),
                     members.size(), runs, num_runs > kMaxRuns ? " ..." : "");
}

// Sums over the pairs of finite values.
struct Sums {
  double squared_error = 0;
  double squared_expected = kTiny;
  double product = 0;
  int64_t num_not_finite = 0;  // Other pairs that differ.
};

struct RowReport {
  int64_t row = 0;
  double error = 0;
  int64_t worst_col = 0;
  std::vector<int64_t> bad_cols;
};

// Errors are relative to `size`.
RowReport CompareRow(std::span<const float> actual, std::span<const float> expected, double size,
                     double error, Sums& sums) {
  RowReport report;
  double worst = 0;
  double squared_error = 0;
  for (size_t col = 0; col < actual.size(); ++col) {
    const double got = actual[col];
    const double want = expected[col];
    const bool finite = std::isfinite(got) && std::isfinite(want);
    if (!finite && got == want) continue;
    const double difference = finite ? std::fabs(got - want) : HUGE_VAL;
    squared_error += difference * difference;
    if (difference > worst) {
      worst = difference;
      report.worst_col = col;
    }
    if (!finite || difference > kValueMargin * error * std::max(size, std::fabs(want))) {
      report.bad_cols.push_back(col);
    }
    if (finite) {
      sums.squared_error += difference * difference;
      sums.squared_expected += want * want;
      sums.product += got * want;
    } else {
      ++sums.num_not_finite;
    }
  }
  report.error = std::sqrt(squared_error / actual.size()) / size;
  return report;
}

std::string DescribeRow(const RowReport& report, std::span<const float> actual,
                        std::span<const float> expected) {
  const size_t count = std::min<size_t>(4, actual.size());
  const size_t first = std::min<size_t>(report.worst_col, actual.size() - count);
  return fmt::format("\n  row {}: error {:.3g}; from column {}: {:.6g}, expected {:.6g}",
                     report.row, report.error, first, fmt::join(actual.subspan(first, count), " "),
                     fmt::join(expected.subspan(first, count), " "));
}

std::string CheckSelectedRow(std::span<const float> selection, const std::vector<float>& scores,
                             const SelectionSlack& slack) {
  const size_t count = std::min(selection.size(), scores.size());
  std::vector<bool> chosen(scores.size());
  for (size_t i = 0; i < count; ++i) {
    const float previous = i > 0 ? selection[i - 1] : -1;
    if (selection[i] <= previous || selection[i] >= scores.size()) {
      return fmt::format("place {} holds {} after {}", i, selection[i], previous);
    }
    chosen[selection[i]] = true;
  }
  std::vector<float> sorted = scores;
  std::ranges::nth_element(sorted, sorted.begin() + count - 1, std::greater());
  const float cut = sorted[count - 1];
  const double size = RootMeanSquare(scores);
  int num_misplaced = 0;
  size_t worst = 0;
  double worst_distance = 0;
  for (size_t entry = 0; entry < scores.size(); ++entry) {
    const double distance = chosen[entry] ? cut - scores[entry] : scores[entry] - cut;
    num_misplaced += distance > kScoreMargin * slack.error * size ? 1 : 0;
    if (distance > worst_distance) {
      worst = entry;
      worst_distance = distance;
    }
  }
  if (num_misplaced <= slack.num_misrounded && worst_distance <= size / 4) return "";
  return fmt::format(
      "{} misplaced; entry {} scores {:.4g} and is {}; the cut is {:.4g}, rms {:.4g}",
      num_misplaced, worst, scores[worst], chosen[worst] ? "in" : "out", cut, size);
}

}  // namespace

Verdict CompareValues(const Values& actual, const Values& expected, double error,
                      const std::vector<bool>& skipped) {
  std::vector<bool> bad_rows(actual.rows);
  std::vector<bool> bad_cols(actual.cols);
  std::vector<RowReport> reports;
  Sums sums;
  // A short row can be small by chance, while its error is not.
  const double least_size = kTiny + (actual.cols < 64 ? RootMeanSquare(expected.data) : 0);
  for (int64_t row = 0; row < actual.rows; ++row) {
    if (!skipped.empty() && skipped[row]) continue;
    const std::span<const float> want = expected[row % expected.rows];
    RowReport report =
        CompareRow(actual[row], want, std::max(RootMeanSquare(want), least_size), error, sums);
    report.row = row;
    bad_rows[row] = report.error > kRowMargin * error || !report.bad_cols.empty();
    for (const int64_t col : report.bad_cols) bad_cols[col] = true;
    reports.push_back(std::move(report));
  }

  const double whole = std::sqrt(sums.squared_error / sums.squared_expected);
  Verdict verdict = {.share_of_tolerance = error > 0 ? whole / (kWholeMargin * error) : 0};
  const bool has_bad_row = std::find(bad_rows.begin(), bad_rows.end(), true) != bad_rows.end();
  if (whole <= kWholeMargin * error && !has_bad_row) return verdict;
  verdict.problem = fmt::format(
      "L2 error {:.3g} (limit {:.3g}), slope {:.3f}, {} not finite; bad rows {}; bad columns {}",
      whole, kWholeMargin * error, sums.product / sums.squared_expected, sums.num_not_finite,
      DescribeSet(bad_rows), DescribeSet(bad_cols));
  std::ranges::sort(reports, std::greater(), &RowReport::error);
  for (const RowReport& report : std::span(reports).first(std::min<size_t>(2, reports.size()))) {
    verdict.problem +=
        DescribeRow(report, actual[report.row], expected[report.row % expected.rows]);
  }
  return verdict;
}

Verdict CompareSelection(const Values& selection, const std::vector<std::vector<float>>& scores,
                         const SelectionSlack& slack) {
  std::vector<bool> bad_rows(selection.rows);
  std::string details;
  int num_bad = 0;
  for (int64_t row = 0; row < selection.rows; ++row) {
    if (scores[row].empty()) continue;
    const std::string problem = CheckSelectedRow(selection[row], scores[row], slack);
    bad_rows[row] = !problem.empty();
    if (bad_rows[row] && ++num_bad <= 3) {
      details += fmt::format("\n  row {} with {} visible: {}", row, scores[row].size(), problem);
    }
  }
  return {.problem = num_bad == 0 ? "" : "bad rows " + DescribeSet(bad_rows) + details};
}

}  // namespace hadal::suite
