// Usage: tokenizer_bench FOLDER PROSE_FILE
// Prints the processor time, on one thread, to load FOLDER's tokenizer and to encode 1 MB and
// 10 MB of prose and of texts that have no word breaks.
#include <fmt/core.h>

#include <algorithm>
#include <ctime>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "text/tokenizer.h"

namespace hadal {
namespace {

constexpr size_t kMegabyte = 1'000'000;
constexpr int kRepeats = 3;

double ProcessorSeconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

double BestSeconds(const Tokenizer& tokenizer, const std::string& unit, size_t size_bytes) {
  std::string text;
  while (text.size() < size_bytes) text += unit;
  text.resize(size_bytes - 1);
  text += 'x';  // A run of spaces is hardest on the split patterns when something follows it.
  double best = std::numeric_limits<double>::infinity();
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const double start = ProcessorSeconds();
    tokenizer.Encode(text);
    best = std::min(best, ProcessorSeconds() - start);
  }
  return best;
}

void Run(const char* folder, const char* prose_file) {
  const double start = ProcessorSeconds();
  const Tokenizer tokenizer = Tokenizer::Load(folder);
  fmt::print("loaded {} tokens in {:.3f} s\n", tokenizer.size(), ProcessorSeconds() - start);

  const std::string prose = ReadTextFile(prose_file);
  if (prose.empty()) Fail(ErrorCode::kInvalidArgument, "{} is empty", prose_file);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"prose", prose},   {"letter", "a"}, {"spaces", " "},
      {"newlines", "\n"}, {"digit", "7"},  {"han", "的"}};
  fmt::print("{:<10}{:>10}{:>10}{:>8}\n", "text", "1 MB, s", "10 MB, s", "ratio");
  for (const auto& [name, unit] : cases) {
    const double small = BestSeconds(tokenizer, unit, kMegabyte);
    const double large = BestSeconds(tokenizer, unit, 10 * kMegabyte);
    fmt::print("{:<10}{:>10.3f}{:>10.3f}{:>8.1f}\n", name, small, large, large / small);
  }
}

}  // namespace
}  // namespace hadal

int main(int argc, char** argv) {
  if (argc != 3) {
    fmt::print(stderr, "usage: tokenizer_bench FOLDER PROSE_FILE\n");
    return 2;
  }
  try {
    hadal::Run(argv[1], argv[2]);
  } catch (const hadal::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
