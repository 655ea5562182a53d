// Evaluates Functions on the host, for the few primitives that the tests use.
#pragma once

#include <span>

#include "ir/function.h"

namespace torchtpu::testing {

// A double holds each float32 and each small integer exactly.
struct Tensor {
  ir::Type type;
  std::vector<double> elements;
};

Tensor from_bytes(const ir::Type& type, const void* data);
void to_bytes(const Tensor& tensor, std::span<std::byte> host);

// For arrays of at most one dimension. A custom call gives its operands. Raises for a primitive that it does not know.
std::vector<Tensor> evaluate(const ir::Function& function, const std::vector<Tensor>& inputs);

}  // namespace torchtpu::testing
