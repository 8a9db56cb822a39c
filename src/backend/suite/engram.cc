// Checks of Engram's ops.
#include "backend/suite/script.h"
#include "backend/suite/suite.h"
#include "checkpoint/row_table.h"

namespace hadal::suite {
namespace {

// The table's rows are made up from their numbers, so a wrong number gives other values.
struct NgramCase {
  int order;
  int heads;
  int width;
  Script script = AwkwardScript();

  std::string Description() const {
    return fmt::format("order {}, {} heads of {}", order, heads, width);
  }

  void operator()(Rig& rig) const {
    constexpr int kVocabulary = 5000;
    Sequences sequences(rig, script);
    RowTable table({}, INT32_MAX, width);
    table.Open();
    LookUpNgramsArgs args = {.classes = rig.Upload(rig.random().Integers(kVocabulary, 1 << 17)),
                             .pad_token = 2,
                             .hash = {.order = order, .heads = heads},
                             .recent = sequences.NewRing(CacheFormat::kF32, 1, order),
                             .table = &table};
    for (uint64_t& multiplier : args.hash.multipliers) multiplier = rig.random().Bits() >> 18;
    for (int32_t& modulus : args.hash.primes) modulus = 16'000'000 + rig.random().Below(1000);
    for (const Step& step : script) {
      const Batch& batch = sequences.Begin(step);
      std::vector<int32_t> tokens = rig.random().Integers(batch.num_tokens, kVocabulary);
      for (int row = batch.num_decode_tokens; row < batch.num_tokens; ++row) {
        if (rig.random().Below(8) == 0) tokens[row] = kImageToken;
      }
      args.tokens = rig.Upload(tokens);
      args.out = rig.Output(batch.num_tokens, args.hash.columns() * width);
      rig->ReserveNgramRows(batch.num_tokens * args.hash.columns(), width);
      sequences.Run([&] {
        rig->RequestNgrams(batch, args);
        rig->LookUpNgrams(batch, args);
      });
      rig.Expect("rows", args.out, 0);
    }
  }
};

void FindsTheRowsOfEachNgram(Checker& checker) {
  for (const NgramCase& test : std::vector<NgramCase>{{4, 2, 64}, {2, 1, 8}, {8, 9, 8}}) {
    checker.Check(test.Description(), test);
  }
}

void NgramRealShapes(Checker& checker) {
  const NgramCase test = {4, 8, 256, LongScript(1400, 9)};
  checker.Check(test.Description(), test);
}

void GatesEachStream(Checker& checker) {
  for (const int d : {128, 5120}) {
    checker.Check(fmt::format("d {}", d), [&](Rig& rig) {
      for (const int tokens : {0, 1, 9}) {
        const AddMemoryArgs args = {
            .streams = rig.Input(tokens, kStreams * d, {.deviation = 0.25F, .writable = true}),
            .memory = rig.Input(tokens, (kStreams + 1) * d, {.deviation = 2}),
            .stream_gains = rig.Floats(kStreams * d, 1, 0.5F),
            .key_gains = rig.Floats(kStreams * d, 1, 0.5F),
            .eps = 1e-20F};
        rig.Run(fmt::format("{} tokens", tokens), [&] { rig->AddMemory(args); });
        rig.Expect("streams", args.streams, rig.Roundings(2));
      }
    });
  }
}

}  // namespace

std::vector<OpCheck> EngramChecks() {
  return {
      {"Engram", "FindsTheRowsOfEachNgram", FindsTheRowsOfEachNgram},
      {"Engram", "GatesEachStream", GatesEachStream},
      {"Engram", "RealShapes", NgramRealShapes},
  };
}

}  // namespace hadal::suite
