#include "engine/trace.h"

#include <algorithm>

#include "engine/flow.h"
#include "engine/queue.h"
#include "engine/timeline.h"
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

Trace::Trace(Kind kind) : outer_(std::exchange(current_trace, this)), kind_(kind) {}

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

ValueList Trace::record(c10::DeviceIndex device, Call&& call) {
  for (const ValuePtr& input : call.inputs) {
    if (input->trace != this || input->device != device) forbid();
    read_.insert(input.get());
  }
  for (const ir::Id result : call.function->results()) {
    call.outputs.push_back(placeholder(call.function->type(result), device));
  }
  return calls_.emplace_back(std::move(call)).outputs;
}

ir::FunctionPtr Trace::finish(const ValueList& inputs, const ValueList& outputs, const ValueList& scalars) const {
  if (std::ranges::any_of(outputs, [&](const ValuePtr& output) { return output->trace != this; })) forbid();
  Inliner function;
  for (const ValuePtr& input : inputs) function.bind(input.get(), function.builder().parameter(input->type));
  for (const ValuePtr& scalar : scalars) function.bind(scalar.get(), function.builder().slot({scalar->type.dtype}));
  const auto next_slot = [&](const Call& call, size_t index) {
    const ir::Slot& slot = call.function->slots()[index];
    return slot.is_random ? function.builder().slot(slot) : ir::constant_bits(slot.dtype, call.scalars[index]);
  };
  const auto on_check = [&](const Call& call, ir::Value failed, ir::Value number, const ir::Check& check) {
    kind_ == Kind::Graph ? check_at_its_line(call, failed, number, check) : ir::check(failed, number, check);
  };
  std::vector<const Call*> calls;
  for (const Call& call : calls_) calls.push_back(&call);
  function.add(calls, next_slot, on_check);
  const ir::FunctionPtr whole = function.builder().finish(function.lookup(pointers(outputs)));
  return kind_ == Kind::Graph ? with_flow(whole, Flow::of(calls_, inputs, outputs)) : whole;
}

void Trace::expect_collective(const Issuer& issuer) {
  if (kind_ != Kind::Graph) forbid();
  issuers_.emplace(calls_.size(), issuer);
}

std::shared_ptr<const Routine> Trace::routine(const ValueList& inputs, const ValueList& outputs,
                                              const ValueList& scalars) const {
  return issuers_.empty() ? nullptr : std::make_shared<const Routine>(calls_, issuers_, inputs, outputs, scalars);
}

std::shared_ptr<const Collective> issue(const Issuer& issuer) {
  if (!current_trace) return issuer.make();
  current_trace->expect_collective(issuer);
  return nullptr;
}

ValueList record(c10::DeviceIndex device, Call&& call) {
  Trace* trace = current_trace;
  if (!trace || trace->kind() == Trace::Kind::Graph) {
    const Setting& now = setting();
    call.phase = now.phase;
    call.site.origin = now.origin;
    if (now.place.line) call.site.place = now.place;
    if (is_profiling()) call.site.cause = current_cause();
  }
  return trace ? trace->record(device, std::move(call)) : Queue::of(device).record(std::move(call));
}

}  // namespace torchtpu::engine
