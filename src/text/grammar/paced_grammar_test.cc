#include "text/grammar/paced_grammar.h"

#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "base/testing/errors.h"
#include "text/grammar/reply_constraint.h"
#include "text/grammar/rules.h"
#include "text/markers.h"
#include "text/testing/vocabularies.h"

namespace hadal {
namespace {

using namespace std::chrono_literals;

// Parsing takes cubic time.
constexpr std::string_view kAmbiguous = "root ::= e \".\"\ne ::= e e | [a-c]";

size_t ByteMaskWords() { return (ByteTokenizer().size() + 31) / 32; }
int32_t ByteEnd() { return *ByteTokenizer().FindAddedToken(marker::kEos); }

std::shared_ptr<const Grammar> CompileForBytes(std::string_view ebnf) {
  std::vector<std::string> texts(ByteTokenizer().size());
  for (int byte = 1; byte < 128; ++byte) texts[byte] = {static_cast<char>(byte)};
  return GrammarCompiler(texts, {ByteEnd()}).Compile({rule::Ebnf(ebnf)});
}

// The masks of one step, got as the engine gets them. An empty one allows any token.
std::vector<std::vector<uint32_t>> StepMasks(TokenConstraint& constraint,
                                             std::span<const int32_t> drafts, int& num_late) {
  while (constraint.IsSlow() && !constraint.Prepare(drafts)) std::this_thread::sleep_for(100us);
  std::vector<std::vector<uint32_t>> masks;
  size_t num_taken = 0;
  try {
    for (;; ++num_taken) {
      if (!constraint.FillMask(masks.emplace_back(ByteMaskWords()))) masks.back().clear();
      if (num_taken == drafts.size() || !constraint.Accept(drafts[num_taken])) break;
    }
  } catch (const MaskIsLate&) {
    constraint.Rollback(num_taken);
    EXPECT_TRUE(constraint.IsSlow());
    return StepMasks(constraint, drafts, ++num_late);
  }
  constraint.Rollback(num_taken);
  return masks;
}

TEST(PacedGrammar, GivesTheSameMasksOnWhicheverThread) {
  const auto plain = CompileForBytes(kAmbiguous);
  const int32_t think_end = *ByteTokenizer().FindAddedToken(marker::kThinkEnd);
  const int32_t alphabet[] = {'a', 'b', 'c', 'z', think_end};
  std::mt19937 random;
  int num_late = 0;
  for (const PaceLimits& limits : {PaceLimits{.longest_hold = 0ns},
                                   {.longest_hold = 30us},
                                   {.quick_step = 0ns, .always_quick = 0ns},
                                   {}}) {
    const GrammarScope scope = {.start = ReplyStart::kReasoning};
    const auto expected = ConstrainReply(ByteTokenizer(), {ByteEnd()}, *plain, scope);
    const auto paced = ConstrainReply(ByteTokenizer(), {ByteEnd()},
                                      *PaceGrammar(plain, ByteMaskWords(), limits), scope);
    for (int step = 0; step < 40; ++step) {
      std::vector<int32_t> drafts(random() % 4);
      for (int32_t& draft : drafts) draft = alphabet[random() % std::size(alphabet)];
      const auto masks = StepMasks(*expected, drafts, num_late);
      ASSERT_EQ(StepMasks(*paced, drafts, num_late), masks) << "step " << step;
      drafts.resize(random() % masks.size());
      drafts.push_back(alphabet[random() % 3]);
      for (const int32_t token : drafts)
        ASSERT_TRUE(expected->Accept(token) && paced->Accept(token));
    }
  }
  EXPECT_GT(num_late, 0);
}

TEST(PacedGrammar, OneTooSlowToFollowFailsWithoutHoldingItsCaller) {
  const auto matcher =
      PaceGrammar(CompileForBytes(kAmbiguous), ByteMaskWords(), {.most_saved = 20ms})->NewMatcher();
  // To follow these would take hours.
  for (int i = 0; i < 50000; ++i) ASSERT_TRUE(matcher->Accept('a'));
  EXPECT_TRUE(matcher->IsSlow());
  int num_late = 0;
  EXPECT_TRUE(FailsWith("less ambiguous", [&] { StepMasks(*matcher, {}, num_late); }));
}

TEST(PacedGrammar, TheStartOfAReplyIsCheckedInTimeOrNotAtAll) {
  const auto grammar = CompileForBytes(kAmbiguous);
  const std::vector<int32_t> tokens(50000, 'a');
  EXPECT_TRUE(AcceptInTime(*grammar->NewMatcher(), std::span(tokens).first(9), {}));
  EXPECT_FALSE(AcceptInTime(*grammar->NewMatcher(), std::vector<int32_t>{'a', 'z'}, {}));
  EXPECT_TRUE(FailsWith("less ambiguous", [&] {
    AcceptInTime(*grammar->NewMatcher(), tokens, {}, {.most_saved = 20ms});
  }));
  std::stop_source stop;
  stop.request_stop();
  EXPECT_TRUE(FailsWith("cancelled",
                        [&] { AcceptInTime(*grammar->NewMatcher(), tokens, stop.get_token()); }));
}

}  // namespace
}  // namespace hadal
