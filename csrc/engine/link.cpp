#include "engine/link.h"

#include <algorithm>

#include "engine/collective.h"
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

// In the form that _origins.py reads.
ir::Origin origin_of(const Call& call) {
  const auto& [op, place, cause, origin, watcher] = call.site;
  if (origin) return std::make_shared<std::string>(c10::str(op, '|', *origin));
  if (!place.line) return nullptr;
  return std::make_shared<std::string>(c10::str(op, '|', place.line, '|', place.module ? place.module : "", '|',
                                                call.phase == Phase::Backward ? "backward" : "forward"));
}

}  // namespace

void Inliner::add(std::span<const Call* const> calls, SlotMaker next_slot, CheckHandler on_check) {
  const bool holds_back = recomputes(calls);
  for (size_t i = 0; i < calls.size(); ++i) {
    const Call& call = *calls[i];
    builder_.set_origin(origin_of(call));
    if (call.phase != Phase::Recompute) {
      held_back_.clear();
    } else if (holds_back && (i == 0 || calls[i - 1]->phase != Phase::Recompute)) {
      hold_back(calls, i);
    }
    ir::Values slots;
    for (size_t slot = 0; slot < call.scalars.size(); ++slot) slots.push_back(next_slot(call, slot));
    ir::Values inputs;
    for (const ValuePtr& input : call.inputs) {
      inputs.push_back((held_back_.count(input.get()) ? held_back_ : values_).at(input.get()));
    }
    const ir::Values results = builder_.call(*call.function, inputs, slots, std::bind_front(on_check, std::cref(call)));
    for (size_t k = 0; k < results.size(); ++k) {
      values_[call.outputs[k].get()] = results[k];
      if (call.phase == Phase::Backward) gradients_.push_back(call.outputs[k].get());
    }
  }
  builder_.set_origin(nullptr);
}

// XLA would merge a recomputation with the forward pass that it repeats, or run it early, and either keeps the
// activations alive. So its inputs go through one barrier with the gradients that have been computed by then.
void Inliner::hold_back(std::span<const Call* const> calls, size_t first) {
  std::vector<const Value*> held;
  ska::flat_hash_set<const Value*> read_later;
  bool in_block = true;
  for (const Call* call : calls.subspan(first)) {
    in_block = in_block && call->phase == Phase::Recompute;
    for (const ValuePtr& input : call->inputs) {
      if (!values_.count(input.get()) || !read_later.insert(input.get()).second) continue;
      if (in_block) held.push_back(input.get());
    }
  }
  const size_t input_count = held.size();
  if (input_count == 0) return;
  for (const Value* gradient : std::exchange(gradients_, {})) {
    if (read_later.count(gradient)) held.push_back(gradient);
  }
  ir::Values before;
  for (const Value* value : held) before.push_back(values_.at(value));
  const ir::Values after = ir::barrier(before);
  for (size_t i = 0; i < held.size(); ++i) (i < input_count ? held_back_ : values_)[held[i]] = after[i];
}

ir::Values Inliner::lookup(const std::vector<Value*>& values) const {
  ir::Values found;
  for (const Value* value : values) found.push_back(values_.at(value));
  return found;
}

void check_at_its_line(const Call& call, ir::Value failed, ir::Value number, const ir::Check& check) {
  ir::Check placed = check;
  if (call.site.place.line) placed.message = c10::str(describe(call.site), ": ", check.message);
  ir::check(failed, number, placed);
}

std::vector<uint32_t> pack(const Plan& plan) {
  std::vector<uint32_t> words;
  words.reserve(2 * plan.slots.size());
  for (size_t i = 0; i < plan.slots.size(); ++i) {
    words.push_back(static_cast<uint32_t>(plan.scalars[i]));
    if (word_count(plan.slots[i]) == 2) words.push_back(static_cast<uint32_t>(plan.scalars[i] >> 32));
  }
  return words;
}

ir::FunctionPtr link(const Plan& plan, const std::vector<bool>& baked) {
  Inliner program;
  for (const Value* input : plan.inputs) {
    const ir::Type& type = input->type;
    program.bind(input, reshape(program.builder().parameter({type.dtype, type.stored_shape()}), type.shape));
  }
  ir::Value packed;
  if (std::ranges::count(baked, false) > 0)
    packed = program.builder().parameter({DType::UInt32, {std::ssize(pack(plan))}});

  const ir::Value held = ir::constant(DType::Long, -1);
  ir::Values report;
  const auto on_check = [&](const Call& /*call*/, ir::Value failed, ir::Value number, const ir::Check& /*check*/) {
    report.insert(report.end(), {select(failed, int64_t{0}, held), number});
  };

  size_t next = 0;
  int64_t position = 0;
  const auto next_slot = [&](const Call& /*call*/, size_t /*index*/) {
    const ir::Slot& slot = plan.slots[next];
    const ir::Value value =
        baked[next] ? ir::constant_bits(slot.dtype, plan.scalars[next]) : unpack(packed, position, slot.dtype);
    ++next;
    position += word_count(slot);
    return value;
  };
  program.add(plan.calls, next_slot, on_check);

  ir::Values results = program.lookup(plan.outputs);
  for (ir::Value& result : results) result = reshape(result, result.type().stored_shape());
  for (ir::Value& word : report) word = reshape(word, {1});
  if (!report.empty()) results.push_back(ir::concatenate(report, 0));
  ir::FunctionPtr function = program.builder().finish(results);
  if (std::ranges::none_of(plan.calls, [](const Call* call) { return links(*call); })) return function;
  if (plan.circle) {
    return plan.circle->is_wired ? ir::over_interconnect(*function, plan.circle->slice) : ir::through_host(*function);
  }
  const auto is_live = [](const Call* call) { return links(*call) && call->collective->team->liaison; };
  TORCH_INTERNAL_ASSERT(std::ranges::none_of(plan.calls, is_live), "a collective was to run without its other ranks");
  return ir::among_twins(*function);
}

}  // namespace torchtpu::engine
