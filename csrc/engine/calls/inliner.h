// Joins calls into one Function.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include "engine/calls/call.h"
#include "ir/builder.h"

namespace torchtpu::engine {

// Inlines calls into a Function under construction, following their arrays from one to the next.
class Inliner {
 public:
  void bind(const Array* array, ir::Value as) { values_[array] = as; }

  // `next_scalar` gives the value of each scalar argument of each call in turn. `on_check` gets their checks.
  using ScalarMaker = c10::function_ref<ir::Value(const Call&, size_t)>;
  using CheckHandler = c10::function_ref<void(const Call&, ir::Value, ir::Value, const ir::Check&)>;
  void add(std::span<const Call* const> calls, ScalarMaker next_scalar, CheckHandler on_check);

  ir::Values lookup(const std::vector<Array*>& arrays) const;
  ir::Builder& builder() { return builder_; }

 private:
  void hold_back(std::span<const Call* const> calls, size_t first);

  ir::Builder builder_;
  ska::flat_hash_map<const Array*, ir::Value> values_;
  ska::flat_hash_map<const Array*, ir::Value> held_back_;  // What the recomputation under way reads instead.
  std::vector<const Array*> gradients_;                    // Made since the last recomputation.
};

// Adds a check of `call` to a Function that holds many ops, so its message says which op and line it is of.
void check_at_its_line(const Call& call, ir::Value failed, ir::Value number, const ir::Check& check);

// Whether `calls` hold a recomputation that the compiler could merge with other work.
bool recomputes(std::span<const Call* const> calls);

}  // namespace torchtpu::engine
