#include "support/fixture.h"

namespace torchtpu::testing {
namespace {

using Numbers = std::vector<int32_t>;

constexpr int64_t kLarge = 16 << 10;  // The least length at which any buffer is worth donating.

Strings ops_of(const Plan& plan) {
  Strings ops;
  for (const Call* call : plan.calls) ops.emplace_back(call->site.op);
  return ops;
}

// Appends an op in place on an array that nothing else holds.
ArrayPtr append_update(Calls& calls, int64_t length) {
  const ArrayPtr old = input(length);
  ArrayPtr updated = append(calls, negate(old));
  updated->replaces(*old);
  return updated;
}

TEST(Plans, LeaveOutCallsThatNothingNeeds) {
  Calls calls;
  const ArrayPtr held = append(calls, sum(append(calls, negate(input()))));
  append(calls, scale(append(calls, fill(2, 0)), 2));
  EXPECT_EQ(ops_of(Plan(calls)), (Strings{"negate", "sum"}));
  drop_dead_calls(calls);
  EXPECT_EQ(calls.size(), 2);
}

TEST(Plans, KeepChecksThatAreDueAndCollectives) {
  Calls calls;
  append(calls, checked(append(calls, negate(input())), 0));
  append(calls, all_reduce(input()));
  EXPECT_EQ(ops_of(Plan(calls)), (Strings{"negate", "checked", "all_reduce"}));
  calls[1].checks = Call::Checks::Made;
  EXPECT_EQ(ops_of(Plan(calls)), Strings{"all_reduce"});
}

TEST(Plans, ReadEachInputOnceAndGiveOnlyWhatIsHeld) {
  Calls calls;
  const ArrayPtr x = input();
  const ArrayPtr first = append(calls, add(x, x));
  const ArrayPtr last = append(calls, add(append(calls, negate(first)), x));
  const Plan plan(calls);
  EXPECT_EQ(plan.inputs, std::vector{x.get()});
  EXPECT_EQ(plan.outputs, (std::vector{first.get(), last.get()}));
  EXPECT_EQ(plan.interface.outputs, (Numbers{0, 2}));
}

TEST(Plans, LoseTheDependantsOfALostInput) {
  Calls earlier;
  const ArrayPtr lost = append(earlier, fill(2, 0));
  mark_lost(earlier[0], taint_of(std::make_shared<Failure>()));
  Calls calls;
  const ArrayPtr dependant = append(calls, negate(append(calls, negate(lost))));
  const ArrayPtr unrelated = append(calls, sum(input()));
  EXPECT_EQ(ops_of(Plan(calls)), Strings{"sum"});
  EXPECT_TRUE(dependant->is_lost());
  EXPECT_FALSE(unrelated->is_lost());
}

ir::Hash key_of(Call call) {
  Calls calls;
  const ArrayPtr held = append(calls, std::move(call));
  return Plan(calls).key;
}

TEST(Keys, IgnoreWhichArraysAndScalarsAreGiven) { EXPECT_EQ(key_of(scale(input(), 2)), key_of(scale(input(), 3))); }

TEST(Keys, TellApartOpsSizesAndWiring) {
  const ArrayPtr x = input();
  EXPECT_NE(key_of(add(x, input())), key_of(blend(x, input())));
  EXPECT_NE(key_of(add(x, input())), key_of(add(x, x)));
  EXPECT_NE(key_of(negate(input(2))), key_of(negate(input(3))));
}

TEST(Keys, TellApartTheInterfacesOfOneGraph) {
  Calls calls;
  ArrayPtr middle = append_update(calls, 2);
  const ArrayPtr last = append(calls, sum(middle));
  const Plan donating(calls);
  const Plan keeping(calls, /*donates=*/false);
  middle.reset();
  const Plan giving_less(calls);
  EXPECT_EQ(donating.computation, keeping.computation);
  EXPECT_EQ(donating.computation, giving_less.computation);
  EXPECT_NE(donating.key, keeping.key);
  EXPECT_NE(keeping.key, giving_less.key);
}

TEST(Donation, AnUpdatedTensorGetsItsOwnBufferBeforeAnyOtherResultDoes) {
  Calls calls;
  const ArrayPtr other = append(calls, fill(kLarge, 0));
  const ArrayPtr updated = append_update(calls, kLarge);
  EXPECT_EQ(Plan(calls).interface.donations, Numbers{1});
}

TEST(Donation, AnUnrelatedBufferIsReusedOnlyIfItIsLargeAndFits) {
  Calls calls;
  const ArrayList held{append(calls, negate(input(2))), append(calls, sum(input(2 * kLarge))),
                       append(calls, add(input(kLarge), input(kLarge)))};
  EXPECT_EQ(Plan(calls).interface.donations, (Numbers{-1, -1, 2, -1}));
}

TEST(Donation, AHeldInputIsNeverDonated) {
  Calls calls;
  const ArrayPtr updated = append_update(calls, kLarge);
  ArrayPtr old = calls[0].inputs[0];
  EXPECT_EQ(Plan(calls).interface.donations, Numbers{-1});
  old.reset();
  EXPECT_EQ(Plan(calls).interface.donations, Numbers{0});
}

using DonationInAQueue = QueueTest;

TEST_F(DonationInAQueue, AnAliasKeepsItsValueThroughAnUpdate) {
  ArrayPtr x = upload({1, 2});
  const ArrayPtr alias = x;
  for (int i = 0; i < 3; ++i) {
    update(x, scale(x, 2));
    flush();
  }
  EXPECT_EQ(read(x), (Floats{8, 16}));
  EXPECT_EQ(read(alias), (Floats{1, 2}));
  EXPECT_EQ(backend.donations, 2);
}

TEST_F(DonationInAQueue, DoesNotDependOnHowFarTheCompilerIs) {
  const auto train = [&] {
    ArrayPtr x = upload({1, 2});
    for (int i = 0; i < 3; ++i) {
      const ArrayPtr total = run(sum(x));
      flush();
      update(x, scale(x, 2));
      flush();
    }
    return read(x);
  };
  backend.compile_pace = Pace::WhenAwaited;
  EXPECT_EQ(train(), (Floats{8, 16}));
  EXPECT_EQ(backend.donations, 3);
  EXPECT_EQ(train(), (Floats{8, 16}));
  EXPECT_EQ(backend.compiled.size(), 2);
}

TEST_F(DonationInAQueue, WhatOnlyDeadCallsReadIsFreedBeforeTheLaunch) {
  backend.bytes = 1000;
  run(negate(upload(Floats(200))));
  EXPECT_EQ(read(run(fill(100, 1))), Floats(100, 1));
  backend.compile_pace = Pace::WhenTold;
  run(negate(upload(Floats(200))));
  const ArrayPtr waiting = run(fill(2, 1));
  flush();
  EXPECT_EQ(resident_bytes(0), 0);
}

}  // namespace
}  // namespace torchtpu::testing
