// The kernel that the dispatcher calls for every lowered or decomposed op, in each of its variants.
#pragma once

#include "device/dispatch/overlap.h"
#include "device/dispatch/signature.h"
#include "engine/calls/array.h"

namespace torchtpu::device {

class Kernel final : public c10::OperatorKernel {
 public:
  // `variant` is the implementation's own op, or its in-place or out= variant.
  Kernel(const Implementation& implementation, const c10::OperatorHandle& variant);

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const;

 private:
  // An output that is not yet a tensor. It has no array if it has no elements, and no metadata if it is None.
  struct Result {
    std::optional<lower::TensorMeta> meta;
    engine::ArrayPtr array;
  };
  using Results = c10::SmallVector<Result, 3>;

  Results compute(const lower::Lowered& lowered, const Arguments& arguments, const Signature& signature,
                  std::span<const c10::IValue> given) const;
  void check_target(const at::Tensor& target, const lower::TensorMeta& result, const Signature& signature) const;
  void write_target(const at::Tensor& target, Result result, std::span<const c10::IValue> given) const;
  void push_returns(const c10::FunctionSchema& schema, c10::SmallVector<at::Tensor, 3> outputs,
                    torch::jit::Stack& stack) const;

  const Implementation& implementation_;
  Overlap overlap_;
  c10::SmallVector<size_t, 2> targets_;  // The argument that each output is written to, in an in-place or out= variant.
  bool resizes_ = false;
  std::optional<size_t> dtype_argument_;  // One that defaults to the target's dtype.
  std::optional<size_t> indices_argument_;
};

}  // namespace torchtpu::device
