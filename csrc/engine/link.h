// Joins a plan's calls into the one Function that is compiled, and packs the scalars that it takes.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <array>

#include "engine/plan.h"
#include "ir/builder.h"

namespace torchtpu::engine {

// Inlines calls into a Function under construction, following the engine's values from one to the next.
class Inliner {
 public:
  explicit Inliner(const std::vector<Value*>& inputs);
  void add(const Call& call, const ir::Values& slots, const ir::Builder::CheckHandler& on_check = {});
  ir::Values lookup(const std::vector<Value*>& values) const;
  ir::Builder& builder() { return builder_; }

 private:
  ir::Builder builder_;
  ska::flat_hash_map<const Value*, ir::Value> values_;
};

// The plan's scalars as 32-bit words, for one upload.
std::vector<uint32_t> pack(const Plan& plan);

// The last result of a program with checks: the number of the first that failed, or -1, and its offending number.
using CheckReport = std::array<int64_t, 2>;

// The program takes the plan's inputs and then, unless every slot is `baked` in as a constant, its packed scalars.
// It gives the plan's outputs and then, if there are checks, a CheckReport.
ir::FunctionPtr link(const Plan& plan, const std::vector<bool>& baked);

}  // namespace torchtpu::engine
