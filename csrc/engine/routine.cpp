#include "engine/routine.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <valarray>

#include "engine/flow.h"
#include "engine/link.h"
#include "engine/queue.h"
#include "engine/runtime.h"
#include "engine/trace.h"

namespace torchtpu::engine {
namespace {

using Set = std::valarray<bool>;  // Of a routine's collectives.
using Places = ska::flat_hash_map<const Value*, size_t>;

bool is_within(const Set& part, const Set& whole) { return !Set(part && !whole).max(); }

// Gives the first call of each step, and then the number of calls.
//
// A step's results wait for all that any of its calls waits for. So calls are merged only if that makes no collective
// and no output wait for a collective that it does not need: another rank may issue that one later.
std::vector<size_t> divide(const Calls& calls, const std::vector<bool>& is_collective, const ValueList& outputs) {
  const auto count = static_cast<size_t>(std::ranges::count(is_collective, true));
  Places makers;
  std::vector<std::vector<size_t>> sources(calls.size());
  std::vector<Set> needs(calls.size(), Set(false, count));
  for (size_t i = 0, next = 0; i < calls.size(); ++i) {
    for (const ValuePtr& input : calls[i].inputs) {
      if (const auto maker = makers.find(input.get()); maker != makers.end()) sources[i].push_back(maker->second);
    }
    for (const size_t source : sources[i]) needs[i] |= needs[source];
    if (is_collective[i]) needs[i][next++] = true;
    for (const ValuePtr& output : calls[i].outputs) makers[output.get()] = i;
  }

  std::vector<Set> may_wait_for(calls.size(), Set(true, count));
  for (const ValuePtr& output : outputs) {
    if (const auto maker = makers.find(output.get()); maker != makers.end()) {
      may_wait_for[maker->second] = needs[maker->second];
    }
  }
  for (size_t i = calls.size(); i-- > 0;) {
    if (is_collective[i]) may_wait_for[i] = needs[i];
    for (const size_t source : sources[i]) may_wait_for[source] &= may_wait_for[i];
  }

  std::vector<size_t> firsts;
  std::vector<size_t> step_of;
  std::vector<Set> awaited;  // By each step.
  Set allowed;
  const auto recomputes = [&](size_t i) { return calls[i].phase == Phase::Recompute; };
  for (size_t i = 0; i < calls.size(); ++i) {
    Set own = needs[i];
    for (const size_t source : sources[i]) own |= awaited[step_of[source]];
    const bool is_alike = i > 0 && !is_collective[i] && !is_collective[i - 1] && recomputes(i) == recomputes(i - 1);
    if (is_alike && is_within(awaited.back() || own, allowed && may_wait_for[i])) {
      awaited.back() |= own;
      allowed &= may_wait_for[i];
    } else {
      firsts.push_back(i);
      awaited.push_back(std::move(own));
      allowed = may_wait_for[i];
    }
    step_of.push_back(firsts.size() - 1);
  }
  firsts.push_back(calls.size());
  return firsts;
}

ir::FunctionPtr merge(std::span<const Call> calls, const std::vector<Value*>& inputs,
                      const std::vector<Value*>& outputs) {
  Inliner function;
  for (const Value* input : inputs) function.bind(input, function.builder().parameter(input->type));
  std::vector<const Call*> parts;
  for (const Call& call : calls) parts.push_back(&call);
  const auto next_slot = [&](const Call& call, size_t i) { return function.builder().slot(call.function->slots()[i]); };
  function.add(parts, next_slot, check_at_its_line);
  const auto owned = [](const std::vector<Value*>& values) {
    ValueList list;
    for (Value* value : values) list.push_back(ValuePtr::reclaim_copy(value));
    return list;
  };
  return with_flow(function.builder().finish(function.lookup(outputs)), Flow::of(calls, owned(inputs), owned(outputs)));
}

// Gives the numbers that the caller passes as values.
ir::FunctionPtr from_slots(const ValueList& scalars) {
  return ir::make_function({}, [&](const ir::Values& /*none*/) {
    ir::Values slots;
    for (const ValuePtr& scalar : scalars) slots.push_back(ir::Builder::current().slot({scalar->type.dtype}));
    return slots;
  });
}

}  // namespace

Routine::Routine(const Calls& calls, const std::map<size_t, Issuer>& issuers, const ValueList& inputs,
                 const ValueList& outputs, const ValueList& scalars) {
  Places numbers;
  for (const ValuePtr& input : inputs) numbers.emplace(input.get(), numbers.size());
  for (const ValuePtr& scalar : scalars) numbers.emplace(scalar.get(), numbers.size());
  if (!scalars.empty()) steps_.emplace_back(from_slots(scalars)).scalars.resize(scalars.size());

  Places last_reads;
  std::vector<bool> is_collective;
  for (size_t i = 0; i < calls.size(); ++i) {
    for (const ValuePtr& input : calls[i].inputs) last_reads[input.get()] = i;
    is_collective.push_back(issuers.contains(i));
  }
  for (const ValuePtr& output : outputs) last_reads[output.get()] = calls.size();

  const std::vector<size_t> firsts = divide(calls, is_collective, outputs);
  for (size_t k = 0; k + 1 < firsts.size(); ++k) {
    const std::span part(calls.data() + firsts[k], calls.data() + firsts[k + 1]);
    const bool is_linked = is_collective[firsts[k]];
    Step step{.function = part[0].function, .recomputes = part[0].phase == Phase::Recompute};
    std::vector<Value*> read;
    std::vector<Value*> given;
    ska::flat_hash_set<const Value*> seen;
    for (const Call& call : part) {
      for (const ValuePtr& input : call.inputs) {
        if (numbers.count(input.get()) && seen.insert(input.get()).second) read.push_back(input.get());
      }
      for (const ValuePtr& output : call.outputs) {
        if (is_linked || last_reads[output.get()] >= firsts[k + 1]) given.push_back(output.get());
      }
      for (size_t i = 0; i < call.scalars.size(); ++i) {
        step.scalars.push_back(call.function->slots()[i].is_random ? std::nullopt : std::optional(call.scalars[i]));
      }
    }
    for (const Value* input : read) step.inputs.push_back(numbers.at(input));
    for (const Value* output : given) numbers.emplace(output, numbers.size());
    if (is_linked) {
      step.issuer = issuers.at(firsts[k]);
      step.site = part[0].site;
    } else {
      step.function = merge(part, read, given);
    }
    steps_.push_back(std::move(step));
  }
  for (const ValuePtr& output : outputs) outputs_.push_back(numbers.at(output.get()));
}

bool Routine::is_stale() const {
  return std::ranges::any_of(steps_, [](const Step& step) { return step.issuer.make && step.issuer.group.expired(); });
}

ValueList Routine::record(c10::DeviceIndex device, const Call& whole) const {
  const Setting outer = setting();
  const auto restore = c10::make_scope_exit([&] { setting() = outer; });
  std::vector<ValuePtr> values(whole.inputs.begin(), whole.inputs.end());
  std::vector<std::shared_ptr<const Progress>> issued;
  const uint64_t* given = whole.scalars.begin();
  for (const Step& step : steps_) {
    Call call{.function = step.function,
              .site = step.issuer.make ? step.site : whole.site,
              .touches_weights = whole.touches_weights};
    for (const size_t input : step.inputs) call.inputs.push_back(values[input]);
    for (const std::optional<uint64_t>& fixed : step.scalars) call.scalars.push_back(fixed ? *fixed : *given++);
    setting() = {step.recomputes ? Phase::Recompute : outer.phase, step.site.origin ? step.site.origin : outer.origin,
                 step.site.place.line ? step.site.place : outer.place};
    if (step.issuer.make) call.collective = issue(step.issuer);
    if (call.collective && mode == Mode::Debug) issued.push_back(call.collective->progress);
    for (ValuePtr& result : engine::record(device, std::move(call))) values.push_back(std::move(result));
  }
  ValueList results;
  for (const size_t output : outputs_) results.push_back(values[output]);
  values.clear();
  for (const auto& progress : issued) Queue::of(device).wait_for(*progress, Gate::Clock::time_point::max(), true);
  return results;
}

}  // namespace torchtpu::engine
