// How the device runs one ATen op: by a C++ lowering, or by a decomposition into other ops.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "lower/registry.h"

namespace torchtpu::device {

// Takes an op's arguments and gives its outputs, flattened, with undefined tensors for None.
using Decomposition = std::function<std::vector<at::Tensor>(const std::vector<c10::IValue>&)>;

struct Implementation {
  c10::OperatorHandle op;
  std::string name;  // As users know it, for errors.
  const lower::Rule* rule = nullptr;
  Decomposition decomposition{};
  bool is_pointwise = false;
  bool is_structured = false;
};

// An op's arguments, in its schema's order.
using Arguments = c10::SmallVector<const c10::IValue*, 8>;

inline std::vector<c10::IValue> to_stack(const Arguments& arguments) {
  std::vector<c10::IValue> stack;
  for (const c10::IValue* argument : arguments) stack.push_back(*argument);
  return stack;
}

// `value` with `change` applied to it if it is a tensor, and to each of its tensors if it is a list.
c10::IValue map_tensors(const c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> change);

}  // namespace torchtpu::device
