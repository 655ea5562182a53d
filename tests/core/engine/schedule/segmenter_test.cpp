#include <algorithm>
#include <random>

#include "engine/schedule/loops.h"
#include "support/fixture.h"

namespace torchtpu::testing {
namespace {

using Segments = std::vector<Segment>;

// Such as "3 for a host read".
Strings describe(const Segments& segments) {
  Strings cuts;
  for (const Segment& segment : segments) cuts.push_back(c10::str(segment.calls.size(), " for ", segment.reason.text));
  return cuts;
}

// Each turn has two calls for each of the weights.
void append_turns(Calls& calls, const ArrayList& weights, int turns) {
  ArrayPtr x = input();
  for (int turn = 0; turn < turns; ++turn) {
    for (const ArrayPtr& weight : weights) x = append(calls, negate(append(calls, add(x, weight))));
  }
}

ArrayList inputs(size_t count) {
  ArrayList arrays;
  while (arrays.size() < count) arrays.push_back(input());
  return arrays;
}

class Segmenter : public ::testing::Test {
 protected:
  Strings cut_before(Phase next) { return describe(cut_before_op(pending, hints, next)); }
  Segments cut_for_read() { return cut_all(pending, hints, {"a read"}); }

  // As a queue does, where no cut is due.
  ArrayPtr record(Call call, Phase phase = Phase::Other) {
    EXPECT_EQ(cut_before(phase), Strings{});
    return append(pending, std::move(call), phase);
  }

  void record_passes() {
    const ArrayPtr activation = record(negate(x), Phase::Forward);
    updated = record(negate(record(negate(activation), Phase::Backward)));
  }

  Calls pending;
  Hints hints;
  const ArrayPtr x = input();
  ArrayPtr updated;
};

TEST_F(Segmenter, AStepEndsAtTheOpAfterItsHint) {
  record_passes();
  hints.step_end = {"the end of a step", "train.py:9"};
  const Segments segments = cut_before_op(pending, hints, Phase::Other);
  ASSERT_EQ(describe(segments), Strings{"3 for the end of a step"});
  EXPECT_STREQ(segments[0].reason.line, "train.py:9");
  EXPECT_TRUE(segments[0].is_training_step);
  EXPECT_TRUE(pending.empty());
  record_passes();
}

TEST_F(Segmenter, AForwardPassAfterABackwardPassEndsAStep) {
  record_passes();
  EXPECT_EQ(cut_before(Phase::Recompute), Strings{});
  EXPECT_EQ(cut_before(Phase::Forward), Strings{"3 for a forward pass after a backward pass"});
}

TEST_F(Segmenter, AReadAfterTheEndOfAStepOnlyBringsItsCutForward) {
  record_passes();
  hints.step_end = {"the end of a step"};
  const Segments segments = cut_for_read();
  ASSERT_EQ(describe(segments), Strings{"3 for the end of a step"});
  EXPECT_TRUE(segments[0].is_training_step);
}

TEST_F(Segmenter, OnlyAWholeStepWithABackwardPassIsATrainingStep) {
  record_passes();
  EXPECT_FALSE(cut_for_read().at(0).is_training_step);
  record(negate(x), Phase::Forward);
  hints.step_end = {"the end of a step"};
  EXPECT_FALSE(cut_for_read().at(0).is_training_step);
}

TEST_F(Segmenter, NothingPendingGivesNoSegment) {
  hints.step_end = {"the end of a step"};
  EXPECT_EQ(cut_before(Phase::Other), Strings{});
  EXPECT_EQ(hints.step_end.text, nullptr);
}

TEST_F(Segmenter, TheLastThreeScalarsOfTheForwardPassAreItsLosses) {
  ArrayList scalars;
  for (int i = 0; i < 4; ++i) scalars.push_back(record(sum(input()), Phase::Forward));
  record(negate(x), Phase::Forward);
  const ArrayPtr gradient = record(sum(x), Phase::Backward);
  EXPECT_TRUE(cut_for_read().at(0).pins == (ArrayList{scalars[3], scalars[2], scalars[1]}));
}

TEST_F(Segmenter, WithoutABackwardPassThereAreNoLosses) {
  record(sum(x), Phase::Forward);
  EXPECT_TRUE(cut_for_read().at(0).pins.empty());
}

TEST_F(Segmenter, AnOptimizersStateIsMadeAheadOfTheStep) {
  record_passes();
  for (int i = 0; i < 2; ++i) {
    const ArrayPtr state = record(fill(2, 0));
    pending.back().makes_state = true;
    record(add(state, x));
  }
  const std::string state = "1 for the initialisation of an optimizer";
  const Segments segments = cut_for_read();
  ASSERT_EQ(describe(segments), (Strings{state, state, "5 for a read"}));
  EXPECT_TRUE(segments[0].calls[0].makes_state && segments[1].calls[0].makes_state);
}

TEST_F(Segmenter, OnlyManyLargeDrawsBeforeAnyForwardPassAreAModelsWeights) {
  const auto cuts_of = [&](int draws, int64_t length, Phase phase) {
    for (int i = 0; i < draws; ++i) record(draw(length), phase);
    return describe(cut_for_read());
  };
  EXPECT_EQ(cuts_of(8, 2 << 20, Phase::Other), Strings(8, "1 for the initialisation of a large model"));
  EXPECT_EQ(cuts_of(7, 8 << 20, Phase::Other), Strings{"7 for a read"});
  EXPECT_EQ(cuts_of(8, 1 << 20, Phase::Other), Strings{"8 for a read"});
  EXPECT_EQ(cuts_of(8, 2 << 20, Phase::Forward), Strings{"8 for a read"});
}

TEST_F(Segmenter, ALoopIsCutIntoLikeSegmentsAndItsLastTurnsStay) {
  append(pending, fill(2, 0));
  append_turns(pending, inputs(3), 180);
  Strings expected(6, "192 for a loop that repeats");
  expected[0] = "1 for a loop that repeats";
  EXPECT_EQ(cut_before(Phase::Other), expected);
  EXPECT_EQ(pending.size(), 20 * 6);
}

TEST_F(Segmenter, AShortLoopStaysWhole) {
  append_turns(pending, inputs(1), 200);
  EXPECT_EQ(describe(cut_for_read()), Strings{"400 for a read"});
}

TEST_F(Segmenter, PendingCallsAreCapped) {
  ArrayPtr y = x;
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the calls must only not repeat.
  while (pending.size() < 65535) y = append(pending, random() % 2 ? negate(y) : add(y, y));
  y = record(negate(y));
  EXPECT_EQ(cut_before(Phase::Other), Strings{"65536 for the cap on pending work"});
}

TEST_F(Segmenter, UploadedBytesAreCapped) {
  hints.uploaded_bytes = int64_t{1} << 30;
  record(negate(x));
  ++hints.uploaded_bytes;
  EXPECT_EQ(cut_before(Phase::Other), Strings{"1 for the cap on pending work"});
  EXPECT_EQ(hints.uploaded_bytes, 0);
}

TEST_F(Segmenter, ACutForAnotherRankEndsAtTheLastCollective) {
  record(negate(record(all_reduce(record(negate(record(all_reduce(x))))))));
  EXPECT_EQ(cut_after_collectives(pending).calls.size(), 3);
  EXPECT_EQ(pending.size(), 1);
}

TEST_F(Segmenter, EachTurnOfALoopThatDropsItsResultsIsASegmentThatGivesThem) {
  const ArrayPtr start = record(scale(x, 2));
  for (int turn = 0; turn < 9; ++turn) record(sum(record(negate(start))));
  const Segments segments = cut_for_read();
  Strings expected(10, "2 for a turn of a timed loop");
  expected[0] = "1 for the start of a timed loop";
  ASSERT_EQ(describe(segments), expected);
  for (const Segment& turn : std::span(segments).subspan(1)) EXPECT_TRUE(turn.pins == turn.calls[1].outputs);
}

TEST_F(Segmenter, EqualCallsThatAreHeldAreTurnsToo) {
  ArrayList held;
  for (int turn = 0; turn < 5; ++turn) held.push_back(record(negate(x)));
  EXPECT_EQ(describe(cut_for_read()), Strings(5, "1 for a turn of a timed loop"));
}

TEST_F(Segmenter, TheLastTurnOfATimedLoopStaysUntilTheLoopHasEnded) {
  for (int turn = 0; turn < 512; ++turn) record(sum(record(negate(x))));
  EXPECT_EQ(cut_before(Phase::Other), Strings(511, "2 for a turn of a timed loop"));
  EXPECT_EQ(pending.size(), 2);
}

TEST_F(Segmenter, AStepHasNoTimedLoop) {
  for (int turn = 0; turn < 9; ++turn) record(negate(x));
  hints.step_end = {"the end of a step"};
  EXPECT_EQ(describe(cut_for_read()), Strings{"9 for the end of a step"});
}

TEST_F(Segmenter, WorkThatLeavesNothingIsGivenOnlyAtAMarkThatNoReadPrecedes) {
  const auto pins_of_dead_call = [&](bool is_at_mark) {
    record(negate(x));
    hints.is_at_mark = is_at_mark;
    return cut_for_read().at(0).pins.size();
  };
  EXPECT_EQ(pins_of_dead_call(true), 1);
  EXPECT_EQ(pins_of_dead_call(false), 0);
  EXPECT_EQ(pins_of_dead_call(true), 0);
}

std::string loop_in(const Calls& calls) {
  const std::optional<Loop> loop = find_loop(calls);
  return loop ? c10::str(loop->iterations, " turns of ", loop->period, " from ", loop->start) : "none";
}

TEST(Loops, AreFoundBetweenAPrologueAndAnEpilogue) {
  Calls calls;
  for (int i = 0; i < 3; ++i) append(calls, sum(input()));
  append_turns(calls, inputs(1), 30);
  append(calls, sum(input()));
  EXPECT_EQ(loop_in(calls), "30 turns of 2 from 3");
}

TEST(Loops, LikeLayersAreNoLoop) {
  Calls calls;
  append_turns(calls, inputs(40), 1);
  EXPECT_EQ(loop_in(calls), "none");
}

TEST(Loops, BatchesThatComeWhileItRunsAreNoLayersWeights) {
  Calls calls;
  ArrayPtr total = append(calls, fill(2, 0));
  for (int i = 0; i < 30; ++i) total = append(calls, add(total, append(calls, negate(input()))));
  EXPECT_EQ(loop_in(calls), "30 turns of 2 from 1");
}

TEST(Loops, ATurnThroughLikeLayersIsOneTurn) {
  Calls calls;
  append_turns(calls, inputs(4), 10);
  EXPECT_EQ(loop_in(calls), "10 turns of 8 from 0");
}

TEST(Loops, ABatchThatEachTurnReadsTwiceIsNoWeight) {
  Calls calls;
  const ArrayPtr weight = input();
  for (const ArrayPtr& batch : inputs(20)) {
    append(calls, blend(append(calls, add(batch, weight)), weight));
    append(calls, negate(batch));
  }
  EXPECT_EQ(loop_in(calls), "20 turns of 3 from 0");
}

// A script of loops, steps and state. Each call's number stands where the profiler's would.
struct Script {
  explicit Script(uint32_t seed) : random(seed) {
    const ArrayPtr weight = input();
    const Calls ops{negate(weight), sum(weight), add(weight, weight), fill(2, 0), draw(4 << 20)};
    for (int part = 0; part < 12; ++part) {
      Calls turn(1 + random() % 9);
      for (Call& call : turn) {
        call = ops[random() % ops.size()];
        call.makes_state = call.inputs.empty() && random() % 16 == 0;
      }
      const auto phase = static_cast<Phase>(random() % 4);
      for (auto turns = 1 + random() % (random() % 3 ? 4 : 300); turns > 0; --turns) {
        for (const Call& call : turn) record(call, phase);
      }
      if (random() % 4 == 0) hints.step_end = {"the end of a step"};
      if (random() % 4 == 0) take(cut_all(pending, hints, {"a read"}));
    }
    take(cut_all(pending, hints, {"a read"}));
  }

  void record(Call call, Phase phase) {
    take(cut_before_op(pending, hints, phase));
    call.site.correlation.op = count++;
    append(pending, std::move(call), phase);
  }

  void take(Segments cut) { std::ranges::move(cut, std::back_inserter(segments)); }

  std::mt19937 random;
  Calls pending;
  Hints hints;
  int32_t count = 0;
  Segments segments;
};

TEST(RandomScripts, LoseNoCallAndMoveOnlyStateAndOnlyForwards) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    const Script script(seed);
    std::vector<int> times_seen(script.count);
    int32_t latest = -1;  // Of the calls that make no state.
    for (const Segment& segment : script.segments) {
      ASSERT_FALSE(segment.calls.empty());
      for (const Call& call : segment.calls) {
        ++times_seen[call.site.correlation.op];
        ASSERT_GT(call.site.correlation.op, latest);
        if (!call.makes_state) latest = call.site.correlation.op;
      }
    }
    EXPECT_EQ(times_seen, std::vector(script.count, 1));
  }
}

TEST(RandomScripts, AreCutAlikeEachTime) {
  for (uint32_t seed = 0; seed < 10; ++seed) {
    const Script first(seed);  // It stays alive, so the second has its arrays at other addresses.
    EXPECT_EQ(describe(Script(seed).segments), describe(first.segments)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace torchtpu::testing
