// Joins a plan's calls into the one Function that is compiled, and packs the scalars that it takes.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <array>

#include "engine/plan.h"
#include "ir/builder.h"

namespace torchtpu::engine {

// Inlines calls into a Function under construction, following the engine's values from one to the next.
class Inliner {
 public:
  void bind(const Value* value, ir::Value as) { values_[value] = as; }

  // `next_slot` gives the value of each slot of each call in turn. `on_check` gets their checks.
  using SlotMaker = c10::function_ref<ir::Value(const Call&, size_t)>;
  using CheckHandler = c10::function_ref<void(const Call&, ir::Value, ir::Value, const ir::Check&)>;
  void add(std::span<const Call* const> calls, SlotMaker next_slot, CheckHandler on_check);

  ir::Values lookup(const std::vector<Value*>& values) const;
  ir::Builder& builder() { return builder_; }

 private:
  void hold_back(std::span<const Call* const> calls, size_t first);

  ir::Builder builder_;
  ska::flat_hash_map<const Value*, ir::Value> values_;
  ska::flat_hash_map<const Value*, ir::Value> held_back_;  // What the recomputation under way reads instead.
  std::vector<const Value*> gradients_;                    // Made since the last recomputation.
};

// Adds a check of `call` to a Function that holds many ops, so its message says which op and line it is of.
void check_at_its_line(const Call& call, ir::Value failed, ir::Value number, const ir::Check& check);

// The plan's scalars as 32-bit words, for one upload.
std::vector<uint32_t> pack(const Plan& plan);

// The last result of a program with checks has two numbers for each: -1 if it held, and else 0 and the offending
// number.
using CheckReport = std::vector<std::array<int64_t, 2>>;

// The program takes the plan's inputs and then, unless every slot is `baked` in as a constant, its packed scalars.
// It gives the plan's outputs and then, if there are checks, a CheckReport.
ir::FunctionPtr link(const Plan& plan, const std::vector<bool>& baked);

}  // namespace torchtpu::engine
