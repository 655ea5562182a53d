#include "engine/calls/trace.h"

#include <algorithm>

#include "engine/calls/dataflow.h"
#include "engine/calls/inliner.h"
#include "ir/ops.h"

namespace torchtpu::engine {
namespace {

thread_local Trace* current_trace = nullptr;

std::vector<Array*> pointers(const ArrayList& arrays) {
  std::vector<Array*> raw(arrays.size());
  std::ranges::transform(arrays, raw.begin(), &ArrayPtr::get);
  return raw;
}

}  // namespace

Trace::Trace(Kind kind) : outer_(std::exchange(current_trace, this)), kind_(kind) {}

Trace::~Trace() { current_trace = outer_; }

Trace* Trace::current() { return current_trace; }

void Trace::forbid() {
  if (!current_trace) return;
  current_trace->is_untraceable_ = true;
  TORCH_CHECK(false, "this cannot be traced");
}

ArrayPtr Trace::tracer(ir::Type type, c10::DeviceIndex device) const {
  return c10::make_intrusive<Array>(std::move(type), device, this);
}

ArrayList Trace::record(c10::DeviceIndex device, Call&& call) {
  for (const ArrayPtr& input : call.inputs) {
    if (input->trace != this || input->device != device) forbid();
    read_.insert(input.get());
  }
  for (const ir::Id result : call.function->results()) {
    call.outputs.push_back(tracer(call.function->type(result), device));
  }
  return calls_.emplace_back(std::move(call)).outputs;
}

ir::FunctionPtr Trace::finish(const ArrayList& inputs, const ArrayList& outputs, const ArrayList& scalars) const {
  if (std::ranges::any_of(outputs, [&](const ArrayPtr& output) { return output->trace != this; })) forbid();
  Inliner function;
  for (const ArrayPtr& input : inputs) function.bind(input.get(), function.builder().parameter(input->type));
  for (const ArrayPtr& scalar : scalars)
    function.bind(scalar.get(), function.builder().scalar_arg({scalar->type.dtype}));
  const auto next_scalar = [&](const Call& call, size_t index) {
    const ir::ScalarArg& arg = call.function->scalar_args()[index];
    return arg.is_random ? function.builder().scalar_arg(arg) : ir::constant_bits(arg.dtype, call.scalars[index]);
  };
  const auto on_check = [&](const Call& call, ir::Value failed, ir::Value number, const ir::Check& check) {
    kind_ == Kind::Graph ? check_at_its_line(call, failed, number, check) : ir::check(failed, number, check);
  };
  std::vector<const Call*> calls;
  for (const Call& call : calls_) calls.push_back(&call);
  function.add(calls, next_scalar, on_check);
  const ir::FunctionPtr whole = function.builder().finish(function.lookup(pointers(outputs)));
  return kind_ == Kind::Graph ? with_dataflow(whole, Dataflow::of(calls_, inputs, outputs)) : whole;
}

void Trace::expect_collective(const CollectiveFactory& factory) {
  if (kind_ != Kind::Graph) forbid();
  factories_.emplace(calls_.size(), factory);
}

}  // namespace torchtpu::engine
