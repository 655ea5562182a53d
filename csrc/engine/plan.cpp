#include "engine/plan.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <ranges>

namespace torchtpu::engine {
namespace {

// Below this, reusing an unrelated buffer saves less than the extra variants of the program would cost to compile.
constexpr int64_t kWorthRecycling = 64 << 10;

// Another thread may drop a reference at any time, but cannot gain one to a value that only the run refers to.
bool is_held_outside(const Value& value) {
  return c10::raw::intrusive_ptr::use_count(const_cast<Value*>(&value)) > value.notes.mentions;
}

void count_mentions(std::span<Call> run) {
  for (const Call& call : run) {
    for (const ValuePtr& input : call.inputs) input->notes = {};
  }
  for (const Call& call : run) {
    for (const ValuePtr& output : call.outputs) output->notes = {.mentions = 1};
    for (const ValuePtr& input : call.inputs) {
      ++input->notes.mentions;
      if (!input->failure) continue;
      for (const ValuePtr& output : call.outputs) output->failure = input->failure;
    }
  }
}

}  // namespace

Plan::Plan(std::span<Call> run) {
  count_mentions(run);
  find_live_calls(run);
  wire();
  donate();
}

void Plan::find_live_calls(std::span<Call> run) {
  for (const Call& call : std::views::reverse(run)) {
    if (std::ranges::any_of(call.inputs, [](const ValuePtr& input) { return input->failure != nullptr; })) continue;
    const auto is_wanted = [](const ValuePtr& output) { return output->notes.needed || is_held_outside(*output); };
    if (call.function->checks().empty() && std::ranges::none_of(call.outputs, is_wanted)) continue;
    for (const ValuePtr& input : call.inputs) input->notes.needed = true;
    calls.push_back(&call);
  }
  std::ranges::reverse(calls);
}

void Plan::wire() {
  int32_t next = 0;
  for (const Call* call : calls) {
    const ir::Function& function = *call->function;
    key.add(function.hash());
    for (const ValuePtr& input : call->inputs) {
      if (input->notes.number < 0) {
        input->notes.number = next++;
        inputs.push_back(input.get());
      }
      key.add(input->notes.number);
    }
    for (const ValuePtr& output : call->outputs) {
      output->notes.number = next++;
      const bool escapes = is_held_outside(*output);
      if (escapes) outputs.push_back(output.get());
      key.add(escapes);
    }
    slots.insert(slots.end(), function.slots().begin(), function.slots().end());
    scalars.insert(scalars.end(), call->scalars.begin(), call->scalars.end());
    has_checks = has_checks || !function.checks().empty();
  }
}

// An updated tensor's new value gets its old buffer. Any other pairing can force XLA to copy, so it comes second.
void Plan::donate() {
  donations.assign(inputs.size(), -1);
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
    key.add(input).add(output);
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
