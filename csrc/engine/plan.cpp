#include "engine/plan.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <ranges>

#include "engine/collective.h"
#include "engine/flow.h"

namespace torchtpu::engine {
namespace {

using ir::Hash;

// Below this, reusing an unrelated buffer saves less than the extra variants of the program would cost to compile.
constexpr int64_t kWorthRecycling = 64 << 10;

// Another thread may drop a reference at any time, but cannot gain one to a value that only the run refers to.
bool is_held_outside(const Value& value) {
  return c10::raw::intrusive_ptr::use_count(const_cast<Value*>(&value)) >
         value.notes.mentions + value.transient_references;
}

void count_mentions(std::span<Call> run) {
  for (const Call& call : run) {
    for (const ValuePtr& input : call.inputs) input->notes = {};
  }
  for (const Call& call : run) {
    for (const ValuePtr& output : call.outputs) output->notes = {.mentions = 1};
    for (const ValuePtr& input : call.inputs) {
      ++input->notes.mentions;
      if (!input->is_lost()) continue;
      for (const ValuePtr& output : call.outputs) {
        output->verdict = input->verdict;
        output->stage = Value::Stage::Launched;
      }
    }
  }
}

// To be asked of a run's calls from the last to the first.
bool mark_if_live(const Call& call, bool keep_checks = true) {
  if (std::ranges::any_of(call.inputs, [](const ValuePtr& input) { return input->is_lost(); })) return false;
  const auto is_wanted = [](const ValuePtr& output) { return output->notes.needed || is_held_outside(*output); };
  const bool has_effect = links(call) || (keep_checks && call.must_check());
  if (!has_effect && std::ranges::none_of(call.outputs, is_wanted)) return false;
  for (const ValuePtr& input : call.inputs) input->notes.needed = true;
  return true;
}

}  // namespace

bool recomputes(std::span<const Call* const> calls) {
  const auto count = std::ranges::count(calls, Phase::Recompute, &Call::phase);
  return count > 0 && count < std::ssize(calls);
}

ValueList held_results(std::span<Call> run) {
  count_mentions(run);
  ValueList held;
  for (const Call& call : run) {
    for (const ValuePtr& output : call.outputs) {
      if (is_held_outside(*output)) held.push_back(output);
    }
  }
  return held;
}

void drop_dead_calls(Calls& run, bool keep_checks) {
  count_mentions(run);
  for (Call& call : std::views::reverse(run)) {
    if (!mark_if_live(call, keep_checks)) call.function.reset();
  }
  std::erase_if(run, [](const Call& call) { return !call.function; });
}

Plan::Plan(std::span<Call> run, bool donates) {
  count_mentions(run);
  find_live_calls(run);
  wire();
  form.donations.assign(inputs.size(), -1);
  if (donates) donate();
  make_key();
}

void Plan::make_key() {
  key = Hash(family).add(outputs.size());
  for (const int32_t output : form.outputs) key.add(output);
  for (size_t input = 0; input < inputs.size(); ++input) {
    if (form.donations[input] >= 0) key.add(input << 32 | form.donations[input]);
  }
  if (circle) key.add(circle->hash);
}

void Plan::join(std::shared_ptr<const Circle> ranks) {
  circle = std::move(ranks);
  make_key();
}

void Plan::reform(Form other) {
  form = std::move(other);
  outputs.clear();
  makers.clear();
  int32_t place = 0;
  for (const Call* call : calls) {
    for (const ValuePtr& result : call->outputs) {
      const bool is_next = outputs.size() < form.outputs.size() && form.outputs[outputs.size()] == place;
      ++place;
      if (!is_next) continue;
      outputs.push_back(result.get());
      makers.push_back(call->site.op);
    }
  }
  make_key();
}

void Plan::find_live_calls(std::span<Call> run) {
  calls.reserve(run.size());
  for (const Call& call : std::views::reverse(run)) {
    if (mark_if_live(call)) calls.push_back(&call);
  }
  std::ranges::reverse(calls);
}

void Plan::wire() {
  operands.reserve(2 * calls.size());
  int32_t place = 0;
  for (const Call* call : calls) {
    const ir::Function& function = *call->function;
    family.add(function.hash());
    for (const ValuePtr& input : call->inputs) {
      if (input->notes.number == Value::Notes().number) {
        input->notes.number = Flow::input(inputs.size());
        inputs.push_back(input.get());
      }
      family.add(input->notes.number);
      operands.push_back(input->notes.number);
    }
    for (const ValuePtr& output : call->outputs) {
      output->notes.number = place;
      if (is_held_outside(*output)) {
        outputs.push_back(output.get());
        makers.push_back(call->site.op);
        form.outputs.push_back(place);
      }
      ++place;
    }
    slots.insert(slots.end(), function.slots().begin(), function.slots().end());
    scalars.insert(scalars.end(), call->scalars.begin(), call->scalars.end());
    check_count += function.checks().size();
  }
  if (recomputes(calls)) {
    for (const Call* call : calls) family.add(call->phase);
  }
}

Calls Plan::adopt(const Form& other) {
  for (const Call* call : calls) {
    for (const ValuePtr& result : call->outputs) result->notes.needed = false;
  }
  for (Value* output : outputs) output->notes.needed = true;

  reform(other);
  const ska::flat_hash_set<const Value*> given(outputs.begin(), outputs.end());

  Calls rest;
  const auto is_missing = [&](const ValuePtr& result) { return result->notes.needed && !given.count(result.get()); };
  for (const Call* call : std::views::reverse(calls)) {
    if (std::ranges::none_of(call->outputs, is_missing)) continue;
    for (const ValuePtr& input : call->inputs) input->notes.needed = true;
    Call& copy = rest.emplace_back(*call);
    copy.ignores_checks = true;
    for (ValuePtr& result : copy.outputs) {
      if (given.count(result.get())) result = c10::make_intrusive<Value>(result->type, result->device);
    }
  }
  std::ranges::reverse(rest);

  for (int64_t i = 0; i < std::ssize(inputs); ++i) {
    if (form.donations[i] >= 0 && is_held_outside(*inputs[i])) kept.push_back(i);
  }
  return rest;
}

// An updated tensor's new value gets its old buffer. Any other pairing can force XLA to copy, so it comes second.
void Plan::donate() {
  std::vector<int32_t>& donations = form.donations;
  ska::flat_hash_map<uint64_t, size_t> by_lineage;
  std::vector<size_t> large;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (is_held_outside(*inputs[i])) continue;
    by_lineage.emplace(inputs[i]->lineage(), i);
    if (inputs[i]->type.bytes() >= kWorthRecycling) large.push_back(i);
  }
  if (by_lineage.empty()) return;

  const auto give = [&](size_t input, int32_t output) {
    if (donations[input] >= 0 || inputs[input]->type != outputs[output]->type) return false;
    donations[input] = output;
    return true;
  };
  std::vector<int32_t> unpaired;
  for (int32_t output = 0; output < std::ssize(outputs); ++output) {
    const auto ancestor = by_lineage.find(outputs[output]->lineage());
    if (ancestor == by_lineage.end() || !give(ancestor->second, output)) unpaired.push_back(output);
  }
  std::erase_if(large, [&](size_t input) { return donations[input] >= 0; });
  for (const int32_t output : unpaired) {
    std::ranges::any_of(large, [&](size_t input) { return give(input, output); });
  }
}

}  // namespace torchtpu::engine
