#include "engine/base/settings.h"
#include "support/fixture.h"

namespace torchtpu::testing {
namespace {

// Each step triples the weights: their gradient is twice themselves.
struct Model {
  const char* label;
  ArrayPtr weights;
  ArrayPtr loss{};
  ArrayPtr gradient{};
  int32_t index = 0;  // The step's check fails if it is negative.
  int32_t offset = 0;
  bool reduces = false;
};

class Borrowing : public QueueTest {
 protected:
  // Leaves the step pending, with its gradient held.
  void record_step(Model& m) {
    m.loss = run(sum(run(pair_at(m.weights, m.offset), Phase::Forward)), Phase::Forward);
    m.gradient = run(labelled(run(scale(m.weights, 2), Phase::Backward), m.label), Phase::Backward);
    m.gradient = run(checked(m.gradient, m.index), Phase::Backward);
    if (m.reduces) m.gradient = run(all_reduce(m.gradient), Phase::Backward);
    update(m.weights, add(m.weights, m.gradient));
    queue.end_step(nullptr);
  }

  // After two steps their program lends.
  void train(Model& m, int steps = 2, bool holds_gradient = false) {
    for (int i = 0; i < steps; ++i) {
      record_step(m);
      if (!holds_gradient) m.gradient.reset();
      queue.begin_op(Phase::Forward);
    }
  }

  // Gives whether a step that is cut by a read of its loss borrows.
  bool borrows_for_a_read(Model& m) {
    const int64_t before = counters.borrows;
    record_step(m);
    read(m.loss);
    return counters.borrows > before;
  }

  Model model{"model", upload({1, 2, 3})};
};

TEST_F(Borrowing, ReadingTheLossCostsNoCompileAndCountsAsNoCacheHit) {
  train(model);
  const int64_t hits = counters.cache_hits;
  record_step(model);
  EXPECT_EQ(read(model.loss), Floats{27});
  EXPECT_EQ(read(model.weights), (Floats{27, 54, 81}));
  EXPECT_EQ(backend.compiled.size(), 1);
  EXPECT_EQ(counters.borrows, 1);
  EXPECT_EQ(counters.cache_hits, hits);
}

TEST_F(Borrowing, AProgramThatRanOnceDoesNotLend) {
  train(model, 1);
  EXPECT_FALSE(borrows_for_a_read(model));
}

TEST_F(Borrowing, ALenderThatGivesMoreNeedsNoRead) {
  train(model, 2, /*holds_gradient=*/true);
  train(model, 1);
  EXPECT_EQ(counters.borrows, 1);
  EXPECT_EQ(backend.compiled.size(), 1);
  EXPECT_EQ(read(model.weights), (Floats{27, 54, 81}));
}

TEST_F(Borrowing, ALenderThatGivesLessNeedsARead) {
  train(model);
  train(model, 1, /*holds_gradient=*/true);
  EXPECT_EQ(counters.borrows, 0);
}

TEST_F(Borrowing, ALenderMustGiveWhatIsRead) {
  train(model);
  record_step(model);
  EXPECT_EQ(read(model.gradient), (Floats{18, 36, 54}));
  EXPECT_EQ(counters.borrows, 0);
}

TEST_F(Borrowing, ALenderMustHaveTheSameConstants) {
  train(model);
  model.offset = 1;
  record_step(model);
  EXPECT_EQ(read(model.loss), Floats{45});
  EXPECT_EQ(counters.borrows, 0);
}

TEST_F(Borrowing, AnInputThatIsHeldIsNotDonated) {
  train(model);
  const ArrayPtr before = model.weights;
  train(model, 1);
  EXPECT_EQ(counters.borrows, 1);
  EXPECT_EQ(read(before), (Floats{9, 18, 27}));
}

TEST_F(Borrowing, AnInputThatIsHeldIsNotDonatedThoughADeadCallReadsIt) {
  train(model);
  const ArrayPtr before = model.weights;
  run(negate(before));
  train(model, 1);
  EXPECT_EQ(counters.borrows, 1);
  EXPECT_EQ(read(before), (Floats{9, 18, 27}));
}

TEST_F(Borrowing, WhatTheLenderLacksIsComputedWhenItIsRead) {
  train(model);
  ASSERT_TRUE(borrows_for_a_read(model));
  EXPECT_EQ(backend.launched.size(), 3);
  EXPECT_EQ(read(model.gradient), (Floats{18, 36, 54}));
  EXPECT_EQ(backend.launched.size(), 4);
}

TEST_F(Borrowing, WhatTheLenderLacksIsComputedWhenAnOpUsesIt) {
  train(model);
  ASSERT_TRUE(borrows_for_a_read(model));
  EXPECT_EQ(read(run(negate(model.gradient))), (Floats{-18, -36, -54}));
}

TEST_F(Borrowing, WhatTheLenderLacksIsForgottenOnceNobodyHoldsIt) {
  train(model);
  const c10::weak_intrusive_ptr<Array> old_weights(model.weights);
  ASSERT_TRUE(borrows_for_a_read(model));
  EXPECT_FALSE(old_weights.expired());
  train(model, 1);
  EXPECT_TRUE(old_weights.expired());
  EXPECT_EQ(backend.launched.size(), 4);
}

TEST_F(Borrowing, AFailedCheckIsReportedOnceAndTaintsWhatIsComputedLater) {
  train(model);
  model.index = -1;
  ASSERT_TRUE(borrows_for_a_read(model));
  EXPECT_THROW(queue.synchronize(), c10::IndexError);
  flush();
  const ArrayPtr later = run(negate(model.gradient));
  EXPECT_NO_THROW(queue.synchronize());
  EXPECT_THROW(read(later), c10::IndexError);
}

TEST_F(Borrowing, AStepThatBorrowsCanFailAndBeSplit) {
  train(model);
  backend.faults["model"] = Fault::OutOfMemory;
  ASSERT_TRUE(borrows_for_a_read(model));
  EXPECT_EQ(read(model.loss), Floats{27});
  EXPECT_THROW(read(model.weights), c10::OutOfMemoryError);
  backend.faults.clear();
  EXPECT_EQ(read(model.weights), (Floats{27, 54, 81}));
  EXPECT_EQ(read(model.gradient), (Floats{18, 36, 54}));
}

TEST_F(Borrowing, AStepWithACollectiveNeverBorrows) {
  model.reduces = true;
  train(model);
  EXPECT_FALSE(borrows_for_a_read(model));
  EXPECT_EQ(read(model.weights), (Floats{125, 250, 375}));
}

TEST_F(Borrowing, ALenderThatGaveTooLittleStopsWhileOthersGoOn) {
  Model other{"other", upload({1, 2, 3})};
  train(model);
  train(other);
  ASSERT_TRUE(borrows_for_a_read(model));
  read(model.gradient);
  EXPECT_FALSE(borrows_for_a_read(model));
  EXPECT_TRUE(borrows_for_a_read(other));
}

TEST_F(Borrowing, ALenderThatGaveTooLittleStillLendsWhenItGivesAll) {
  train(model);
  ASSERT_TRUE(borrows_for_a_read(model));
  read(model.gradient);
  const ArrayPtr held = model.weights;
  train(model, 1);
  EXPECT_EQ(counters.borrows, 2);
}

TEST_F(Borrowing, ALenderThatGaveAllIsNotBlamedForAnother) {
  Model other{"other", upload({1, 2, 3})};
  train(model);
  train(other);
  ASSERT_TRUE(borrows_for_a_read(model));
  const ArrayPtr held = other.weights;
  train(other, 1);
  ASSERT_EQ(counters.borrows, 2);
  read(model.gradient);
  EXPECT_FALSE(borrows_for_a_read(model));
  EXPECT_TRUE(borrows_for_a_read(other));
}

}  // namespace
}  // namespace torchtpu::testing
