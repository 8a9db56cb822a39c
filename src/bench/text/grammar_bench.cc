// Times compiling JSON schemas and making their masks, for a checkpoint's vocabulary.
// Usage: grammar_bench MODEL_FOLDER SCHEMA_FILE...
#include <fmt/core.h>

#include <algorithm>
#include <ctime>
#include <random>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "text/constraints.h"

namespace hadal {
namespace {

constexpr int kMasks = 2000;

double ProcessorMs() { return 1e3 * std::clock() / CLOCKS_PER_SEC; }

// Half of the draws take the lowest ids first. Those are punctuation, which moves a reply along.
int32_t DrawAllowed(const std::vector<uint32_t>& mask, std::mt19937& random) {
  const size_t size = mask.size() * 32;
  size_t token = random() % (random() % 2 == 0 ? size : 100);
  while ((mask[token / 32] >> token % 32 & 1) == 0) token = (token + 1) % size;
  return static_cast<int32_t>(token);
}

void Measure(const Tokenizer& tokenizer, Constraints& constraints, const char* path) {
  const double start_ms = ProcessorMs();
  const ConstraintPlan plan =
      PlanConstraint(tokenizer, {}, {AnswerFormat::Kind::kJsonSchema, ReadTextFile(path)}).value();
  const auto grammar = constraints.Compile(plan);
  const double compile_ms = ProcessorMs() - start_ms;

  std::mt19937 random;
  std::vector<uint32_t> mask((tokenizer.size() + 31) / 32);
  auto constraint = constraints.Start(plan, *grammar, {});
  double total_ms = 0;
  double longest_ms = 0;
  for (int i = 0; i < kMasks;) {
    const double before_ms = ProcessorMs();
    if (!constraint->FillMask(mask)) {
      constraint = constraints.Start(plan, *grammar, {});
      continue;
    }
    const double mask_ms = ProcessorMs() - before_ms;
    total_ms += mask_ms;
    longest_ms = std::max(longest_ms, mask_ms);
    HADAL_CHECK(constraint->Accept(DrawAllowed(mask, random)));
    ++i;
  }
  fmt::print("{}: compiled in {:.0f} ms to {} KiB; a mask takes {:.3f} ms, at most {:.1f}\n", path,
             compile_ms, grammar->memory_bytes() >> 10, total_ms / kMasks, longest_ms);
}

}  // namespace
}  // namespace hadal

int main(int argc, char** argv) try {
  if (argc < 3) {
    fmt::print(stderr, "usage: {} MODEL_FOLDER SCHEMA_FILE...\n", argv[0]);
    return 2;
  }
  const hadal::Tokenizer tokenizer = hadal::Tokenizer::Load(argv[1]);
  hadal::Constraints constraints(tokenizer, tokenizer.size(), {});
  for (int i = 2; i < argc; ++i) hadal::Measure(tokenizer, constraints, argv[i]);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
