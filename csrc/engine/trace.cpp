#include "engine/trace.h"

#include <algorithm>

#include "engine/queue.h"
#include "ir/ops.h"

namespace torchtpu::engine {
namespace {

thread_local Trace* current_trace = nullptr;

std::vector<Value*> pointers(const ValueList& values) {
  std::vector<Value*> raw(values.size());
  std::ranges::transform(values, raw.begin(), &ValuePtr::get);
  return raw;
}

}  // namespace

Trace::Trace() : outer_(std::exchange(current_trace, this)) {}

Trace::~Trace() { current_trace = outer_; }

Trace* Trace::current() { return current_trace; }

void Trace::forbid() {
  if (!current_trace) return;
  current_trace->spoiled_ = true;
  TORCH_CHECK(false, "this cannot be traced");
}

ValuePtr Trace::placeholder(ir::Type type, c10::DeviceIndex device) const {
  return c10::make_intrusive<Value>(std::move(type), device, this);
}

ValueList Trace::record(c10::DeviceIndex device, Call call) {
  if (std::ranges::any_of(call.inputs, [&](const ValuePtr& input) { return input->trace != this; })) forbid();
  for (const ir::Id result : call.function->results()) {
    call.outputs.push_back(placeholder(call.function->type(result), device));
  }
  return calls_.emplace_back(std::move(call)).outputs;
}

bool Trace::reads(const Value& value) const {
  return std::ranges::any_of(calls_, [&](const Call& call) {
    return std::ranges::any_of(call.inputs, [&](const ValuePtr& input) { return input.get() == &value; });
  });
}

ir::FunctionPtr Trace::finish(const ValueList& inputs, const ValueList& outputs) const {
  if (std::ranges::any_of(outputs, [&](const ValuePtr& output) { return output->trace != this; })) forbid();
  Inliner function(pointers(inputs));
  for (const Call& call : calls_) {
    ir::Values slots;
    for (size_t i = 0; i < call.scalars.size(); ++i) {
      slots.push_back(ir::constant_bits(call.function->slots()[i].dtype, call.scalars[i]));
    }
    function.add(call, slots);
  }
  return function.builder().finish(function.lookup(pointers(outputs)));
}

ValueList record(c10::DeviceIndex device, Call call) {
  return current_trace ? current_trace->record(device, std::move(call)) : Queue::of(device).record(std::move(call));
}

}  // namespace torchtpu::engine
