// Constraints whose masks are made on another thread, through the whole driver.
#include <gtest/gtest.h>

#include <memory>
#include <vector>

#include "engine/driver.h"
#include "engine/testing/deferred_backend.h"
#include "engine/testing/hash_constraint.h"
#include "engine/testing/tiny_model.h"
#include "engine/testing/workload.h"
#include "engine/validate.h"

namespace hadal {
namespace {

// Allows what HashConstraint does. One mask is late, and each later step needs several tries.
class LateConstraint final : public TokenConstraint {
 public:
  LateConstraint(int late_mask, int failing_try)
      : late_mask_(late_mask), failing_try_(failing_try) {}

  bool FillMask(std::span<uint32_t> mask) override {
    EXPECT_TRUE(!IsSlow() || is_prepared_);
    if (++num_masks_ == late_mask_) throw MaskIsLate();
    return plain_.FillMask(mask);
  }
  bool Accept(int32_t token) override { return plain_.Accept(token); }
  void Rollback(int num_tokens) override { plain_.Rollback(num_tokens); }
  bool IsSlow() const override { return num_masks_ >= late_mask_; }
  bool Prepare(std::span<const int32_t> /*drafts*/) override {
    if (++num_tries_ == failing_try_) Fail(ErrorCode::kInvalidArgument, "too slow");
    is_prepared_ = num_tries_ % 4 == 0;
    return is_prepared_;
  }

 private:
  HashConstraint plain_;
  int late_mask_;
  int failing_try_;
  int num_masks_ = 0;
  int num_tries_ = 0;
  bool is_prepared_ = false;
};

struct OverlappingDevices final : RankDevices {
  std::unique_ptr<Backend> NewBackend(const BackendOptions& /*options*/) const override {
    return CreateDeferredBackend(counts);
  }
  mutable DeferredCounts counts;
};

TEST(SlowConstraint, HoldsNobodyElseAndGivesTheTokensOfAQuickOne) {
  const TinyModel model("deepseek_v3", R"({"vocab_size": 4})");
  for (const int depth : {0, 3}) {
    EngineOptions options = model.options();
    options.speculative_num_steps = depth;
    Driver driver(options, std::make_shared<OverlappingDevices>());
    Harness harness(driver);
    const auto add = [&](std::shared_ptr<TokenConstraint> constraint) {
      return harness.Add(ValidateRequest({.prompt = {1, 2},
                                          .sampling = {.seed = 1},
                                          .max_tokens = 30,
                                          .ignore_eos = true,
                                          .constraint = std::move(constraint)},
                                         driver.info()));
    };
    const int quick = add(std::make_shared<HashConstraint>());
    const int failing = add(std::make_shared<LateConstraint>(2, 9));
    std::vector<int> slow;
    for (const int late_mask : {1, 2, 3, 6}) {
      slow.push_back(add(std::make_shared<LateConstraint>(late_mask, -1)));
    }
    for (int step = 0; step < 32; ++step) harness.Advance();
    EXPECT_EQ(harness.outcome(quick).finish_reason, FinishReason::kLength);
    harness.Drain();
    for (const int index : slow)
      EXPECT_EQ(harness.outcome(index).tokens, harness.outcome(quick).tokens);
    EXPECT_EQ(harness.outcome(failing).finish_reason, FinishReason::kError);
    EXPECT_EQ(driver.Stats().used_pages, 0);
  }
}

}  // namespace
}  // namespace hadal
