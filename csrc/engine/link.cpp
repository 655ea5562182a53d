#include "engine/link.h"

#include <algorithm>

#include "ir/ops.h"

namespace torchtpu::engine {
namespace {

using ir::DType;

int64_t word_count(const ir::Slot& slot) { return ir::item_size(slot.dtype) > 4 ? 2 : 1; }

ir::Value unpack(ir::Value packed, int64_t position, DType dtype) {
  const int64_t bytes = ir::item_size(dtype);
  if (bytes > 4) return bitcast(slice(packed, {position}, {position + 2}), dtype);
  const ir::Value word = reshape(slice(packed, {position}, {position + 1}), {});
  return dtype == DType::Bool ? word != 0 : bitcast(word.to(ir::unsigned_type(bytes)), dtype);
}

}  // namespace

Inliner::Inliner(const std::vector<Value*>& inputs) {
  for (const Value* input : inputs) values_[input] = builder_.parameter(input->type);
}

void Inliner::add(const Call& call, const ir::Values& slots, const ir::Builder::CheckHandler& on_check) {
  ir::Values inputs;
  for (const ValuePtr& input : call.inputs) inputs.push_back(values_.at(input.get()));
  const ir::Values results = builder_.call(*call.function, inputs, slots, on_check);
  for (size_t i = 0; i < results.size(); ++i) values_[call.outputs[i].get()] = results[i];
}

ir::Values Inliner::lookup(const std::vector<Value*>& values) const {
  ir::Values found;
  for (const Value* value : values) found.push_back(values_.at(value));
  return found;
}

std::vector<uint32_t> pack(const Plan& plan) {
  std::vector<uint32_t> words;
  for (size_t i = 0; i < plan.slots.size(); ++i) {
    words.push_back(static_cast<uint32_t>(plan.scalars[i]));
    if (word_count(plan.slots[i]) == 2) words.push_back(static_cast<uint32_t>(plan.scalars[i] >> 32));
  }
  return words;
}

ir::FunctionPtr link(const Plan& plan, const std::vector<bool>& baked) {
  Inliner program(plan.inputs);
  ir::Value packed;
  if (std::ranges::count(baked, false) > 0)
    packed = program.builder().parameter({DType::UInt32, {std::ssize(pack(plan))}});

  int64_t checks = 0;
  ir::Value first_failed = ir::constant(DType::Long, -1);
  ir::Value offender = ir::constant(DType::Long, 0);
  const auto on_check = [&](ir::Value failed, ir::Value number) {
    const ir::Value is_first = failed & (first_failed < 0);
    offender = select(is_first, number, offender);
    first_failed = select(is_first, checks++, first_failed);
  };

  size_t next = 0;
  int64_t position = 0;
  for (const Call* call : plan.calls) {
    ir::Values slots;
    for (const ir::Slot& slot : call->function->slots()) {
      slots.push_back(baked[next] ? ir::constant_bits(slot.dtype, plan.scalars[next])
                                  : unpack(packed, position, slot.dtype));
      ++next;
      position += word_count(slot);
    }
    program.add(*call, slots, on_check);
  }

  ir::Values results = program.lookup(plan.outputs);
  if (plan.has_checks) results.push_back(ir::concatenate({reshape(first_failed, {1}), reshape(offender, {1})}, 0));
  return program.builder().finish(results);
}

}  // namespace torchtpu::engine
