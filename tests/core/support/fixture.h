// A few ops on vectors of float32, and a queue on the test backend to record them in.
#pragma once

#include <gtest/gtest.h>

#include "engine/schedule/queue.h"
#include "support/test_backend.h"

namespace torchtpu::testing {

using namespace engine;
using Floats = std::vector<float>;
using Strings = std::vector<std::string>;

Call fill(int64_t length, float value);
Call draw(int64_t length);  // Stands for random numbers.
Call add(const ArrayPtr& a, const ArrayPtr& b);
Call blend(const ArrayPtr& a, const ArrayPtr& b);  // (a - b) / 2 + 1, which stays finite however often it is applied.
Call negate(const ArrayPtr& x);
Call scale(const ArrayPtr& x, float factor);
Call sum(const ArrayPtr& x);
Call pair_at(const ArrayPtr& x, int32_t offset);
Call labelled(const ArrayPtr& x, const char* label);  // Gives x. The backend's log and faults go by labels.
Call checked(const ArrayPtr& x, int32_t index);       // Gives x, and fails its check if `index` is negative.
Call all_reduce(const ArrayPtr& x);                   // Among two ranks that this process plays, so it gives 2 * x.

// For tests without a queue: an array without data, and what `Queue::record` does to a list of calls.
ArrayPtr input(int64_t length = 2);
ArrayPtr append(Calls& calls, Call call, Phase phase = Phase::Other);

// The message of what `action` raises.
std::string error_of(const std::function<void()>& action);
::testing::AssertionResult contains(const std::string& text, const std::string& part);

// Ends the process if a test hangs.
class TimedTest : public ::testing::Test {
 protected:
  TimedTest();
  ~TimedTest() override;
};

// No thread answers `wake`, so a queue moves only when the test calls it.
class QueueTest : public TimedTest {
 protected:
  QueueTest();
  ~QueueTest() override;

  ArrayPtr upload(const Floats& values);
  ArrayPtr run(Call call, Phase phase = Phase::Other);
  void update(ArrayPtr& tensor, Call call, Phase phase = Phase::Other);  // As an op in place does.
  Floats read(const ArrayPtr& array);
  void flush() { queue.flush("a test"); }

  TestBackend backend;
  ProgramCache programs{backend, 1024};
  std::atomic<int> wakes{0};
  Queue queue{0, backend, programs, Wake{&wakes}};
};

}  // namespace torchtpu::testing
