// The _foreach ops, which optimizers are made of. A pointwise one is a single call, however many tensors it has.
#pragma once

#include <span>

#include "device/dispatch/implementation.h"

namespace torchtpu::device {

class ForeachKernel final : public c10::OperatorKernel {
 public:
  // `candidates` are the lowered overloads of the op that `op` applies to each tensor.
  ForeachKernel(const c10::OperatorHandle& op, const std::vector<const Implementation*>& candidates);

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const;

 private:
  bool run_as_one(torch::jit::Stack& stack) const;
  lower::Lowered compose(std::span<const c10::IValue> given, size_t count) const;

  const Implementation* element_ = nullptr;
  lower::Rule rule_;
  Implementation whole_;
  bool is_in_place_;
};

}  // namespace torchtpu::device
