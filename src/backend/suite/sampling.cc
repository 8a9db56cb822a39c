// Checks of sampling, log-probabilities and the progress of sequences.
#include <cmath>
#include <limits>

#include "backend/suite/suite.h"

namespace hadal::suite {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr TensorOptions kLogits = {.f32 = true, .layout = Layout::kContiguous, .deviation = 2};

struct SampleCase {
  SlotSampling settings;
  int vocabulary = 1003;
  int num_sequences = 33;
  int rows_per_sequence = 1;
  bool masked = false;

  std::string Description() const {
    return fmt::format(
        "vocabulary {}, {}x{} rows, {} biases, penalties {} {} {}, T {}, k {}, p {}, min-p {}{}",
        vocabulary, num_sequences, rows_per_sequence, settings.num_biases,
        settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty,
        settings.temperature, settings.top_k, settings.top_p, settings.min_p,
        masked ? ", masked" : "");
  }

  // Each slot has its own seed, and every fifth is plain greedy. `nudge` moves every threshold.
  std::vector<SlotSampling> SlotSettings(float nudge) const {
    std::vector<SlotSampling> slots(num_sequences + 1, settings);
    for (int slot = 0; slot <= num_sequences; ++slot) {
      slots[slot].seed = MixBits(slot);
      slots[slot].temperature *= 1 + nudge;
      slots[slot].min_p *= 1 + nudge;
      slots[slot].frequency_penalty *= 1 + nudge;
      if (settings.top_p < 1) slots[slot].top_p *= 1 + nudge;
      if (slot % 5 == 4) slots[slot] = {};
    }
    return slots;
  }

  // Biases, counts and drafts are all about the few likely tokens, so that each changes the result.
  SampleArgs NewArgs(Rig& rig) const {
    Random& random = rig.random();
    const int rows = num_sequences * rows_per_sequence;
    std::vector<int32_t> likely = random.Integers(8, vocabulary);
    likely[0] = vocabulary - 1;
    const auto likely_token = [&] { return likely[random.Below(8)]; };
    Values logits = rig.Read(rig.Input(rows, vocabulary, kLogits));
    std::vector<int32_t> slots;
    std::vector<int32_t> positions;
    std::vector<int32_t> tokens;
    for (int row = 0; row < rows; ++row) {
      for (const int32_t token : likely)
        logits.data[row * vocabulary + token] = 7 + random.Normal();
      slots.push_back(num_sequences - row / rows_per_sequence);
      positions.push_back(100 + row % rows_per_sequence + row / rows_per_sequence % 3);
      tokens.push_back(likely_token());
    }
    std::vector<LogitBias> biases((num_sequences + 1) * kMaxLogitBiases);
    std::vector<int32_t> counts((num_sequences + 1) * vocabulary);
    for (int slot = 0; slot <= num_sequences; ++slot) {
      for (int i = 0; i < settings.num_biases; ++i) {
        biases[slot * kMaxLogitBiases + i] = {i < 6 ? likely_token() : random.Below(vocabulary),
                                              i == 1 ? -kInfinity : random.Below(9) / 2.0F - 2,
                                              i % 2 == 0 ? INT32_MAX : 102};
      }
      for (const int32_t token : likely) counts[slot * vocabulary + token] = random.Below(6);
    }
    return {.logits = rig.Input(logits, kLogits),
            .slots = rig.Upload(slots),
            .positions = rig.Upload(positions),
            .rows_per_sequence = rows_per_sequence,
            .tokens = rig.Upload(tokens),
            .biases = rig.Upload(biases),
            .token_counts = rig.Ints(vocabulary, counts)};
  }

  // The masks allow half of the tokens, a few, the last one and none.
  void AddMasks(Rig& rig, SampleArgs& args) const {
    constexpr int kNumMasks = 4;
    const int words = CeilDiv(vocabulary, kTokensPerMaskWord);
    std::vector<int32_t> masks(kNumMasks * words);
    const auto allow = [&](int mask, int token) {
      masks[mask * words + token / kTokensPerMaskWord] |= 1 << token % kTokensPerMaskWord;
    };
    for (int token = 0; token < vocabulary; ++token) {
      if (rig.random().Below(2) == 0) allow(0, token);
    }
    for (const int32_t token : rig.random().Integers(9, vocabulary)) allow(1, token);
    allow(2, vocabulary - 1);
    std::vector<int32_t> indices(args.logits.rows);
    for (int row = 0; row < std::ssize(indices); ++row) {
      indices[row] = row % 7 == 6 ? kNoMask : row % 7 % kNumMasks;
    }
    args.masks = rig.Ints(words, masks);
    args.mask_indices = rig.Upload(indices);
  }

  void operator()(Rig& rig) const {
    SampleArgs args = NewArgs(rig);
    if (masked) AddMasks(rig, args);
    const auto sample = [&](float nudge) {
      const Tensor sampled = rig.IntOutput(args.logits.rows, 1);
      args.sampled = sampled.Row<int32_t>(0);
      args.settings = rig.Upload(SlotSettings(nudge));
      rig.Run("sample", [&] { rig->Sample(args); });
      return rig.Read(sampled);
    };
    const Values actual = sample(0);
    const Values expected = rig.FromReference(actual);
    // A near tie is one that the reference decides the other way after a change of this size, which
    // covers f32 sums over the vocabulary and fast exponentials.
    std::vector<bool> near_ties(actual.rows);
    for (const float nudge : {-1e-4F, 1e-4F}) {
      const Values nudged = rig.FromReference(rig.is_reference() ? sample(nudge) : Values());
      for (int row = 0; row < actual.rows; ++row) {
        if (actual.data[row] == nudged.data[row]) near_ties[row] = true;
      }
    }
    rig.Report("tokens", CompareValues(actual, expected, 0, near_ties));
  }
};

std::vector<SlotSampling> EverySetting() {
  return {{},
          {.temperature = 1},
          {.temperature = 1e-4F},
          {.temperature = 3, .top_k = 1},
          {.temperature = 3, .top_k = 40},
          {.temperature = 9, .top_k = 700},
          {.temperature = 2, .top_k = 1 << 30},
          {.temperature = 1, .top_p = 0.5F},
          {.temperature = 2, .top_p = 0.9F},
          {.temperature = 2, .top_p = 1e-6F},
          {.temperature = 2, .min_p = 0.1F},
          {.num_biases = 6},
          {.repetition_penalty = 1.3F},
          {.presence_penalty = 1.1F},
          {.frequency_penalty = 0.7F},
          {kMaxLogitBiases, 1.1F, 0.3F, -0.2F, 1.7F, 50, 0.8F, 0.02F}};
}

void DrawsTheReferencesTokens(Checker& checker) {
  for (const SlotSampling& settings : EverySetting()) {
    for (const SampleCase& test : {SampleCase{settings}, SampleCase{settings, 2048, 17, 4}}) {
      checker.Check(test.Description(), test);
    }
  }
}

void DrawsOnlyAllowedTokens(Checker& checker) {
  for (const SlotSampling& settings : EverySetting()) {
    const SampleCase test = {settings, 1003, 17, 2, true};
    checker.Check(test.Description(), test);
  }
  for (const SampleCase& test : {SampleCase{EverySetting().back(), 129280, 4, 2, true},
                                 SampleCase{EverySetting().back(), 37, 301, 1, true}}) {
    checker.Check(test.Description(), test);
  }
}

void TakesAnyNumberOfRows(Checker& checker) {
  for (const int num_sequences : {0, 1, 301}) {
    const SampleCase test = {EverySetting().back(), 37, num_sequences};
    checker.Check(test.Description(), test);
  }
}

void RealShapeOfTheVocabulary(Checker& checker) {
  for (const SlotSampling& settings : EverySetting()) {
    const SampleCase test = {settings, settings.top_k > 0 ? 151936 : 129280, 3, 2};
    checker.Check(test.Description(), test);
  }
}

void GivesAValidTokenFromAnyLogits(Checker& checker) {
  constexpr int kVocabulary = 1003;
  for (const float value : {std::nanf(""), kInfinity, -kInfinity}) {
    checker.Check(fmt::format("logits of {}", value), [&](Rig& rig) {
      for (const SlotSampling& settings : EverySetting()) {
        const SampleCase test = {settings, kVocabulary, 2};
        SampleArgs args = test.NewArgs(rig);
        // The first row is wholly of the value, and the second in part.
        Values logits = rig.Read(args.logits);
        std::fill_n(logits.data.begin(), kVocabulary + 100, value);
        const Tensor tokens = rig.IntOutput(4, 1);
        args.logits = rig.Input(logits, kLogits);
        args.settings = rig.Upload(test.SlotSettings(0));
        args.sampled = tokens.Row<int32_t>(0);
        rig.Run(test.Description(), [&] {
          rig->Sample(args);
          rig->ArgMax({args.logits, tokens.Row<int32_t>(2)});
        });
        for (const float token : rig.Read(tokens).data) {
          rig.Require(token >= 0 && token < kVocabulary, fmt::format("the token is {}", token));
        }
      }
    });
  }
}

// The logits have 8 significant bits, so there are ties among the best.
void RankLogits(Rig& rig, int rows, int vocabulary, int num_top) {
  const Tensor logits = rig.Input(
      rows, vocabulary,
      {.f32 = true, .layout = rows == 7 ? Layout::kAny : Layout::kContiguous, .deviation = 4});
  const Tensor best = rig.IntOutput(rows, 1);
  const Tensor target_logprobs = rig.Output(rows, 1, kLogits);
  LogprobsArgs args = {logits, rig.Upload(rig.random().Integers(rows, vocabulary)),
                       target_logprobs.Row<float>(0)};
  if (num_top > 0) {
    args.top_tokens = rig.IntOutput(rows, num_top, Layout::kAny);
    args.top_logprobs = rig.Output(rows, num_top, {.f32 = true});
  }
  rig.Run(fmt::format("{} rows, top {}", rows, num_top), [&] {
    rig->ArgMax({logits, best.Row<int32_t>(0)});
    rig->Logprobs(args);
  });
  rig.Expect("best", best, 0);
  rig.Expect("target_logprobs", target_logprobs, kF32Error);
  rig.Expect("top_tokens", args.top_tokens, 0);
  rig.Expect("top_logprobs", args.top_logprobs, kF32Error);
}

void RanksLogitsUpToRealShapes(Checker& checker) {
  for (const int vocabulary : {37, 1003, 129280}) {
    checker.Check(fmt::format("vocabulary {}", vocabulary), [&](Rig& rig) {
      RankLogits(rig, 0, vocabulary, 1);
      RankLogits(rig, 1, vocabulary, 0);
      RankLogits(rig, 7, vocabulary, kMaxTopLogprobs);
      RankLogits(rig, 33, vocabulary, 5);
    });
  }
}

void CarriesSequencesFromStepToStep(Checker& checker) {
  constexpr int kNumSlots = 302;
  constexpr int kVocabulary = 2;  // So that drafts are often right.
  for (const int rows_per_sequence : {1, 2, 6, kMaxDecodeRows}) {
    checker.Check(fmt::format("{} rows per sequence", rows_per_sequence), [&](Rig& rig) {
      Random& random = rig.random();
      const Tensor lengths = rig.Ints(1, random.Integers(kNumSlots, 5));
      const SlotProgress progress = {
          lengths.Row<int32_t>(0),
          rig.Ints(kMaxDecodeRows, random.Integers(kNumSlots * kMaxDecodeRows, kVocabulary)),
          Tensor::Dense(const_cast<float*>(rig.Floats(kNumSlots * kMaxDecodeRows, 1, 2)),
                        DType::kF32, kNumSlots, kMaxDecodeRows)};
      const Tensor counts = rig.Ints(kVocabulary, random.Integers(kNumSlots * kVocabulary, 4));
      for (const int count : {0, 1, 9, 300}) {
        std::vector<int32_t> slots = random.Permutation(kNumSlots);
        if (count > 2) slots[count - 1] = slots[count - 2] = kIdleSlot;
        const int32_t* sequence_slots = rig.Upload(slots);
        const Tensor rows = rig.IntOutput(6, count * rows_per_sequence + 1);
        int32_t* const idle_rows = count == 1 ? nullptr : rows.Row<int32_t>(5);
        const BuildRowsArgs build = {count,
                                     sequence_slots,
                                     rows_per_sequence,
                                     (kMaxDecodeRows - rows_per_sequence) / 2,
                                     count == 9 ? -4 : 0,
                                     progress,
                                     rows.Row<int32_t>(0),
                                     rows.Row<int32_t>(1),
                                     rows.Row<int32_t>(2),
                                     rows.Row<int32_t>(3),
                                     rows.Row<int32_t>(4),
                                     rig.Upload(random.Integers(kNumSlots, 7)),
                                     7,
                                     idle_rows,
                                     rig.Upload(std::vector{0.3F})};
        const Tensor kept = rig.IntOutput(3, count + 1);
        const AcceptArgs accept = {
            count,
            sequence_slots,
            rows_per_sequence,
            rig.Upload(random.Integers(count * rows_per_sequence, kVocabulary)),
            progress,
            counts,
            kept.Row<int32_t>(0),
            kept.Row<int32_t>(1),
            idle_rows,
            kept.Row<int32_t>(2),
            count == 9 ? 0.7F : -1};
        rig.Run(fmt::format("{} sequences", count), [&] {
          rig->BuildRows(build);
          rig->Accept(accept);
        });
        rig.Expect("tokens, slots, positions, offsets, tape rows, idle rows", rows, 0);
        rig.Expect("num_kept, last_rows, num_verified", kept, 0);
        rig.Expect("lengths", lengths, 0);
        rig.Expect("next tokens", progress.pending, 0);
        rig.Expect("token_counts", counts, 0);
      }
    });
  }
}

}  // namespace

std::vector<OpCheck> SamplingChecks() {
  return {
      {"Sampling", "DrawsTheReferencesTokens", DrawsTheReferencesTokens},
      {"Sampling", "DrawsOnlyAllowedTokens", DrawsOnlyAllowedTokens},
      {"Sampling", "TakesAnyNumberOfRows", TakesAnyNumberOfRows},
      {"Sampling", "RealShapeOfTheVocabulary", RealShapeOfTheVocabulary},
      {"Sampling", "GivesAValidTokenFromAnyLogits", GivesAValidTokenFromAnyLogits},
      {"Sampling", "RanksLogitsUpToRealShapes", RanksLogitsUpToRealShapes},
      {"Sampling", "CarriesSequencesFromStepToStep", CarriesSequencesFromStepToStep},
  };
}

}  // namespace hadal::suite
