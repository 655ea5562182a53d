// Kernels that were written outside this core, as StableHLO text.
#pragma once

#include "device/capture/tensor_function.h"

namespace torchtpu::device {

struct ExternalKernel {
  // `text` is as ir::kernel takes it. With a `portable` step it is for a TPU alone.
  ExternalKernel(const std::string& name, const std::string& text, std::vector<ir::Type> inputs,
                 std::vector<ir::Type> outputs, const TensorFunction& portable);

  // Each of the `donors` offers its buffer to the first free result of its type.
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& tensors, const std::vector<size_t>& donors) const;

 private:
  const char* name_;
  std::vector<ir::Type> inputs_;
  std::vector<ir::Type> outputs_;
  ir::FunctionPtr function_;
};

// Lets lowerings hand work to `write`, which takes a form's name, its numbers and its operands.
using Writer = std::function<std::vector<at::Tensor>(const std::string&, const std::vector<double>&,
                                                     const std::vector<at::Tensor>&)>;
void set_writer(Writer write);

}  // namespace torchtpu::device
