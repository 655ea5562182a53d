// Random training loops on a backend with random delays and faults, against direct evaluation.
#include <array>
#include <random>

#include "support/fixture.h"

namespace torchtpu::testing {
namespace {

// An array, and what reading it must give.
struct Variable {
  ArrayPtr array;
  Floats values;
  bool is_invalid = false;
};

enum class Op : uint8_t { Blend, Negate, Scale, Check, Label };

struct Instruction {
  Op op;
  size_t to, a, b;
  const char* label = "large";
};

constexpr size_t kWeights = 3;  // The first variables live from step to step, and the others mostly do not.
constexpr size_t kVariables = 7;
constexpr int kSteps = 12;

class RandomLoop : public QueueTest, public ::testing::WithParamInterface<int> {
 protected:
  size_t below(size_t limit) { return random_() % limit; }
  bool one_in(size_t count) { return below(count) == 0; }

  // Each instruction reads only variables that the step has by then.
  std::vector<Instruction> make_step() {
    std::vector<Instruction> step;
    for (size_t to = kWeights; to < kVariables; ++to) {
      step.push_back({static_cast<Op>(below(5)), to, below(to), below(to)});
    }
    for (size_t to = 0; to < kWeights; ++to) step.push_back({Op::Blend, to, to, kVariables - 1 - to});
    return step;
  }

  Variable fresh(size_t length) {
    Floats values(length);
    for (float& value : values) value = static_cast<float>(below(100));
    return {upload(values), values};
  }

  Call call_for(const Instruction& instruction, Variable& result) {
    const Variable& a = variables_[instruction.a];
    const Variable& b = variables_[instruction.b];
    result = {result.array, a.values, a.is_invalid};
    switch (instruction.op) {
      case Op::Blend:
        for (size_t i = 0; i < a.values.size(); ++i) result.values[i] = (a.values[i] - b.values[i]) / 2 + 1;
        result.is_invalid |= b.is_invalid;
        return blend(a.array, b.array);
      case Op::Negate:
        for (float& value : result.values) value = -value;
        return negate(a.array);
      case Op::Scale: {
        const float factor = one_in(2) ? 0.5F : -0.25F;
        for (float& value : result.values) value *= factor;
        return scale(a.array, factor);
      }
      case Op::Check: {
        const bool fails = one_in(20);
        result.is_invalid |= fails;
        return checked(a.array, fails ? -1 : 1);
      }
      default:
        result.is_invalid |= instruction.label != std::string_view("large");
        return labelled(a.array, instruction.label);
    }
  }

  void execute(const Instruction& instruction, Variable& to, Phase phase) {
    Variable result{to.array, {}};
    Call call = call_for(instruction, result);
    update(result.array, std::move(call), phase);
    to = std::move(result);
  }

  void expect_right(const Variable& variable) {
    if (!variable.array) return;
    Floats values;
    std::string error = error_of([&] { values = read(variable.array); });
    // A call that was already on its way may meet the old shortage once more.
    for (int tries = 0; tries < 2 && contains(error, "does not fit"); ++tries) {
      backend.faults["large"] = Fault::None;
      error = error_of([&] { values = read(variable.array); });
    }
    if (variable.is_invalid) {
      EXPECT_EQ(values, Floats{}) << "an invalid array was read";
    } else if (!contains(error, "the chip halted")) {  // That loses all results of a launch.
      EXPECT_EQ(values, variable.values) << error;
    }
  }

  // What a script, the compiler and the device may do between two ops.
  void disturb(const Instruction& next, Phase phase) {
    if (one_in(4)) backend.release_one(random_());
    if (one_in(4)) queue.advance();
    if (one_in(20)) kept_[below(kept_.size())] = variables_[next.a];
    if (one_in(20)) kept_[below(kept_.size())] = {};
    if (one_in(20)) run(negate(variables_[next.a].array), phase);
    if (one_in(80)) flush();
    if (one_in(80)) expect_right(variables_[next.a]);
    if (one_in(40)) backend.faults["large"] = one_in(3) ? Fault::OutOfMemory : Fault::None;
    if (one_in(100)) {
      const char* label = GetParam() % 4 == 0 && one_in(2) ? "halts" : "bad";
      execute({Op::Label, 0, next.a, next.a, label}, one_in(2) ? kept_[0] : variables_[next.a], phase);
    }
  }

  void run_step(const std::vector<Instruction>& step, size_t length) {
    for (Pace* pace : {&backend.compile_pace, &backend.launch_pace, &backend.download_pace}) {
      *pace = one_in(3) ? Pace::AtOnce : Pace::WhenAwaited;
    }
    for (size_t i = 0; i < kWeights; ++i) {
      if (variables_[i].is_invalid && one_in(2)) variables_[i] = fresh(length);
    }
    for (size_t i = 0; i < step.size(); ++i) {
      const Phase phase = i < 2 ? Phase::Forward : step[i].to >= kWeights ? Phase::Backward : Phase::Other;
      disturb(step[i], phase);
      execute(step[i], variables_[step[i].to], phase);
    }
    queue.end_step(nullptr);
    if (one_in(4)) expect_right(variables_[below(kWeights)]);
    if (one_in(8)) expect_right(variables_[below(kVariables)]);
    if (one_in(4)) expect_right(kept_[below(kept_.size())]);
    for (size_t i = kWeights; i < kVariables; ++i) variables_[i] = {};
    queue.begin_op(Phase::Forward);
  }

  std::mt19937 random_{static_cast<uint32_t>(GetParam())};
  std::array<Variable, kVariables> variables_;
  std::array<Variable, 3> kept_;
};

TEST_P(RandomLoop, GivesWhatDirectEvaluationGives) {
  backend.faults = {{"bad", Fault::FailsToCompile}, {"halts", Fault::FailsAfterLaunch}};
  const std::vector<Instruction> step = make_step();
  // From the third length on, programs are padded.
  for (const size_t length : {2, 3, 4, 5}) {
    for (size_t i = 0; i < kWeights; ++i) variables_[i] = fresh(length);
    for (int i = 0; i < kSteps && !HasFailure(); ++i) run_step(step, length);
    for (const Variable& variable : variables_) expect_right(variable);
    for (const Variable& variable : kept_) expect_right(variable);
  }
  EXPECT_GT(backend.donations, 0);
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomLoop, ::testing::Range(0, 60));

}  // namespace
}  // namespace torchtpu::testing
