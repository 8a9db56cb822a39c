// `hadal perplexity`: how well a model predicts a text, which shows damaged or badly rounded
// weights.
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <future>
#include <nlohmann/json.hpp>
#include <numbers>
#include <utility>

#include "base/file.h"
#include "cli/command.h"
#include "server/request_json.h"

namespace hadal {
namespace {

// Fixed, so that the figure does not depend on how much context a machine has room for.
constexpr int kDefaultWindowTokens = 8192;
constexpr std::chrono::seconds kScoringProgressInterval{5};

struct LossTotals {
  int64_t num_tokens = 0;
  double sum = 0;
  double sum_of_squares = 0;

  void Add(double loss) {
    ++num_tokens;
    sum += loss;
    sum_of_squares += loss * loss;
  }
  double Mean() const { return sum / num_tokens; }
  double Perplexity() const { return std::exp(Mean()); }
  // Of the perplexity, as if the tokens' losses were independent.
  double StandardError() const {
    const double variance = std::max(sum_of_squares / num_tokens - Mean() * Mean(), 0.0);
    return Perplexity() * std::sqrt(variance / std::max<int64_t>(num_tokens - 1, 1));
  }
};

// With one kind of line end, so that a text has one figure however it was saved.
std::string ReadTextToScore(const std::string& path) {
  const std::string saved = ReadTextFile(path);
  std::string text;
  for (size_t i = 0; i < saved.size(); ++i) {
    if (saved.compare(i, 2, "\r\n") != 0) text += saved[i];
  }
  if (text.empty()) Fail(ErrorCode::kInvalidArgument, "{}: is empty", path);
  return text;
}

// Of each token after the first.
std::vector<TokenScore> ScoreWindow(Engine& engine, std::vector<int32_t> tokens) {
  struct Scoring {
    std::vector<TokenScore> scores;
    std::promise<std::optional<Error>> ended;
  };
  const auto scoring = std::make_shared<Scoring>();
  std::future<std::optional<Error>> ended = scoring->ended.get_future();
  engine.Submit({.prompt = std::move(tokens), .max_tokens = 0, .prompt_logprobs = 0},
                [scoring](RequestEvent event) {
                  if (!event.prompt_scores.empty())
                    scoring->scores = std::move(event.prompt_scores);
                  if (event.finish_reason) scoring->ended.set_value(event.error);
                });
  if (const std::optional<Error> error = ended.get()) throw Error(*error);
  return std::move(scoring->scores);
}

// Each window opens with BOS if the model has one, or else with the last token of the one before.
LossTotals ScoreText(Engine& engine, const std::vector<int32_t>& bos,
                     const std::vector<int32_t>& tokens, size_t window_tokens) {
  LossTotals totals;
  auto last_report = std::chrono::steady_clock::now();
  for (size_t first = bos.empty() ? 1 : 0; first < tokens.size(); first += window_tokens - 1) {
    std::vector<int32_t> window = {bos.empty() ? tokens[first - 1] : bos.front()};
    const size_t end = std::min(first + window_tokens - 1, tokens.size());
    window.insert(window.end(), tokens.begin() + first, tokens.begin() + end);
    for (const TokenScore& score : ScoreWindow(engine, std::move(window)))
      totals.Add(-score.logprob);
    if (!std::isfinite(totals.sum)) {
      Fail(ErrorCode::kInternal,
           "a score between tokens {} and {} is not a number; the weights may be damaged", first,
           end);
    }
    if (std::chrono::steady_clock::now() - last_report < kScoringProgressInterval) continue;
    last_report = std::chrono::steady_clock::now();
    Log(LogLevel::kInfo, "{} of {} tokens, perplexity so far {:.4f}", end, tokens.size(),
        totals.Perplexity());
  }
  return totals;
}

}  // namespace

void RunPerplexity(const Command& command) {
  const std::string text = ReadTextToScore(command.files.input);
  const EngineOptions options = FetchModel(command).engine;
  const Tokenizer tokenizer = Tokenizer::Load(options.model_path);
  const std::vector<int32_t> bos = tokenizer.EncodeWithBos("");
  std::vector<int32_t> tokens;
  tokenizer.AppendPlain(text, tokens);
  if (bos.size() + tokens.size() < 2) {
    Fail(ErrorCode::kInvalidArgument, "{}: has too few tokens to score", command.files.input);
  }

  Engine engine(options);
  const EngineInfo& info = engine.info();
  const int window_tokens =
      std::min(options.context_length.value_or(kDefaultWindowTokens), info.context_length);
  const LossTotals totals = ScoreText(engine, bos, tokens, window_tokens);
  const double bits_per_byte = totals.sum / std::numbers::ln2 / static_cast<double>(text.size());
  if (command.files.json) {
    return fmt::print("{}\n", Dump({{"perplexity", totals.Perplexity()},
                                    {"standard_error", totals.StandardError()},
                                    {"bits_per_byte", bits_per_byte},
                                    {"tokens", totals.num_tokens},
                                    {"window_tokens", window_tokens},
                                    {"simulated", info.simulations}}));
  }
  fmt::print(
      "perplexity {:.4f} +/- {:.4f}, {:.4f} bits per byte, over {} tokens in windows of {}\n",
      totals.Perplexity(), totals.StandardError(), bits_per_byte, totals.num_tokens, window_tokens);
  if (!info.simulations.empty()) fmt::print("Simulated: {}\n", fmt::join(info.simulations, ", "));
}

}  // namespace hadal
