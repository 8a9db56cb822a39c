#include "text/grammar/grammar_cache.h"

#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "base/testing/errors.h"
#include "text/grammar/interruption.h"
#include "text/grammar/rules.h"

namespace hadal {
namespace {

using namespace std::chrono_literals;

struct FakeGrammar final : Grammar {
  std::unique_ptr<TokenConstraint> NewMatcher() const override { return nullptr; }
  size_t memory_bytes() const override { return 100; }
};

std::shared_ptr<const Grammar> CompileAtOnce(const GrammarSource& /*source*/) {
  return std::make_shared<FakeGrammar>();
}

// A compilation that goes on until it is interrupted.
struct EndlessCompilation {
  GrammarCache::Compile Function() const {
    return [begun = begun, ended = ended](const GrammarSource&) -> std::shared_ptr<const Grammar> {
      begun->set_value();
      try {
        for (;; Checkpoint()) std::this_thread::sleep_for(10us);
      } catch (...) {
        ended->set_value();
        throw;
      }
    };
  }
  bool Ends() const { return ended->get_future().wait_for(60s) == std::future_status::ready; }

  std::shared_ptr<std::promise<void>> begun = std::make_shared<std::promise<void>>();
  std::shared_ptr<std::promise<void>> ended = std::make_shared<std::promise<void>>();
};

// XGrammar, for a vocabulary of single bytes.
GrammarCache::Compile ByteCompiler() {
  std::vector<std::string> texts = {""};
  for (int byte = 1; byte < 128; ++byte) texts.emplace_back(1, static_cast<char>(byte));
  return [compiler = std::make_shared<GrammarCompiler>(texts, std::vector{0})](
             const GrammarSource& source) { return compiler->Compile(source); };
}

TEST(GrammarCache, CompilesOnceAndForgetsWhatWasUsedLongestAgo) {
  for (const GrammarCacheLimits& limits : {GrammarCacheLimits{.grammars = 3}, {.bytes = 250}}) {
    GrammarCache cache(limits);
    std::string compiled;
    for (const char name : std::string_view("abacadab")) {
      cache.Get({{name}}, [&](const GrammarSource& source) {
        compiled += source.rule;
        return CompileAtOnce(source);
      });
    }
    EXPECT_EQ(compiled, "abcdb");
  }
}

TEST(GrammarCache, ACompilationPastItsTimeIsRefusedAndEnds) {
  GrammarCache cache({.compile_time = 1ms});
  const EndlessCompilation endless;
  EXPECT_TRUE(FailsWith("s to compile", [&] { cache.Get({"a"}, endless.Function()); }));
  EXPECT_TRUE(endless.Ends());
}

TEST(GrammarCache, ASlowCompilationMakesWayAndEndsWhenItsRequestLeaves) {
  GrammarCache cache(
      {.compile_time = 600s, .quick_time = 0ms, .quick_compilations = 1, .slow_compilations = 1});
  const EndlessCompilation endless;
  std::jthread waiter([&](const std::stop_token& stop) {
    EXPECT_TRUE(FailsWith("cancelled", [&] { cache.Get({"a"}, endless.Function(), stop); }));
  });
  endless.begun->get_future().wait();
  const auto also_slow = [](const GrammarSource& source) {
    for (int i = 0; i < 400; ++i, Checkpoint()) std::this_thread::sleep_for(100us);
    return CompileAtOnce(source);
  };
  EXPECT_NE(cache.Get({"b"}, also_slow), nullptr);
  waiter = {};
  EXPECT_TRUE(endless.Ends());
  EXPECT_NE(cache.Get({"a"}, CompileAtOnce), nullptr);
}

TEST(GrammarCache, OneThatGetsNoTurnMayBeTriedAgain) {
  GrammarCache cache({.waiting_time = 1ms, .threads = 0});
  EXPECT_TRUE(FailsWith("too many grammars", [&] { cache.Get({"a"}, CompileAtOnce); }));
  EXPECT_EQ(cache.StatusOf({"a"}), GrammarCache::Status::kPending);
}

TEST(GrammarCache, ACompilationPastItsMemoryIsRefused) {
  // XGrammar would take gigabytes for this.
  std::string properties = R"("p": {})";
  for (int i = 0; i < 4000; ++i) properties += fmt::format(R"(, "p{}": {{}})", i);
  const GrammarSource source = {R"({"type": "json_schema", "json_schema": {"properties": {)" +
                                properties + R"(}, "maxProperties": 2000}})"};
  GrammarCache cache({.compile_time = 600s, .compile_bytes = 16 << 20});
  EXPECT_TRUE(FailsWith("over 16 MiB to compile", [&] { cache.Get(source, ByteCompiler()); }));
  EXPECT_EQ(cache.StatusOf(source), GrammarCache::Status::kRefused);
}

TEST(Interruption, XGrammarSurvivesItAtAnyPoint) {
  const GrammarCache::Compile compile = ByteCompiler();
  std::string rules = "root ::= r0 \"a\" root?\n";
  for (int i = 0; i < 30; ++i) rules += fmt::format("r{} ::= [a-c]{{2,5}} r{} | \"x\"\n", i, i + 1);
  const GrammarSource sources[] = {{rule::Ebnf(rules + "r30 ::= [^y]*")},
                                   {rule::Ebnf(rules + "r30 ::= gone")},  // It fails.
                                   {rule::Regex("a^b[a-z]{9}")},          // It warns.
                                   {rule::Regex("([a-z]+ ?){1,3}")}};
  for (const GrammarSource& source : sources) {
    int num_interrupted = 0;
    for (int last = 0;; last += 1 + last / 8) {
      int num_checks = 0;
      try {
        RunInterruptibly([&] { compile(source); },
                         [&](size_t) {
                           if (num_checks++ == last) throw std::logic_error("enough");
                         });
      } catch (const std::logic_error&) {
        ++num_interrupted;
        continue;
      } catch (const Error& error) {
        EXPECT_NE(std::string(error.what()).find("gone"), std::string::npos) << error.what();
      }
      break;
    }
    EXPECT_GT(num_interrupted, 0) << source.rule;
  }
  const auto matcher = compile(sources[3])->NewMatcher();
  EXPECT_TRUE(matcher->Accept('a') && !matcher->Accept('A'));
}

}  // namespace
}  // namespace hadal
