#include "engine/calls/inliner.h"

#include <algorithm>

#include "ir/ops.h"

namespace torchtpu::engine {
namespace {

// The Python package parses this.
ir::Origin origin_of(const Call& call) {
  const auto& [op, source, correlation, origin, thread] = call.site;
  if (origin) return std::make_shared<std::string>(c10::str(op, '|', *origin));
  if (!source.line) return nullptr;
  return std::make_shared<std::string>(c10::str(op, '|', source.line, '|', source.module ? source.module : "", '|',
                                                call.phase == Phase::Backward ? "backward" : "forward"));
}

}  // namespace

void Inliner::add(std::span<const Call* const> calls, ScalarMaker next_scalar, CheckHandler on_check) {
  const bool holds_back = recomputes(calls);
  for (size_t i = 0; i < calls.size(); ++i) {
    const Call& call = *calls[i];
    builder_.set_origin(origin_of(call));
    if (call.phase != Phase::Recompute) {
      held_back_.clear();
    } else if (holds_back && (i == 0 || calls[i - 1]->phase != Phase::Recompute)) {
      hold_back(calls, i);
    }
    ir::Values scalar_args;
    for (size_t k = 0; k < call.scalars.size(); ++k) scalar_args.push_back(next_scalar(call, k));
    ir::Values inputs;
    for (const ArrayPtr& input : call.inputs) {
      inputs.push_back((held_back_.count(input.get()) ? held_back_ : values_).at(input.get()));
    }
    const ir::Values results =
        builder_.call(*call.function, inputs, scalar_args, std::bind_front(on_check, std::cref(call)));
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
  std::vector<const Array*> held;
  ska::flat_hash_set<const Array*> read_later;
  bool in_block = true;
  for (const Call* call : calls.subspan(first)) {
    in_block = in_block && call->phase == Phase::Recompute;
    for (const ArrayPtr& input : call->inputs) {
      if (!values_.count(input.get()) || !read_later.insert(input.get()).second) continue;
      if (in_block) held.push_back(input.get());
    }
  }
  const size_t input_count = held.size();
  if (input_count == 0) return;
  for (const Array* gradient : std::exchange(gradients_, {})) {
    if (read_later.count(gradient)) held.push_back(gradient);
  }
  ir::Values before;
  for (const Array* array : held) before.push_back(values_.at(array));
  const ir::Values after = ir::barrier(before);
  for (size_t i = 0; i < held.size(); ++i) (i < input_count ? held_back_ : values_)[held[i]] = after[i];
}

ir::Values Inliner::lookup(const std::vector<Array*>& arrays) const {
  ir::Values found;
  for (const Array* array : arrays) found.push_back(values_.at(array));
  return found;
}

void check_at_its_line(const Call& call, ir::Value failed, ir::Value number, const ir::Check& check) {
  ir::Check located = check;
  if (call.site.source.line) located.message = c10::str(describe(call.site), ": ", check.message);
  ir::check(failed, number, located);
}

bool recomputes(std::span<const Call* const> calls) {
  const auto count = std::ranges::count(calls, Phase::Recompute, &Call::phase);
  return count > 0 && count < std::ssize(calls);
}

}  // namespace torchtpu::engine
