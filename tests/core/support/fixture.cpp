#include "support/fixture.h"

#include <unistd.h>

#include <bit>
#include <filesystem>

#include "engine/base/notices.h"
#include "engine/base/settings.h"
#include "engine/compile/diagnosis.h"
#include "ir/ops.h"

namespace torchtpu::testing {
namespace {

using ir::DType;
using ir::Value;
using ir::Values;

constexpr unsigned kSecondsUntilHung = 120;

Call call_of(const char* op, ArrayList inputs, const std::function<Value(const Values&)>& formula,
             std::initializer_list<uint64_t> scalars = {}) {
  std::vector<ir::Type> types;
  for (const ArrayPtr& array : inputs) types.push_back(array->type);
  return {ir::make_function(types, [&](const Values& x) { return Values{formula(x)}; }), std::move(inputs), scalars,
          CallSite{op}};
}

Value scalar(ir::ScalarArg scalar_arg) { return ir::Builder::current().scalar_arg(scalar_arg); }

// The engine saves each program that fails in the folder for temporary files.
class ScratchFolder {
 public:
  ScratchFolder() {
    if (mkdtemp(path_.data())) setenv("TMPDIR", path_.c_str(), /*overwrite=*/1);
  }
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "torchtpu-tests-XXXXXX";
};

}  // namespace

Call fill(int64_t length, float value) {
  return call_of("fill", {}, [&](const Values&) { return ir::full({DType::Float, {length}}, value); });
}

Call draw(int64_t length) {
  const auto formula = [&](const Values&) {
    return broadcast(scalar({.dtype = DType::Int, .is_random = true}).to(DType::Float), {length});
  };
  return call_of("draw", {}, formula, {0});
}

Call add(const ArrayPtr& a, const ArrayPtr& b) {
  return call_of("add", {a, b}, [](const Values& x) { return x[0] + x[1]; });
}

Call blend(const ArrayPtr& a, const ArrayPtr& b) {
  return call_of("blend", {a, b}, [](const Values& x) { return (x[0] - x[1]) / 2 + 1; });
}

Call negate(const ArrayPtr& x) {
  return call_of("negate", {x}, [](const Values& v) { return -v[0]; });
}

Call scale(const ArrayPtr& x, float factor) {
  const auto formula = [](const Values& v) { return v[0] * scalar({DType::Float}); };
  return call_of("scale", {x}, formula, {std::bit_cast<uint32_t>(factor)});
}

Call sum(const ArrayPtr& x) {
  return call_of("sum", {x}, [](const Values& v) {
    const auto plus = [](const Values& pair) { return Values{pair[0] + pair[1]}; };
    return reduce(v, {ir::constant(DType::Float, 0)}, {0}, plus)[0];
  });
}

Call pair_at(const ArrayPtr& x, int32_t offset) {
  const auto formula = [](const Values& v) {
    return dynamic_slice(v[0], {scalar({.dtype = DType::Int, .is_offset = true})}, {2});
  };
  return call_of("pair_at", {x}, formula, {static_cast<uint32_t>(offset)});
}

Call labelled(const ArrayPtr& x, const char* label) {
  return call_of(label, {x}, [&](const Values& v) { return custom_call(label, v, {v[0].type()})[0]; });
}

Call checked(const ArrayPtr& x, int32_t index) {
  const auto formula = [](const Values& v) {
    const Value number = scalar({DType::Int});
    check(number < 0, number, {ir::Fault::Index, "index {} is negative", {}});
    return v[0];
  };
  return call_of("checked", {x}, formula, {static_cast<uint32_t>(index)});
}

Call all_reduce(const ArrayPtr& x) {
  const auto comm = std::make_shared<Communicator>(peers::Group{.ranks = {0, 1}}, nullptr, std::chrono::minutes(1));
  Call call = call_of("all_reduce", {x}, [&](const Values& v) {
    return collective(ir::Prim::AllReduce, v[0], comm->members(), ir::Reduction::Sum);
  });
  call.collective = std::make_shared<Collective>(Collective{comm, comm->next_id(), "all_reduce", x->type, "a test"});
  return call;
}

ArrayPtr input(int64_t length) { return c10::make_intrusive<Array>(ir::Type{DType::Float, {length}}, 0); }

ArrayPtr append(Calls& calls, Call call, Phase phase) {
  call.phase = phase;
  call.outputs = {c10::make_intrusive<Array>(call.function->type(call.function->results()[0]), 0)};
  return calls.emplace_back(std::move(call)).outputs[0];
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "nothing was raised";
}

::testing::AssertionResult contains(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "expected \"" << part << "\" in:\n" << text;
}

TimedTest::TimedTest() { alarm(kSecondsUntilHung); }

TimedTest::~TimedTest() { alarm(0); }

QueueTest::QueueTest() {
  static const ScratchFolder folder;
  counters.borrows = 0;
}

// The failures, the notices and the diagnoses belong to the process, and must not reach the next test.
QueueTest::~QueueTest() {
  check_interrupt = [] {};
  explaining = false;
  backend.release_all();
  queue.drain();
  take_unseen();
  take_notices();
  forget_diagnoses();
}

ArrayPtr QueueTest::upload(const Floats& values) {
  ArrayPtr array = input(std::ssize(values));
  array->set_buffer(backend.upload(0, array->type, values.data(), {}), "an upload");
  return array;
}

ArrayPtr QueueTest::run(Call call, Phase phase) {
  queue.begin_op(phase);
  call.phase = phase;
  return queue.record(std::move(call))[0];
}

void QueueTest::update(ArrayPtr& tensor, Call call, Phase phase) {
  ArrayPtr updated = run(std::move(call), phase);
  if (tensor) updated->replaces(*tensor);
  tensor = std::move(updated);
}

Floats QueueTest::read(const ArrayPtr& array) {
  Floats values(array->type.numel());
  queue.download(array, std::as_writable_bytes(std::span(values)));
  return values;
}

}  // namespace torchtpu::testing
